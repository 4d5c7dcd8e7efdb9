//! `report_keys`: the names that the fleet's tables show.

use std::time::Duration;

use r_client::testing::TestFleet;
use r_client::{Bucket, Builder, Client, Lease, Period, Request, Tracker};
use tokio::time::sleep;

/// Waits for the names to be sent, and returns those of the refused buckets, sorted.
async fn read_refused_names(fleet: &TestFleet) -> Vec<Option<String>> {
    sleep(Duration::from_secs(5)).await;
    let top = fleet.client().top().await.unwrap();
    let mut names: Vec<_> = top.refused.into_iter().map(|row| row.name).collect();
    names.sort();
    names
}

async fn exhaust_bucket(client: &Client, bucket: Bucket) {
    let _grant = client.check(&bucket).await.unwrap();
    assert!(!client.check(&bucket).await.unwrap().is_granted());
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_bucket_and_a_tracker_are_named_without_secrets() {
    let fleet = TestFleet::new();
    let client = fleet.client_with(Builder::report_keys);
    for bucket in [
        Bucket::per_hour("hidden", 1).hide_name(),
        Bucket::calendar("calendar", 1, Period::Month),
        Lease::new("lease", 1, Duration::from_mins(1)).into(),
        Bucket::per_hour("lockout", 1).block_for(Duration::from_mins(1)),
        Bucket::per_hour("sliding", 1),
        Bucket::per_hour("token:letmein", 1),
    ] {
        exhaust_bucket(&client, bucket).await;
    }
    let guard = Tracker::new("database").below(Duration::from_secs(1));
    let request = Request::new()
        .guard(guard)
        .bucket(Bucket::per_hour("granted", 9));
    assert!(client.admit(request).await.unwrap().is_granted());

    let names = read_refused_names(&fleet).await;
    let names: Vec<_> = names
        .iter()
        .map(|name| name.as_deref().unwrap_or("-"))
        .collect();
    assert_eq!(
        names.join(" "),
        "- calendar lease lockout sliding token:<redacted>"
    );
    let top = client.top().await.unwrap();
    assert_eq!(top.guards[0].name.as_deref(), Some("database"));
    assert!(
        top.busiest
            .iter()
            .any(|row| row.name.as_deref() == Some("granted"))
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_is_named_by_default_or_with_the_published_protocol() {
    let fleet = TestFleet::new();
    let published_client =
        fleet.client_with(|builder| builder.report_keys().published_protocol_only());
    let default_client = fleet.client();
    exhaust_bucket(&published_client, Bucket::per_hour("published", 1)).await;
    exhaust_bucket(&default_client, Bucket::per_hour("default", 1)).await;

    assert_eq!(read_refused_names(&fleet).await, [None, None]);
}

#[tokio::test(start_paused = true)]
async fn name_arrives_after_an_outage_although_its_caller_has_stopped() {
    let fleet = TestFleet::new();
    let client = fleet.client_with(Builder::report_keys);
    exhaust_bucket(&client, Bucket::per_hour("customer:42", 1)).await;
    fleet.set_silent(true);
    sleep(Duration::from_mins(2)).await;
    fleet.set_silent(false);

    for _ in 0..4 {
        sleep(Duration::from_secs(20)).await;
        assert_eq!(
            read_refused_names(&fleet).await,
            [Some("customer:42".into())]
        );
    }
}
