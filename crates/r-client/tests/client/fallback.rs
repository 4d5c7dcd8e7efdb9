//! `Client::admit`: each `OnOutage` setting, during an outage and at the tenant's bucket quota.

use std::assert_matches;
use std::time::Duration;

use r_client::testing::TestFleet;
use r_client::{Bucket, Client, NoDecision, OnOutage, Reason, Request, Source, Tracker};
use r_wire::{KeyFormat, Quotas};
use tokio::time::{Instant, sleep};

use crate::support::create_client;

/// For each setting, how many of four calls are granted against a limit of two.
const EXPECTED_GRANTS: [(OnOutage, usize); 3] = [
    (OnOutage::Allow, 4),
    (OnOutage::Refuse, 0),
    (OnOutage::DecideLocally, 2),
];

/// Builds a bucket with a limit of two tokens per hour.
fn build_bucket(name: &str, on_outage: OnOutage) -> Bucket {
    Bucket::per_hour(name, 2).on_outage(on_outage)
}

fn create_unresponsive_fleet() -> TestFleet {
    let fleet = TestFleet::new();
    fleet.set_silent(true);
    fleet
}

/// Creates a client whose tenant has a quota of one bucket. Also returns the bucket that fills that
/// quota, in which 9 tokens remain.
async fn create_client_at_bucket_quota() -> (Client, Bucket) {
    let quotas = Quotas {
        buckets: 1,
        ..Quotas::default()
    };
    let client = create_client(KeyFormat::V1, quotas);

    let existing_bucket = Bucket::per_hour("existing", 10);
    assert!(client.check(&existing_bucket).await.unwrap().is_granted());
    (client, existing_bucket)
}

/// Calls `admit` four times, asserts each decision's source, and returns the number of grants.
async fn count_grants(client: &Client, buckets: &[Bucket], expected_source: Source) -> usize {
    let mut grant_count = 0;
    for _ in 0..4 {
        let decision = client.admit(buckets).await.unwrap();
        assert_eq!(decision.source(), expected_source);
        grant_count += usize::from(decision.is_granted());
    }
    grant_count
}

