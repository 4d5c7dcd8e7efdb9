//! The client's calls against a fleet that sheds load.

use std::assert_matches;
use std::time::Duration;

use r_client::testing::TestFleet;
use r_client::{Bucket, Client, NoDecision, Source};
use tokio::time::sleep;

/// Makes `fleet` shed half of all requests, and starts 10 calls in each of the next `duration_ms`
/// milliseconds. Returns once `client` has backed off.
async fn start_overload(fleet: &TestFleet, client: &Client, duration_ms: u64) {
    fleet.set_shed_fraction(0.5);
    let (fleet, load_client) = (fleet.clone(), client.clone());
    tokio::spawn(async move {
        for _ in 0..duration_ms {
            for _ in 0..10 {
                let client = load_client.clone();
                tokio::spawn(async move { client.peek(Bucket::per_hour("load", 10)).await });
            }
            sleep(Duration::from_millis(1)).await;
        }
        fleet.set_shed_fraction(0.0);
    });

    sleep(Duration::from_millis(700)).await;
    assert!(client.stats().throttled > 0);
}

#[tokio::test(start_paused = true)]
async fn admit_does_not_grant_an_exhausted_bucket() {
    let fleet = TestFleet::new();
    let client = fleet.client();
    let bucket = Bucket::per_hour("name", 5);
    assert!(
        client
            .admit(bucket.clone().tokens(5))
            .await
            .unwrap()
            .is_granted()
    );
    start_overload(&fleet, &client, 2000).await;

    let mut sources = Vec::new();
    for _ in 0..20 {
        let decision = client.admit(&bucket).await.unwrap();
        assert!(!decision.is_granted());
        sources.push(decision.source());
    }
    assert!(sources.contains(&Source::Outage(NoDecision::FleetOverloaded)));
}

#[tokio::test(start_paused = true)]
async fn acquire_retries_until_the_fleet_grants() {
    let fleet = TestFleet::new();
    let client = fleet.client();
    start_overload(&fleet, &client, 2000).await;
    let bucket = Bucket::per_hour("name", 100);

    let mut errors = Vec::new();
    for _ in 0..20 {
        errors.extend(client.acquire(&bucket, Duration::ZERO).await.err());
    }
    assert!(errors.contains(&NoDecision::FleetOverloaded.into()));

    for _ in 0..5 {
        let decision = client
            .acquire(&bucket, Duration::from_secs(10))
            .await
            .unwrap();
        assert!(decision.is_granted());
        assert_matches!(decision.source(), Source::Server(_));
    }
}

#[tokio::test(start_paused = true)]
async fn probe_is_neither_shed_nor_throttled() {
    let fleet = TestFleet::new();
    let client = fleet.client();
    start_overload(&fleet, &client, 2000).await;

    for _ in 0..20 {
        assert_matches!(client.probe().await, Ok(_));
    }
}

#[tokio::test(start_paused = true)]
async fn admit_keeps_sending_after_consecutive_calls_are_shed() {
    let fleet = TestFleet::new();
    let client = fleet.client();
    let bucket = Bucket::per_hour("name", 100);

    for shed_count in 3..10 {
        fleet.set_shed_fraction(1.0);
        for _ in 0..shed_count {
            let _ = client.admit(&bucket).await.unwrap();
            sleep(Duration::from_millis(1)).await;
        }

        fleet.set_shed_fraction(0.0);
        assert_matches!(
            client.admit(&bucket).await.unwrap().source(),
            Source::Server(_)
        );
    }
}
