//! Makes three calls against a limit of two per minute, and prints the `retry_after` of the third.

use std::error::Error;

use r_client::{Bucket, Client, Decision};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    run(Client::from_env()?).await
}

pub(crate) async fn run(client: Client) -> Result<(), Box<dyn Error>> {
    let bucket = Bucket::per_minute("export:alice", 2);
    for _ in 0..3 {
        match client.check(&bucket).await? {
            Decision::Granted(grant) => println!("granted, {} left", grant.remaining()),
            Decision::Refused(refusal) => match refusal.retry_after() {
                Some(wait) => println!("refused, wait {} ms", wait.as_millis()),
                None => println!("refused, the cost can never fit"),
            },
        }
    }
    Ok(())
}
