//! Makes five calls against a limit of three with each `OnOutage` setting. Stop the fleet to see
//! how the settings differ.

use std::error::Error;

use r_client::{Bucket, Client, InvalidRequest, OnOutage, Source};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    run(Client::from_env()?).await
}

pub(crate) async fn run(client: Client) -> Result<(), Box<dyn Error>> {
    let (pages, logins, uploads) = tokio::try_join!(
        summarize_admissions(&client, "pages", OnOutage::Allow),
        summarize_admissions(&client, "logins", OnOutage::Refuse),
        summarize_admissions(&client, "uploads", OnOutage::DecideLocally),
    )?;
    println!("{pages}\n{logins}\n{uploads}");
    Ok(())
}

/// Calls `admit` five times, and returns a one-line summary of the decisions.
async fn summarize_admissions(
    client: &Client,
    bucket_name: &str,
    on_outage: OnOutage,
) -> Result<String, InvalidRequest> {
    let bucket = Bucket::per_hour(bucket_name, 3).on_outage(on_outage);

    let mut grant_count = 0;
    let mut fallback_count = 0;
    for _ in 0..5 {
        let decision = client.admit(&bucket).await?;
        grant_count += u32::from(decision.is_granted());
        fallback_count += u32::from(matches!(decision.source(), Source::Outage(_)));
    }

    Ok(format!(
        "{on_outage:?}: {grant_count} granted, {fallback_count} decided without the fleet"
    ))
}
