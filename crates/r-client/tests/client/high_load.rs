//! Many concurrent calls: their memory use, and the limits on their number.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use allocation_counter::AllocationInfo;
use r_client::testing::TestFleet;
use r_client::{Bucket, NoDecision, Policy, RequestRef};

use crate::fixture::{Fixture, build_servers};

/// Polls `future` once, and returns it with the result of that poll.
fn poll_once<F: Future>(future: F) -> (Pin<Box<F>>, Poll<F::Output>) {
    let mut future = Box::pin(future);
    let result = future
        .as_mut()
        .poll(&mut Context::from_waker(Waker::noop()));
    (future, result)
}

/// Measures the allocations of a burst of `request_count` requests, followed by a light load that
/// always leaves a few requests pending.
fn measure_burst_allocations(request_count: usize) -> AllocationInfo {
    let mut fixture = Fixture::with_servers(&build_servers(&[1]));

    allocation_counter::measure(|| {
        assert!((0..request_count).all(|_| fixture.submit_request().is_ok()));
        fixture.collect_outputs();
        while let Some(datagram) = fixture.sent.pop() {
            fixture.deliver_grant(1, datagram.request_id);
            assert_eq!(fixture.outcomes.pop(), Some((0, Ok(1))));
        }
        assert_eq!(fixture.dispatcher.stats().replies, request_count as u64);

        for _ in 0..20 {
            fixture.send_request();
            fixture.advance_ms(20);
        }
        assert!(fixture.dispatcher.stats().pending > 0);
    })
}

#[test]
fn memory_is_linear_in_burst_size_and_is_released_under_light_load() {
    // Capacities double, so sizes that differ by a factor of 8 fill the collections equally.
    let small = measure_burst_allocations(12_500);
    let large = measure_burst_allocations(100_000);

    assert!(
        large.bytes_max <= 8 * small.bytes_max,
        "{small:?} and {large:?}"
    );
    assert!(large.bytes_max < 100_000 * 1000, "{large:?}");
    assert!(large.bytes_current < 1 << 20, "{large:?}");
}

/// Middleware embeds these futures in its own, and allocates one of those for every HTTP request.
#[tokio::test]
async fn check_and_admit_futures_do_not_exceed_their_size_budget() {
    const MAX_FUTURE_BYTES: usize = 392;
    let client = TestFleet::new().client();

    let check_bytes = size_of_val(&client.check(RequestRef::default()));
    assert!(check_bytes <= MAX_FUTURE_BYTES, "{check_bytes} bytes");

    let admit_bytes = size_of_val(&client.admit(RequestRef::default()));
    assert!(admit_bytes <= MAX_FUTURE_BYTES, "{admit_bytes} bytes");
}

#[tokio::test(start_paused = true)]
async fn full_send_queue_rejects_immediately_and_every_queued_call_is_decided() {
    let client = TestFleet::new().client();
    let bucket = Bucket::per_hour("api", 100_000);
    let queued_calls: Vec<_> = (0..Policy::default().max_queued)
        .map(|_| poll_once(client.check(&bucket)).0)
        .collect();

    let (_, result) = poll_once(client.check(&bucket));
    assert_eq!(
        result,
        Poll::Ready(Err(NoDecision::Overloaded(131_072).into()))
    );

    for (index, call) in queued_calls.into_iter().enumerate() {
        assert_eq!(call.await.unwrap().is_granted(), index < 100_000);
    }
    let stats = client.stats();
    assert_eq!(stats.pending, 0);
    assert_eq!(stats.unsent, 1);
    assert_eq!(stats.timeouts, 0);
}

#[tokio::test(start_paused = true)]
async fn acquire_is_rejected_immediately_while_max_waiters_are_waiting() {
    let policy = Policy {
        max_waiters: 2,
        ..Policy::default()
    };
    let client = TestFleet::new().client_with(|builder| builder.policy(policy));
    let acquire_token = |name| client.acquire(Bucket::per_second(name, 1), Duration::from_secs(5));
    let mut waiters = vec![poll_once(acquire_token("a")), poll_once(acquire_token("b"))];

    let (_, result) = poll_once(acquire_token("c"));
    assert_eq!(result, Poll::Ready(Err(NoDecision::Overloaded(2).into())));
    assert_eq!(client.stats().waiters, 2);
    assert_eq!(client.stats().refused_waiters, 1);

    waiters.pop();
    assert!(acquire_token("c").await.unwrap().is_granted());
}

#[tokio::test(start_paused = true)]
async fn call_that_is_never_polled_again_does_not_block_other_calls() {
    let client = TestFleet::new().client();
    let bucket = Bucket::per_hour("api", 10);
    let _unpolled_calls = [(); 2].map(|()| poll_once(client.check(&bucket)));

    for expected_remaining in [7, 6, 5] {
        assert_eq!(
            client.check(&bucket).await.unwrap().remaining(),
            expected_remaining
        );
    }
}
