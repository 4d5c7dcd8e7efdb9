//! Allows each user three login attempts per hour, and resets one user's count.

use std::error::Error;

use r_client::{Bucket, Client};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    run(Client::from_env()?).await
}

pub(crate) async fn run(client: Client) -> Result<(), Box<dyn Error>> {
    for user in ["alice", "alice", "alice", "alice", "bob"] {
        attempt_login(&client, user).await?;
    }

    let freed_tokens = client.reset(build_login_bucket("alice")).await?;
    println!("reset freed {freed_tokens}");

    attempt_login(&client, "alice").await
}

fn build_login_bucket(user: &str) -> Bucket {
    Bucket::per_hour(format!("login:{user}"), 3)
}

async fn attempt_login(client: &Client, user: &str) -> Result<(), Box<dyn Error>> {
    let decision = client.check(build_login_bucket(user)).await?;
    let verdict = if decision.is_granted() {
        "granted"
    } else {
        "refused"
    };
    println!("{user}: {verdict}, {} left", decision.remaining());
    Ok(())
}
