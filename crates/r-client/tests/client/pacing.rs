//! `Client::acquire`: its ordering, its timeouts, and the number of requests that it sends.

use std::time::Duration;

use r_client::testing::TestFleet;
use r_client::{Bucket, Client, NoDecision, Tracker};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep};

const MINUTE: Duration = Duration::from_mins(1);

/// Spawns an `acquire` call with no timeout. The task returns the time of the grant.
fn spawn_waiter(client: &Client, bucket: &Bucket) -> JoinHandle<Instant> {
    let client = client.clone();
    let bucket = bucket.clone();
    tokio::spawn(async move {
        let decision = client.acquire(bucket, Duration::MAX).await.unwrap();
        assert!(decision.is_granted());
        Instant::now()
    })
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_waiters_are_paced_at_the_limit_with_few_extra_requests() {
    for client_count in [1, 4] {
        let fleet = TestFleet::new();
        let clients: Vec<Client> = (0..client_count).map(|_| fleet.client()).collect();
        let started_at = Instant::now();

        let mut tasks = JoinSet::new();
        for client in clients.iter().cycle().take(10_000) {
            let client = client.clone();
            let bucket = Bucket::per_second("api", 1000);
            tasks.spawn(async move { client.acquire(bucket, MINUTE).await });
        }
        for result in tasks.join_all().await {
            assert!(result.unwrap().is_granted());
        }

        let elapsed = started_at.elapsed();
        assert!(
            (Duration::from_secs(9)..Duration::from_secs(10)).contains(&elapsed),
            "{elapsed:?}"
        );
        let request_count: u64 = clients.iter().map(|client| client.stats().requests).sum();
        assert!(request_count < 12_000, "{request_count} requests");
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_are_granted_in_arrival_order_regardless_of_cost() {
    let client = TestFleet::new().client();
    let waiters = [2, 3, 1, 3, 1]
        .map(|cost| spawn_waiter(&client, &Bucket::per_second("name", 3).tokens(cost)));

    let mut grant_times = Vec::new();
    for waiter in waiters {
        grant_times.push(waiter.await.unwrap());
    }

    assert!(grant_times.is_sorted_by(|earlier, later| *earlier + Duration::from_secs(1) <= *later));
    assert_eq!(client.stats().requests, 9);
}

#[tokio::test(start_paused = true)]
async fn request_that_cannot_fit_before_its_timeout_is_refused_without_waiting() {
    let client = TestFleet::new().client();
    let bucket = Bucket::per_minute("name", 10);
    let _earlier_waiters = [(); 11].map(|()| spawn_waiter(&client, &bucket));
    sleep(Duration::from_millis(1)).await;
    let started_at = Instant::now();

    let cost_above_limit = bucket.clone().tokens(11);
    let refusal = client
        .acquire(cost_above_limit, Duration::MAX)
        .await
        .unwrap();
    assert_eq!(refusal.retry_after(), None);

    let refusal = client
        .acquire(&bucket, Duration::from_secs(59))
        .await
        .unwrap();
    assert!(refusal.retry_after() > Some(Duration::from_secs(59)));

    assert_eq!(started_at.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn waiters_that_time_out_or_are_cancelled_leave_the_queue() {
    let client = TestFleet::new().client();
    let bucket = Bucket::per_second("name", 1);
    let started_at = Instant::now();
    let [_, cancelled_waiter, _, _, last_waiter] = [(); 5].map(|()| spawn_waiter(&client, &bucket));

    sleep(Duration::from_millis(100)).await;
    cancelled_waiter.abort();

    let decision = client
        .acquire(&bucket, Duration::from_millis(1400))
        .await
        .unwrap();
    assert!(!decision.is_granted());
    assert!(started_at.elapsed() <= Duration::from_millis(1500));

    let last_wait = last_waiter.await.unwrap() - started_at;
    assert!((Duration::from_secs(3)..Duration::from_millis(3100)).contains(&last_wait));
}

#[tokio::test(start_paused = true)]
async fn acquire_retries_through_an_outage_and_a_refusing_guard() {
    let fleet = TestFleet::new();
    let client = fleet.client();
    let bucket = Bucket::per_second("name", 1);

    fleet.set_silent(true);
    let result = client.acquire(&bucket, Duration::from_millis(500)).await;
    assert_eq!(result, Err(NoDecision::Timeout.into()));

    let waiter = spawn_waiter(&client, &bucket);
    sleep(Duration::from_secs(3)).await;
    fleet.set_silent(false);
    waiter.await.unwrap();

    let tracker = Tracker::new("database");
    let started_at = Instant::now();
    fleet.set_latency(&tracker, Duration::from_millis(500));
    let decision = client
        .acquire(tracker.below(Duration::from_millis(100)), MINUTE)
        .await
        .unwrap();
    assert!(decision.is_granted());
    assert!(
        (Duration::from_secs(10)..Duration::from_millis(11_500)).contains(&started_at.elapsed())
    );
}

#[tokio::test(start_paused = true)]
async fn advancing_the_test_fleet_resumes_a_waiter() {
    let fleet = TestFleet::new();
    let client = fleet.client();
    let bucket = Bucket::per_minute("name", 1);
    let started_at = Instant::now();
    let [_, second_waiter] = [(); 2].map(|()| spawn_waiter(&client, &bucket));

    sleep(Duration::from_millis(1)).await;
    fleet.advance(MINUTE);

    assert_eq!(
        second_waiter.await.unwrap() - started_at,
        Duration::from_millis(1)
    );
}

#[tokio::test(start_paused = true)]
async fn queue_delay_ends_when_the_waiter_that_caused_it_is_cancelled() {
    let client = TestFleet::new().client();
    let bucket = Bucket::per_hour("name", 10);
    let decision = client.check(bucket.clone().tokens(5)).await.unwrap();
    assert!(decision.is_granted());

    let started_at = Instant::now();
    let large_cost_waiter = spawn_waiter(&client, &bucket.clone().tokens(10));
    sleep(MINUTE).await;
    let small_cost_waiter = spawn_waiter(&client, &bucket);
    sleep(MINUTE).await;
    large_cost_waiter.abort();

    let elapsed = small_cost_waiter.await.unwrap() - started_at;
    assert!((2 * MINUTE..3 * MINUTE).contains(&elapsed));
}

#[tokio::test(start_paused = true)]
async fn reset_resumes_a_waiter() {
    let client = TestFleet::new().client();
    let bucket = Bucket::per_hour("name", 1);
    assert!(client.check(&bucket).await.unwrap().is_granted());

    let started_at = Instant::now();
    let waiter = spawn_waiter(&client, &bucket);
    sleep(MINUTE).await;
    assert_eq!(client.reset(&bucket).await.unwrap(), 1);

    let elapsed = waiter.await.unwrap() - started_at;
    assert!((MINUTE..2 * MINUTE).contains(&elapsed));
}
