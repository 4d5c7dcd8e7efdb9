//! Latency trackers and guards.

use r_wire::{Dialect, Quotas, Tracker};

use crate::harness::*;

#[test]
fn latency_is_the_minimum_of_the_newest_samples_once_min_samples_is_reached() {
    let mut node = TestNode::new();
    let tracker = make_tracker(1, MINUTE_MS, 3, 2);

    let latencies_ms = [10, 50, 40, 60, 70, 80].map(|observed_ms| {
        node.send_report(tracker, observed_ms);
        node.get_latency_ms(tracker)
    });

    assert_eq!(latencies_ms, [0, 10, 10, 40, 40, 60]);
}

#[test]
fn guard_passes_only_below_its_threshold() {
    let mut node = TestNode::new();
    let tracker = make_tracker(1, MINUTE_MS, 3, 0);
    node.send_report(tracker, 100);

    for (threshold_ms, expects_grant) in [(100, false), (101, true)] {
        let request = TestRequest::with_guard(make_guard(tracker, threshold_ms), &[]);
        assert_eq!(node.send_request(&request).is_grant, expects_grant);
    }
}

#[test]
fn latency_returns_to_zero_when_the_samples_expire() {
    let mut node = TestNode::new();
    let tracker = make_tracker(1, 10 * SECOND_MS, 8, 1);
    node.send_report(tracker, 900);

    node.advance_ms(10 * SECOND_MS - 1);
    assert_eq!(node.get_latency_ms(tracker), 900);
    node.advance_ms(1);
    assert_eq!(node.get_latency_ms(tracker), 0);

    node.advance_ms(SECOND_MS);
    assert_eq!(node.get_tenant_stats().trackers, 0);
}

#[test]
fn min_samples_and_max_samples_are_capped_at_1024() {
    let mut node = TestNode::new();
    let tracker = make_tracker(1, MINUTE_MS, 5000, 4000);
    for observed_ms in 1..=1023 {
        node.send_report(tracker, observed_ms);
    }
    assert_eq!(node.get_latency_ms(tracker), 0);

    node.send_report(tracker, 2000);
    assert_eq!(node.get_latency_ms(tracker), 1);
    node.send_report(tracker, 2000);
    assert_eq!(node.get_latency_ms(tracker), 2);
}

#[test]
fn buffer_size_and_its_quota_do_not_affect_the_latency() {
    let mut node = TestNode::with_quotas(Quotas {
        tracker_buffer: 1,
        ..Quotas::default()
    });
    let tracker = Tracker {
        buffer_size: 1,
        ..make_tracker(1, MINUTE_MS, 3, 3)
    };
    for observed_ms in [10, 20, 30] {
        node.send_report(tracker, observed_ms);
    }

    let reply = node.send_request(&TestRequest {
        dialect: Dialect::A,
        ..TestRequest::with_guard(make_guard(tracker, 5), &[])
    });
    assert_eq!(reply.guards[0].latency_ms, 10);
}

#[test]
fn requests_neither_create_nor_change_a_tracker() {
    let mut node = TestNode::new();
    let tracker = make_tracker(1, MINUTE_MS, 1, 1);
    let guard = make_guard(tracker, 100);
    let resources = [make_resource(1, 9, MINUTE_MS)];

    let reply = node.send_request(&TestRequest::with_guard(guard, &resources));
    assert!(reply.is_grant);
    assert_eq!(node.get_tenant_stats().trackers, 0);

    node.send_report(tracker, 70);
    let reply = node.send_request(&TestRequest::with_guard(guard, &resources));
    assert!(reply.is_grant);
    assert_eq!(node.get_latency_ms(tracker), 70);
}

#[test]
fn samples_for_new_trackers_are_dropped_at_the_quota() {
    let mut node = TestNode::with_quotas(Quotas {
        trackers: 2,
        ..Quotas::default()
    });
    let trackers = [1, 2, 3].map(|id| make_tracker(id, MINUTE_MS, 1, 1));

    for observed_ms in [10, 20] {
        for tracker in trackers {
            node.send_report(tracker, observed_ms);
        }
    }

    let latencies_ms = trackers.map(|tracker| node.get_latency_ms(tracker));
    assert_eq!(latencies_ms, [20, 20, 0]);
    assert_eq!(node.get_tenant_stats().dropped_samples, 2);
}
