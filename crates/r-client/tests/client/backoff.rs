//! The adaptive in-flight limit and the retransmission budget, under overload and other faults.

use r_client::NoDecision;

use crate::fixture::Fixture;
use crate::fleet_model::{CallCounts, FleetModel};

/// Returns a model in which four clients have offered three times the capacity for one second.
fn create_overloaded_model() -> FleetModel {
    let mut model = FleetModel::new(4, &[1], 20);
    model.run_load(15, 1000);
    assert!(model.get_stats().in_flight_limit < 256);
    model
}

#[test]
fn overloaded_fleet_stays_busy_and_excess_calls_fail_locally() {
    for (client_count, capacity, calls_per_ms) in
        [(2, 10, 15), (4, 20, 15), (20, 20, 3), (8, 8, 10)]
    {
        let mut model = FleetModel::new(client_count, &[1], capacity);
        model.run_load(calls_per_ms, 1000);
        let before = model.get_stats();
        let counts = model.run_load(calls_per_ms, 2000);
        let stats = model.get_stats();

        assert!(counts.decided >= 2000 * capacity * 9 / 10, "{counts:?}");
        assert!(counts.unsent > counts.timed_out);
        assert_eq!(stats.throttled, stats.unsent);
        assert!(stats.pending <= 2 * 256);

        // One retransmission for five requests, and one per horizon.
        let replay_count = stats.replays - before.replays;
        assert!(replay_count <= (stats.requests - before.requests) / 5 + 2000 / 60 + 64);
    }
}

#[test]
fn client_is_at_full_rate_within_half_a_second_after_overload() {
    let mut model = create_overloaded_model();

    model.run_load(3, 500);
    assert_eq!(model.get_stats().in_flight_limit, 256);

    let expected = CallCounts {
        decided: 4 * 3 * 500,
        ..CallCounts::default()
    };
    assert_eq!(model.run_load(3, 500), expected);
}

#[test]
fn burst_is_accepted_after_overload_and_an_idle_period() {
    let mut client = create_overloaded_model().clients.remove(0);
    client.advance_ms(500);

    assert!((0..100_000).all(|_| client.submit_request().is_ok()));
}

#[test]
fn overload_fails_queued_requests_within_one_unit_but_keeps_amendments() {
    let mut client = create_overloaded_model().clients.remove(0);
    let error = (0..1000).find_map(|_| client.submit_request().err());
    assert_eq!(error, Some(NoDecision::FleetOverloaded));

    let reset_id = client.submit_reset();

    client.advance_ms(20);
    assert!(client.dispatcher.stats().pending <= 256);
    let throttled = Err(NoDecision::FleetOverloaded);
    assert!(
        client
            .outcomes
            .iter()
            .any(|(_, result)| *result == throttled)
    );

    client.advance_ms(200);
    assert_eq!(client.get_transmissions(reset_id).len(), 2);
}

#[test]
fn burst_of_100_000_calls_is_decided_by_a_healthy_fleet() {
    let mut model = FleetModel::new(1, &[1], 100);
    model.run_load(100_000, 1);

    let expected = CallCounts {
        decided: 100_000,
        ..CallCounts::default()
    };
    assert_eq!(model.run_load(0, 1100), expected);
}

#[test]
fn packet_loss_causes_no_backoff() {
    for server_ids in [&[1][..], &[1, 2, 3]] {
        let mut model = FleetModel::new(1, server_ids, 100);
        model.loss_probability = 0.05;

        let counts = model.run_load(20, 3000);
        let stats = model.get_stats();
        assert!(stats.replays + stats.completions > 4096, "{stats:?}");
        assert_eq!(stats.suppressed_retransmissions, 0);
        assert_eq!(counts.unsent, 0);
        assert_eq!(stats.in_flight_limit, 256);
    }
}

#[test]
fn completions_to_a_dead_server_use_only_its_own_budget() {
    let mut model = FleetModel::new(1, &[1, 2], 100);
    model.live_server_ids = vec![2];
    let counts = model.run_load(20, 1000);
    let stats = model.get_stats();

    assert_eq!((counts.timed_out, counts.unsent), (0, 0));
    assert!(stats.completions <= 4096 + stats.requests / 5 + 1000 / 60 + 1);
    assert!(stats.suppressed_retransmissions > 10_000);

    // The live server still gets the replays that hide an outage shorter than one round.
    model.live_server_ids.clear();
    model.run_load(20, 10);
    model.live_server_ids = vec![2];
    model.run_load(20, 100);
    assert_eq!(model.get_stats().timeouts, 0);
}

#[test]
fn repeated_short_outages_cause_no_backoff() {
    for outage_ms in [15, 50, 150, 1000] {
        let mut model = FleetModel::new(1, &[1], 100);
        for _ in 0..3 {
            model.live_server_ids.clear();
            model.run_load(10, outage_ms);
            model.live_server_ids = vec![1];
            model.run_load(10, 100);
            assert_eq!(model.get_stats().in_flight_limit, 256);
            assert_eq!(model.run_load(10, 2 * outage_ms).timed_out, 0);
        }

        let stats = model.get_stats();
        assert_eq!((stats.unsent, stats.suppressed_retransmissions), (0, 0));
    }
}

#[test]
fn long_outage_limits_replays_to_a_fifth_of_requests() {
    let mut fixture = Fixture::new();
    for _ in 0..100 {
        assert!((0..250).all(|_| fixture.submit_request().is_ok()));
        fixture.collect_outputs();
        fixture.advance_ms(60);
    }

    let stats = fixture.dispatcher.stats();
    assert_eq!(stats.requests, 25_000);
    assert!((5000..=4096 + 5000 + 100).contains(&stats.replays));
    assert_eq!(
        stats.suppressed_retransmissions,
        3 * (25_000 - stats.replays)
    );
}

#[test]
fn queued_amendments_do_not_delay_the_failure_of_later_requests() {
    let mut client = create_overloaded_model().clients.remove(0);
    client.advance_ms(20);
    // The client stays at its in-flight limit, with a reset at the front of the queue.
    for _ in 0..2 * client.dispatcher.stats().in_flight_limit + 1 {
        client.submit_reset();
    }
    let throttled_count = client.dispatcher.stats().throttled;
    client.submit_request().unwrap();
    client.collect_outputs();

    client.advance_ms(20);

    assert_eq!(client.dispatcher.stats().throttled, throttled_count + 1);
}

#[test]
fn completions_before_an_amendment_do_not_consume_the_budget() {
    let mut fixture = Fixture::new();
    // Each reset is sent while the replies of servers 2 and 3 to the grant are in transit.
    for _ in 0..8000 {
        let request_id = fixture.send_request();
        fixture.deliver_grant(1, request_id);
        let reset_id = fixture.submit_reset();
        fixture.collect_outputs();
        for server_id in 1..=3 {
            fixture.deliver_receipt(server_id, reset_id);
        }
        fixture.sent.clear();
    }

    let stats = fixture.dispatcher.stats();
    assert_eq!(
        (stats.completions, stats.suppressed_retransmissions),
        (8000, 0)
    );
}

#[test]
fn flush_sends_completions_when_the_budget_is_exhausted() {
    let mut model = FleetModel::new(1, &[1, 2], 100);
    model.live_server_ids = vec![1];
    model.run_load(20, 500);
    let before = model.get_stats();
    assert!(before.suppressed_retransmissions > 0);

    model.clients[0].dispatcher.flush_completions();

    let stats = model.get_stats();
    assert!(stats.completions > before.completions + 100);
    assert_eq!(
        stats.suppressed_retransmissions,
        before.suppressed_retransmissions
    );
}
