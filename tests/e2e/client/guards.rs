//! Latency guards around a backend that hangs or fails fast.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use r_client::{Guard, Tracker};
use r_harness::{Fleet, HOUR, WAIT_TIMEOUT, generate_key, wait_until};

use super::helpers::connect_client;

fn create_guard(threshold: Duration) -> Guard {
    Tracker::new("backend")
        .ttl(HOUR)
        .min_samples(1)
        .below(threshold)
}

#[test]
fn hung_backend_call_trips_guard_before_it_returns() {
    let fleet = Fleet::start(&generate_key());
    let blocked_client = connect_client(&fleet);
    let other_client = connect_client(&fleet);
    let guard = &create_guard(Duration::from_millis(50));
    assert!(other_client.check(guard).unwrap().is_granted());

    thread::scope(|scope| {
        // The timed call blocks until `_sender` is dropped at the end of this closure.
        let (_sender, receiver) = mpsc::channel::<()>();
        scope.spawn(move || blocked_client.time(guard, || receiver.recv()));

        wait_until("the guard to trip", || {
            other_client.check(guard).unwrap().refusing_guard() == Some(0)
        });
    });
}

#[test]
fn tripped_guard_ignores_fast_failures_and_recovers_on_fast_success() {
    // No real call is this slow, so only the explicit report can trip the guard.
    let threshold = WAIT_TIMEOUT;
    let fleet = Fleet::start(&generate_key());
    let client = connect_client(&fleet);
    let guard = create_guard(threshold);
    let is_granted = || client.check(&guard).unwrap().is_granted();
    client.report(guard.tracker(), threshold).unwrap();
    wait_until("the guard to trip", || !is_granted());

    for _ in 0..100 {
        assert_eq!(client.time(&guard, || Err::<(), _>(503)), Err(503));
    }
    client.flush().unwrap();
    assert!(!is_granted());
    assert_eq!(client.stats().samples, 1);

    assert_eq!(client.time(&guard, || Ok::<_, ()>(200)), Ok(200));
    wait_until("the guard to recover", is_granted);
}
