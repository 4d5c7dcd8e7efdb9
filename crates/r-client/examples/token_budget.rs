//! Reserves 4,000 tokens for a model call, then refunds all but the 900 that it used.

use std::error::Error;

use r_client::{Bucket, Client, Request};

const RESERVED_TOKENS: u32 = 4000;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    run(Client::from_env()?).await
}

pub(crate) async fn run(client: Client) -> Result<(), Box<dyn Error>> {
    let budget = Bucket::per_hour("model:acme", 100_000);

    let reservation = Request::new()
        .bucket(budget.clone().tokens(RESERVED_TOKENS))
        .refundable();
    let decision = client.check(reservation).await?;
    let ticket = decision.ticket().ok_or("the token budget is exhausted")?;
    println!("reserved, {} left", decision.remaining());

    let used_tokens = 900;
    let unused_tokens = RESERVED_TOKENS - used_tokens;
    client
        .refund(ticket, budget.clone().tokens(unused_tokens))
        .await?;

    let status = client.peek(budget).await?;
    println!("settled, {} left", status.remaining());
    Ok(())
}
