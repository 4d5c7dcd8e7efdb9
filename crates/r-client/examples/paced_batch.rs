//! Paces concurrent jobs to 1,000 per second. The first argument is the number of jobs, 10,000 by
//! default.
//!
//! Several instances of this program share the same limit.

use std::error::Error;
use std::time::{Duration, Instant};

use r_client::{Bucket, Client};
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let job_count = match std::env::args().nth(1) {
        Some(argument) => argument.parse()?,
        None => 10_000,
    };
    run(Client::from_env()?, job_count).await
}

pub(crate) async fn run(client: Client, job_count: u32) -> Result<(), Box<dyn Error>> {
    let started_at = Instant::now();
    let mut tasks = JoinSet::new();
    for _ in 0..job_count {
        let client = client.clone();
        let bucket = Bucket::per_second("partner-api", 1000);
        tasks.spawn(async move { client.acquire(bucket, Duration::from_mins(2)).await });
    }

    let mut grant_count = 0;
    for result in tasks.join_all().await {
        grant_count += u32::from(result?.is_granted());
    }

    let request_count = client.stats().requests;
    let elapsed = started_at.elapsed();
    println!("{grant_count} granted with {request_count} requests in {elapsed:.2?}");
    Ok(())
}
