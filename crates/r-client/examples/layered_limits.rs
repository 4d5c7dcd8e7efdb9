//! Applies limits per IP address, API key, account and endpoint in one request.
//!
//! Makes 200 calls for the API key in the first argument. All keys belong to the same account.

use std::error::Error;

use r_client::{Bucket, Client};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let api_key = std::env::args().nth(1).unwrap_or("noisy".into());
    run(Client::from_env()?, &api_key).await
}

pub(crate) async fn run(client: Client, api_key: &str) -> Result<(), Box<dyn Error>> {
    let buckets = [
        Bucket::per_hour("address:192.0.2.1", 300),
        Bucket::per_hour(format!("key:{api_key}"), 40),
        Bucket::per_hour("account:acme", 100),
        Bucket::per_hour("endpoint:/search", 1000),
    ];

    let mut grant_count = 0;
    let mut refusing_index = None;
    for _ in 0..200 {
        // A refusal charges nothing, so one key cannot use more of the account's limit than its
        // own.
        let decision = client.check(&buckets).await?;
        grant_count += u32::from(decision.is_granted());
        refusing_index = decision.refusing_bucket();
    }

    let bucket_name = match refusing_index {
        Some(index) => String::from_utf8_lossy(buckets[index].name()),
        None => "nothing".into(),
    };
    println!("{grant_count} granted, then refused by {bucket_name}");
    Ok(())
}
