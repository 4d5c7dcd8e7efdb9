//! The limit on requests in flight that follows the deciding server's queue delay.

use std::time::Duration;

use crate::engine_model::{BUCKET_LIMIT, EngineModel};
use crate::fixture::Fixture;

/// Runs one request, to which each server replies at its entry in `delays_ms`. The dispatcher is
/// polled every millisecond.
fn run_delayed_request(fixture: &mut Fixture, delays_ms: [u64; 3]) {
    let id = fixture.send_request();
    for elapsed_ms in 0..20 {
        for (server_id, delay_ms) in (1..).zip(delays_ms) {
            if delay_ms == elapsed_ms {
                fixture.deliver_grant(server_id, id);
            }
        }
        fixture.collect_outputs();
        fixture.advance_ms(1);
    }
}

/// Returns a fixture that has measured `rtt_ms` to every server.
fn create_warm_fixture(rtt_ms: u64) -> Fixture {
    let mut fixture = Fixture::new();
    for _ in 0..10 {
        run_delayed_request(&mut fixture, [rtt_ms; 3]);
    }
    fixture
}

/// Submits more requests than any limit allows, and returns the number that are sent at once.
fn measure_limit(fixture: &mut Fixture) -> u64 {
    let previous_count = fixture.dispatcher.stats().requests;
    for _ in 0..300 {
        fixture.submit_request().unwrap();
    }
    fixture.collect_outputs();
    fixture.dispatcher.stats().requests - previous_count
}

#[test]
fn only_queue_delay_of_the_deciding_server_lowers_the_limit() {
    for (rtt_ms, delays_ms, expected_limit) in [
        (1, [12, 1, 1], 32),
        (1, [5, 1, 1], 256),
        (1, [1, 12, 12], 256),
        (12, [12, 12, 12], 256),
    ] {
        let mut fixture = create_warm_fixture(rtt_ms);
        run_delayed_request(&mut fixture, delays_ms);
        assert_eq!(measure_limit(&mut fixture), expected_limit, "{delays_ms:?}");
    }
}

#[test]
fn scheduling_delay_of_the_client_does_not_lower_the_limit() {
    let mut fixture = create_warm_fixture(1);
    let id = fixture.send_request();

    fixture.now += Duration::from_millis(15);
    fixture.deliver_grant(1, id);

    assert_eq!(measure_limit(&mut fixture), 256);
}

#[test]
fn limit_expires_one_horizon_after_the_last_delayed_reply() {
    let mut fixture = create_warm_fixture(1);
    run_delayed_request(&mut fixture, [12, 1, 1]);

    fixture.advance_ms(52);

    assert_eq!(measure_limit(&mut fixture), 256);
}

/// Another tenant's overload holds the server's queue delay at 10 ms, at which the minimum limit
/// would allow only 3 of this client's 10 calls per millisecond.
#[test]
fn lasting_queue_delay_fails_no_call_of_a_quiet_tenant() {
    let mut fixture = create_warm_fixture(0);
    fixture.sent.clear();
    let mut max_pending_count = 0;

    for _ in 0..600 {
        let cutoff_ms = fixture.now.as_millis() as u64 - 10;
        let due_datagrams: Vec<_> = fixture
            .sent
            .extract_if(.., |datagram| datagram.sent_at_ms <= cutoff_ms)
            .collect();
        for datagram in due_datagrams {
            fixture.deliver_grant(datagram.destination.port().into(), datagram.request_id);
        }
        for _ in 0..10 {
            fixture.send_request();
        }
        max_pending_count = max_pending_count.max(fixture.dispatcher.stats().pending);
        fixture.advance_ms(1);
    }

    // The backlog reaches two horizons of calls, and is then sent.
    assert!(
        (1100..=1300).contains(&max_pending_count),
        "{max_pending_count}"
    );
    let stats = fixture.dispatcher.stats();
    assert_eq!((stats.pending, stats.timeouts, stats.unsent), (100, 0, 0));
}

#[test]
fn short_loss_of_capacity_fails_no_call() {
    for seed in 0..3 {
        let mut model = EngineModel::new(seed);
        model.run_load(0.8, 50);
        model.core_speed = 0.5;
        model.run_load(0.8, 100);
        model.core_speed = 1.0;
        model.run_load(0.8, 200);

        assert_eq!(model.failed_count, 0, "seed {seed}");
    }
}

#[test]
fn buckets_that_fill_at_the_onset_of_overload_keep_their_limit() {
    for (seed, core_speed) in [(1, 1.0), (0, 0.8), (1, 0.7)] {
        let mut model = EngineModel::new(seed);
        model.core_speed = core_speed;
        model.run_load(3.0, 480);

        for &grant_count in &model.grant_counts[1..] {
            let expected_range = BUCKET_LIMIT..=BUCKET_LIMIT * 11 / 10;
            assert!(
                expected_range.contains(&grant_count),
                "{grant_count} grants at core speed {core_speed}"
            );
        }
        // The overload lasts, so the nodes have started to shed.
        assert!(
            model
                .clients
                .iter()
                .all(|client| client.stats().timeouts > 0)
        );
    }
}
