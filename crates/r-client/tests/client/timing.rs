//! `Client::time`: which latencies are reported, and when.

use std::future::pending;
use std::time::{Duration, Instant};

use r_client::testing::TestFleet;
use r_client::{Client, Guard, Tracker};
use tokio::time::{sleep, timeout};

/// Builds a guard with a threshold of 100 ms, on a tracker that needs only one sample.
fn build_guard() -> Guard {
    Tracker::new("backend")
        .ttl(Duration::from_secs(60))
        .min_samples(1)
        .below(Duration::from_millis(100))
}

async fn simulate_backend(latency_ms: u64, result: Result<(), ()>) -> Result<(), ()> {
    sleep(Duration::from_millis(latency_ms)).await;
    result
}

/// Asserts that the client has sent exactly one sample, and that the tracker's latency is
/// `expected`.
async fn assert_single_sample(client: &Client, expected: Duration) {
    let status = client.peek(build_guard()).await.unwrap();
    assert_eq!(status.guards()[0].latency, expected);
    assert_eq!(client.stats().samples, 1);
}

#[tokio::test(start_paused = true)]
async fn successful_work_is_reported_with_its_measured_latency() {
    let client = TestFleet::new().client();

    let result = client
        .time(&build_guard(), simulate_backend(30, Ok(())))
        .await;

    assert_eq!(result, Ok(()));
    assert_single_sample(&client, Duration::from_millis(30)).await;
}

#[tokio::test(start_paused = true)]
async fn work_that_never_completes_is_reported_at_the_threshold() {
    let client = TestFleet::new().client();
    let task_client = client.clone();
    let task = tokio::spawn(async move {
        task_client
            .time(&build_guard(), pending::<Result<(), ()>>())
            .await
    });

    sleep(Duration::from_millis(99)).await;
    assert!(client.check(build_guard()).await.unwrap().is_granted());
    sleep(Duration::from_millis(2)).await;
    assert!(!client.check(build_guard()).await.unwrap().is_granted());

    task.abort();
    sleep(Duration::from_millis(500)).await;
    assert_single_sample(&client, Duration::from_millis(100)).await;
}

#[tokio::test(start_paused = true)]
async fn failures_and_cancellations_below_the_threshold_are_not_reported() {
    let client = TestFleet::new().client();
    let guard = build_guard();

    let slow_failure = client.time(&guard, simulate_backend(400, Err(())));
    assert_eq!(slow_failure.await, Err(()));

    let fast_failure = client.time(&guard, simulate_backend(1, Err(())));
    assert_eq!(fast_failure.await, Err(()));

    let cancelled_work = client.time(&guard, simulate_backend(50, Ok(())));
    assert!(
        timeout(Duration::from_millis(5), cancelled_work)
            .await
            .is_err()
    );

    let fast_http_error = client.time_with(&guard, async { 503 }, |&status| status < 500);
    assert_eq!(fast_http_error.await, 503);

    assert_single_sample(&client, Duration::from_millis(100)).await;
}

#[test]
fn blocking_client_reports_blocked_work_and_success_but_not_a_fast_failure() {
    let client = TestFleet::new().blocking_client();
    let guard = build_guard();
    let started_at = Instant::now();

    let block_until_guard_refuses = || {
        while client.check(&guard).unwrap().is_granted() {
            assert!(started_at.elapsed() < Duration::from_secs(30));
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok::<_, ()>(())
    };
    assert_eq!(client.time(&guard, block_until_guard_refuses), Ok(()));

    assert_eq!(client.time(&guard, || Err::<(), _>(())), Err(()));
    assert!(!client.check(&guard).unwrap().is_granted());

    let high_threshold_guard = guard.tracker().below(Duration::from_secs(30));
    let samples_before = client.stats().samples;
    assert_eq!(
        client.time(&high_threshold_guard, || Ok::<_, ()>(())),
        Ok(())
    );
    client.flush().unwrap();
    assert_eq!(client.stats().samples, samples_before + 1);
}
