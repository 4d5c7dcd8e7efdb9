//! The local fallback starts from the count in the fleet's latest reply.

use std::time::Duration;

use r_client::testing::TestFleet;
use r_client::{Bucket, Builder, Client, Reason, Request};

/// Returns a fleet, and a client that has been granted `used_tokens` of the returned bucket, whose
/// limit is 10 per hour.
async fn create_used_bucket(used_tokens: u32) -> (TestFleet, Client, Bucket) {
    let fleet = TestFleet::new();
    let client = fleet.client();
    let bucket = Bucket::per_hour("name", 10);
    let decision = client.admit(bucket.clone().tokens(used_tokens)).await;
    assert!(decision.unwrap().is_granted());
    (fleet, client, bucket)
}

/// Starts an outage, and returns how many of 20 calls to `admit` are granted.
async fn count_local_grants(fleet: &TestFleet, client: &Client, bucket: &Bucket) -> u32 {
    fleet.set_silent(true);
    let mut grant_count = 0;
    for _ in 0..20 {
        grant_count += u32::from(client.admit(bucket).await.unwrap().is_granted());
    }
    grant_count
}

#[tokio::test(start_paused = true)]
async fn fallback_grants_only_the_remainder_of_the_limit() {
    for (used_tokens, expected_grants) in [(10, 0), (9, 1), (5, 5), (4, 6), (1, 9)] {
        let (fleet, client, bucket) = create_used_bucket(used_tokens).await;
        assert_eq!(
            count_local_grants(&fleet, &client, &bucket).await,
            expected_grants
        );

        fleet.advance(Duration::from_mins(61));
        assert_eq!(count_local_grants(&fleet, &client, &bucket).await, 10);
    }
}

#[tokio::test(start_paused = true)]
async fn tokens_become_available_at_the_reported_retry_time_and_when_the_bucket_is_empty() {
    let (fleet, client, bucket) = create_used_bucket(1).await;
    fleet.advance(Duration::from_mins(40));
    assert!(
        client
            .check(bucket.clone().tokens(9))
            .await
            .unwrap()
            .is_granted()
    );
    assert!(!client.check(&bucket).await.unwrap().is_granted());

    fleet.set_silent(true);
    for (cost, expected_minutes) in [(1, 20.0), (2, 60.0)] {
        let refusal = client.admit(bucket.clone().tokens(cost)).await.unwrap();
        assert_eq!(refusal.buckets()[0].refused, Some(Reason::OverLimit));
        assert_eq!(refusal.remaining(), 0);
        let retry_minutes = refusal.retry_after().unwrap().as_secs_f64() / 60.0;
        assert_eq!(retry_minutes.round(), expected_minutes);
    }
    let refusal = client.admit(bucket.clone().tokens(11)).await.unwrap();
    assert_eq!(refusal.retry_after(), None);

    fleet.advance(Duration::from_mins(21));
    assert_eq!(count_local_grants(&fleet, &client, &bucket).await, 1);
    fleet.advance(Duration::from_mins(40));
    assert_eq!(count_local_grants(&fleet, &client, &bucket).await, 9);
}

#[tokio::test(start_paused = true)]
async fn exhausted_bucket_refuses_the_whole_request_and_affects_no_other_bucket() {
    let (fleet, client, bucket) = create_used_bucket(10).await;
    let other_limit = Bucket::per_hour("name", 3);
    fleet.set_silent(true);

    let refusal = client.admit([other_limit.clone(), bucket.clone()]).await;
    assert_eq!(refusal.unwrap().refusing_bucket(), Some(1));
    assert_eq!(count_local_grants(&fleet, &client, &other_limit).await, 3);

    let zero_cost_grant = client.admit(bucket.tokens(0)).await.unwrap();
    assert!(zero_cost_grant.is_granted());
    assert_eq!(zero_cost_grant.remaining(), 0);
}

#[tokio::test(start_paused = true)]
async fn refund_lowers_the_count_once() {
    let (fleet, client, bucket) = create_used_bucket(4).await;
    let request = Request::new().bucket(bucket.clone().tokens(6)).refundable();
    let ticket = client.admit(request).await.unwrap().ticket().unwrap();

    for expected_tokens in [2, 0] {
        let result = client
            .refund(ticket, [bucket.clone(), bucket.clone()])
            .await;
        assert_eq!(result, Ok(expected_tokens));
    }

    assert_eq!(count_local_grants(&fleet, &client, &bucket).await, 2);
}

#[tokio::test(start_paused = true)]
async fn reset_clears_the_count_even_during_an_outage() {
    for is_unresponsive in [false, true] {
        let (fleet, client, bucket) = create_used_bucket(10).await;
        fleet.set_silent(is_unresponsive);
        assert_eq!(client.reset(&bucket).await.is_err(), is_unresponsive);

        assert_eq!(count_local_grants(&fleet, &client, &bucket).await, 10);
    }
}

#[tokio::test(start_paused = true)]
async fn later_reply_replaces_the_count_after_another_client_resets_the_bucket() {
    let (fleet, client, bucket) = create_used_bucket(10).await;
    assert_eq!(fleet.client().reset(&bucket).await, Ok(10));
    assert_eq!(client.peek(&bucket).await.unwrap().remaining(), 10);

    assert_eq!(count_local_grants(&fleet, &client, &bucket).await, 10);
}

#[tokio::test(start_paused = true)]
async fn count_lasts_one_window_without_extensions() {
    let fleet = TestFleet::new();
    let client = fleet.client_with(Builder::published_protocol_only);
    let bucket = Bucket::per_hour("name", 1);
    assert!(client.admit(&bucket).await.unwrap().is_granted());

    fleet.advance(Duration::from_mins(59));
    assert_eq!(count_local_grants(&fleet, &client, &bucket).await, 0);
    fleet.advance(Duration::from_mins(1));
    assert_eq!(count_local_grants(&fleet, &client, &bucket).await, 1);
}

#[tokio::test(start_paused = true)]
async fn count_below_a_64th_of_the_limit_is_not_cached() {
    for (used_tokens, expected_remaining) in [(9, 639), (10, 629)] {
        let fleet = TestFleet::new();
        let client = fleet.client();
        let bucket = Bucket::per_hour("name", 640);
        assert!(
            client
                .admit(bucket.clone().tokens(used_tokens))
                .await
                .unwrap()
                .is_granted()
        );

        fleet.set_silent(true);
        assert_eq!(
            client.admit(&bucket).await.unwrap().remaining(),
            expected_remaining
        );
    }
}
