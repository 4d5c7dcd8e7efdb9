//! Reading heavy hitters, and resetting a bucket from its row.

use std::time::Duration;

use r_client::testing::TestFleet;
use r_client::top::Kind;
use r_client::{Bucket, Error, Lease, NoDecision, Period, Request, Tracker};

#[tokio::test(start_paused = true)]
async fn all_pages_are_read_and_sorted_by_count() {
    let fleet = TestFleet::new();
    let client = fleet.client();
    for limit in 1..=50 {
        for _ in 0..51 {
            let _ = client.check(Bucket::per_hour("api", limit)).await.unwrap();
        }
        fleet.advance(Duration::from_secs(1));
    }
    let tracker = Tracker::new("database");
    fleet.set_latency(&tracker, Duration::from_millis(300));
    let request = Request::new().guard(tracker.below(Duration::from_millis(100)));
    assert!(!client.check(&request).await.unwrap().is_granted());

    let top = client.top().await.unwrap();
    let counts = top.refused.iter().map(|row| (row.limit, row.count));
    assert!(counts.eq((1..=50).map(|limit| (limit, 51 - limit))));
    assert_eq!((top.totals.checks, top.totals.refusals), (2551, 1276));
    assert_eq!(top.refused[0].share, 50.0 / 1276.0);
    assert_eq!(top.busiest.len(), 50);
    let guard = &top.guards[0];
    assert_eq!(
        (
            guard.refusals,
            guard.latency.as_millis(),
            guard.threshold.as_millis()
        ),
        (1, 300, 100)
    );
}

#[tokio::test(start_paused = true)]
async fn row_resets_each_kind_of_bucket_and_its_lockout() {
    let hour = Duration::from_hours(1);
    for (bucket, kind) in [
        (Bucket::per_hour("api", 1), Kind::Sliding),
        (Bucket::per_hour("api", 1).block_for(hour), Kind::Sliding),
        (
            Bucket::per_hour("api", 1 << 40).tokens(1u64 << 40),
            Kind::Sliding,
        ),
        (
            Bucket::calendar("api", 1, Period::Year).block_for(hour),
            Kind::Period,
        ),
        (Lease::new("api", 1, hour).into(), Kind::Lease),
    ] {
        let fleet = TestFleet::new();
        let client = fleet.client();
        let grant = client.check(&bucket).await.unwrap();
        assert!(grant.is_granted() && !client.check(&bucket).await.unwrap().is_granted());
        fleet.advance(Duration::from_secs(1));

        let operator = fleet.client();
        let row = operator.top().await.unwrap().refused.remove(0);
        assert_eq!((row.kind, &row.name), (kind, &None));
        assert_eq!(operator.reset_row(&row).await, Ok(bucket.limit()));
        assert!(client.check(&bucket).await.unwrap().is_granted(), "{row:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn unanswered_queries_do_not_count_against_the_servers() {
    let fleet = TestFleet::new();
    let client = fleet.client();
    let _ = client.check(Bucket::per_hour("api", 1)).await.unwrap();

    fleet.set_silent(true);
    for _ in 0..5 {
        assert_eq!(
            client.top().await,
            Err(Error::NoDecision(NoDecision::Timeout))
        );
    }
    let stats = client.stats();
    assert!(stats.servers[0].is_responsive && stats.timeouts == 0);
}

#[tokio::test(start_paused = true)]
async fn overloaded_test_fleet_still_answers() {
    let fleet = TestFleet::new();
    fleet.set_shed_fraction(1.0);
    assert_eq!(fleet.client().top().await.unwrap().refused, []);
}