#[tokio::test(start_paused = true)]
async fn each_setting_applies_during_an_outage() {
    for (on_outage, expected_grants) in EXPECTED_GRANTS {
        let client = create_unresponsive_fleet().client();
        let buckets = [build_bucket("name", on_outage)];

        let source = Source::Outage(NoDecision::Timeout);
        assert_eq!(
            count_grants(&client, &buckets, source).await,
            expected_grants
        );

        let decision = client.admit(&buckets).await.unwrap();
        assert_eq!(decision.buckets()[0].fallback, Some(on_outage));
        assert_eq!(
            client.check(&buckets).await,
            Err(NoDecision::Timeout.into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn request_with_mixed_settings_is_decided_atomically() {
    let client = create_unresponsive_fleet().client();
    let counted_bucket = build_bucket("counted", OnOutage::DecideLocally);
    let refusing_bucket = build_bucket("login", OnOutage::Refuse);
    let allowing_bucket = build_bucket("volume", OnOutage::Allow);

    let refusal = client
        .admit([counted_bucket.clone(), refusing_bucket])
        .await
        .unwrap();
    assert_eq!(refusal.refusing_bucket(), Some(1));
    assert_eq!(refusal.buckets()[1].refused, Some(Reason::Outage));

    let request = Request::new()
        .bucket(allowing_bucket.clone())
        .bucket(counted_bucket)
        .guard(Tracker::new("database").below(Duration::from_millis(1)));
    let grant = client.admit(request).await.unwrap();
    assert!(grant.is_granted());
    assert_eq!(grant.buckets()[1].remaining, 1);
    assert_eq!(grant.guards().len(), 1);

    let refusal = client.admit(allowing_bucket.tokens(3)).await.unwrap();
    assert_eq!(refusal.retry_after(), None);
}

#[tokio::test(start_paused = true)]
async fn admit_skips_an_unresponsive_fleet_until_a_probe_succeeds() {
    let fleet = create_unresponsive_fleet();
    let client = fleet.client();
    let bucket = build_bucket("name", OnOutage::Refuse);
    for _ in 0..4 {
        assert!(!client.admit(&bucket).await.unwrap().is_granted());
    }

    let started_at = Instant::now();
    assert!(!client.admit(&bucket).await.unwrap().is_granted());
    assert_eq!(started_at.elapsed(), Duration::ZERO);

    let invalid_bucket = Bucket::new("name", 1, Duration::ZERO);
    assert!(client.admit(invalid_bucket).await.is_err());

    fleet.set_silent(false);
    sleep(Duration::from_millis(200)).await;
    let decision = client.admit(&bucket).await.unwrap();
    assert_matches!(decision.source(), Source::Server(_));

    let request_count = client.stats().requests;
    sleep(Duration::from_secs(5)).await;
    assert_eq!(
        client.stats().requests,
        request_count,
        "probing must stop after the outage"
    );
}

#[tokio::test(start_paused = true)]
async fn local_grants_can_be_refunded_and_expire() {
    let fleet = create_unresponsive_fleet();
    let client = fleet.client();
    let request = Request::new()
        .bucket(build_bucket("name", OnOutage::DecideLocally).tokens(2))
        .refundable();

    let ticket = client.admit(&request).await.unwrap().ticket().unwrap();
    assert_eq!(ticket.to_string().parse(), Ok(ticket));
    assert_eq!(client.refund(ticket, &request).await, Ok(2));

    assert!(client.admit(&request).await.unwrap().is_granted());
    sleep(Duration::from_secs(5)).await;
    assert!(!client.admit(&request).await.unwrap().is_granted());
    assert_eq!(client.stats().fallbacks, 3);
    assert_eq!(client.stats().local_buckets, 1);

    fleet.advance(Duration::from_hours(1));
    assert_eq!(client.stats().local_buckets, 0);
    assert!(client.admit(&request).await.unwrap().is_granted());
}

#[tokio::test]
async fn each_setting_applies_at_the_bucket_quota_and_other_buckets_are_charged() {
    for (on_outage, expected_grants) in EXPECTED_GRANTS {
        let (client, existing_bucket) = create_client_at_bucket_quota().await;
        let buckets = [build_bucket("new", on_outage), existing_bucket.clone()];

        let refusal = client.check(&buckets).await.unwrap();
        assert_eq!(refusal.buckets()[0].refused, Some(Reason::NoRoom));

        assert_eq!(
            count_grants(&client, &buckets, Source::NoRoom).await,
            expected_grants
        );
        let status = client.peek(&existing_bucket).await.unwrap();
        assert_eq!(status.remaining() as usize, 9 - expected_grants);
    }
}

#[tokio::test]
async fn fallback_at_the_bucket_quota_does_not_override_another_refusal() {
    let (client, existing_bucket) = create_client_at_bucket_quota().await;
    let buckets = [
        build_bucket("new", OnOutage::Allow),
        existing_bucket.tokens(10),
    ];

    let refusal = client.admit(buckets).await.unwrap();

    assert_eq!(refusal.refusing_bucket(), Some(1));
}

#[tokio::test]
async fn local_charge_is_refunded_when_the_fleet_refuses_the_other_buckets() {
    let (client, existing_bucket) = create_client_at_bucket_quota().await;
    let new_bucket = build_bucket("new", OnOutage::DecideLocally);

    // The first request of each call finds enough tokens in `existing_bucket` and charges nothing.
    // Both calls then charge `new_bucket` locally, and only one second request is granted.
    let buckets = [new_bucket.clone(), existing_bucket.tokens(9)];
    let (first, second) = tokio::join!(client.admit(&buckets), client.admit(&buckets));
    assert_ne!(first.unwrap().is_granted(), second.unwrap().is_granted());

    assert!(client.admit(&new_bucket).await.unwrap().is_granted());
    assert!(!client.admit(&new_bucket).await.unwrap().is_granted());
}
