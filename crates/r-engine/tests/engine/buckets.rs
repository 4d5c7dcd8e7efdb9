//! Sliding-window limits and the bucket quota.

use r_engine::Verdict;
use r_wire::{Dialect, Quotas, Reason};

use crate::harness::*;

#[test]
fn continuous_requests_are_granted_the_limit_per_window() {
    let mut node = TestNode::new();
    let resource = make_resource(1, 10, MINUTE_MS);

    let mut grant_count = 0;
    for _ in 0..600 {
        grant_count += usize::from(node.try_acquire(&[resource]));
        node.advance_ms(100);
    }

    assert_eq!(grant_count, 10);
    assert!(node.try_acquire(&[resource]));
}

#[test]
fn refusal_by_a_per_user_bucket_does_not_charge_the_shared_bucket() {
    for is_shared_first in [true, false] {
        let mut node = TestNode::new();
        for (user_id, request_count) in [(1, 8), (2, 5)] {
            let mut resources = [
                make_resource(user_id, 5, MINUTE_MS),
                make_resource(0, 10, MINUTE_MS),
            ];
            resources.rotate_left(is_shared_first.into());

            assert_eq!(node.acquire_repeatedly(request_count, &resources), 5);
        }
    }
}

#[test]
fn smaller_cost_is_granted_after_a_larger_cost_is_refused() {
    let mut node = TestNode::new();
    let resource = make_resource(1, 10, MINUTE_MS);

    let used_and_deficit = [8, 5, 1].map(|cost| {
        let reply = node.request_resources(&[with_tokens(cost, resource)]);
        (reply.results[0].used, reply.results[0].deficit)
    });

    assert_eq!(used_and_deficit, [(8, 0), (8, 3), (9, 0)]);
}

#[test]
fn unsatisfiable_request_reports_never_fits_with_a_deficit() {
    let mut node = TestNode::with_quotas(Quotas {
        window_ms: Some(HOUR_MS.into()),
        ..Quotas::default()
    });

    for resource in [
        with_tokens(11, make_resource(1, 10, MINUTE_MS)),
        make_resource(1, 0, MINUTE_MS),
        with_tokens(0, make_resource(1, 0, MINUTE_MS)),
        make_resource(1, 10, 0),
        make_resource(1, 10, HOUR_MS + 1),
    ] {
        let reply = node.request_resources(&[resource]);
        assert_eq!(reply.results[0].deficit, 1, "{resource:?}");
        assert_eq!(reply.first_details().reason, Some(Reason::NeverFits));
        assert_eq!(reply.first_details().wait, 0);
    }

    assert_eq!(node.get_tenant_stats().buckets, 0);
    assert!(node.try_acquire(&[make_resource(1, 10, HOUR_MS)]));
}

#[test]
fn high_rate_bucket_grants_exactly_its_limit_after_a_long_idle_period() {
    let mut node = TestNode::new();
    let resource = with_tokens(50_000, make_resource(1, 1_000_000, SECOND_MS));

    for _ in 0..2 {
        assert_eq!(node.acquire_repeatedly(21, &[resource]), 20);
        node.advance_ms(12 * HOUR_MS);
    }
}

#[test]
fn wall_clock_step_does_not_affect_expiry() {
    for step_days in [2, -2] {
        let mut node = TestNode::new();
        let resource = make_resource(1, 10, HOUR_MS);
        node.acquire_repeatedly(3, &[resource]);

        let step_us = step_days * i64::from(DAY_MS) * 1000;
        node.unix_us = node.unix_us.strict_add_signed(step_us);
        node.advance_ms(SECOND_MS);
        assert_eq!(node.acquire_repeatedly(10, &[resource]), 7);

        node.advance_ms(HOUR_MS);
        assert_eq!(node.get_used_tokens(resource), 0);
    }
}

#[test]
fn bucket_below_its_limit_reports_no_deficit_in_a_refusal() {
    let mut node = TestNode::new();
    let available = make_resource(1, 10, MINUTE_MS);
    let slow_tracker = make_tracker(1, MINUTE_MS, 1, 1);
    node.send_report(slow_tracker, 500);

    for request in [
        TestRequest::with_guard(make_guard(slow_tracker, 100), &[available]),
        TestRequest::new(&[available, make_resource(2, 0, MINUTE_MS)]),
    ] {
        let reply = node.send_request(&request);
        assert!(!reply.is_grant);
        assert_eq!(reply.results[0].used, 0);
        assert_eq!(reply.results[0].deficit, 0);
    }
    assert_eq!(node.get_tenant_stats().buckets, 0);
}

#[test]
fn bucket_in_two_blocks_is_charged_their_sum() {
    let mut node = TestNode::new();
    let repeated = with_tokens(3, make_resource(1, 10, MINUTE_MS));
    let resources = [repeated, make_resource(2, 9, MINUTE_MS), repeated];

    assert_eq!(node.acquire_repeatedly(2, &resources), 1);
    assert_eq!(node.get_used_tokens(repeated), 6);
}

#[test]
fn zero_token_request_creates_no_bucket() {
    let mut node = TestNode::new();

    assert!(node.try_acquire(&[with_tokens(0, make_resource(1, 10, MINUTE_MS))]));
    assert_eq!(node.get_tenant_stats().buckets, 0);
}

#[test]
fn deficit_saturates_at_u16_max() {
    let mut node = TestNode::new();
    let resources = [with_tokens(60_000, make_resource(1, 200_000, MINUTE_MS)); 3];

    assert!(node.try_acquire(&resources));
    assert_eq!(
        node.request_resources(&resources).results[0].deficit,
        65_535
    );
}

#[test]
fn used_tokens_are_checked_against_the_limit_in_each_request() {
    let mut node = TestNode::new();
    assert_eq!(
        node.acquire_repeatedly(9, &[make_resource(1, 5, MINUTE_MS)]),
        5
    );
    assert_eq!(
        node.acquire_repeatedly(9, &[make_resource(1, 7, MINUTE_MS)]),
        2
    );

    let reply = node.request_resources(&[make_resource(1, 3, MINUTE_MS)]);
    assert_eq!(reply.results[0].deficit, 5);
}

#[test]
fn minimum_and_maximum_limits_and_windows_are_enforced_exactly() {
    let year_in_dialect_t_units = 365 * (DAY_MS / 10);
    let windows = [
        (Dialect::B, 1),
        (Dialect::B, SECOND_MS),
        (Dialect::B, DAY_MS),
        (Dialect::B, u32::MAX),
        (Dialect::T, 1),
        (Dialect::T, year_in_dialect_t_units),
    ];

    for (dialect, window) in windows {
        for (limit, cost) in [(1, 1), (64, 8), (65, 13), (10_000_000, 50_000)] {
            let mut node = TestNode::new();
            let make_request = || TestRequest {
                dialect,
                ..TestRequest::new(&[with_tokens(cost, make_resource(1, limit, window))])
            };

            for _ in 0..limit / u32::from(cost) {
                assert!(node.send_request(&make_request()).is_grant);
            }
            let details = node.send_request(&make_request()).first_details();
            assert_eq!(details.wait, window);
            assert_eq!(details.empty_after, window);

            node.advance_us(u64::from(window) * dialect.window_unit_ms() * 1000 - 1);
            assert!(!node.send_request(&make_request()).is_grant);
            node.advance_us(1);
            let reply = node.send_request(&make_request());
            assert_eq!(reply.results[0].used, u32::from(cost));
        }
    }
}

#[test]
fn saturated_bucket_with_coalesced_entries_grants_99_percent_of_its_limit() {
    let mut node = TestNode::new();
    let mut grant_times_ms = Vec::new();
    for time_ms in 0..10 * SECOND_MS {
        if node.try_acquire(&[make_resource(1, 500, SECOND_MS)]) {
            grant_times_ms.push(time_ms);
        }
        node.advance_ms(1);
    }

    let grant_count = grant_times_ms.len();
    assert!(grant_count >= 4950, "only {grant_count} grants");
    // No window contains more than 500 grants.
    for times_ms in grant_times_ms.windows(501) {
        assert!(times_ms[500] - times_ms[0] >= SECOND_MS);
    }
}

#[test]
fn bucket_quota_refuses_new_buckets_and_evicts_none() {
    let mut node = TestNode::with_quotas(Quotas {
        buckets: 16,
        ..Quotas::default()
    });
    let exhausted = make_resource(0, 1, HOUR_MS);
    let available = make_resource(1, 5, HOUR_MS);
    assert!(node.try_acquire(&[exhausted, available]));

    let grant_count = (2..1000)
        .filter(|&bucket_id| node.try_acquire(&[make_resource(bucket_id, 1, SECOND_MS)]))
        .count();
    assert_eq!(grant_count, 14);
    let stats = node.get_tenant_stats();
    assert_eq!(stats.decision_count(Dialect::B, Verdict::NoRoom), 984);
    assert!(!node.try_acquire(&[exhausted]));
    assert!(node.try_acquire(&[available]));

    let new_resource = make_resource(5000, 1, SECOND_MS);
    let refusal = node.request_resources(&[new_resource]);
    assert_eq!(refusal.first_details().reason, Some(Reason::NoRoom));
    node.advance_ms(2 * SECOND_MS);
    assert!(node.try_acquire(&[new_resource]));
}

#[test]
fn request_that_exceeds_the_bucket_quota_uses_none_of_it() {
    let mut node = TestNode::with_quotas(Quotas {
        buckets: 2,
        ..Quotas::default()
    });
    let resources = [1, 2, 3].map(|bucket_id| make_resource(bucket_id, 1, HOUR_MS));

    assert!(!node.try_acquire(&resources));
    assert!(node.try_acquire(&resources[1..]));
}

#[test]
fn sweep_removes_expired_buckets_without_traffic() {
    let mut node = TestNode::new();
    for first_id in (0..100_000).step_by(25) {
        let resources: Vec<_> = (first_id..first_id + 25)
            .map(|bucket_id| make_resource(bucket_id, 1, MINUTE_MS))
            .collect();
        assert!(node.try_acquire(&resources));
    }

    node.advance_ms(MINUTE_MS - 1);
    assert_eq!(node.get_tenant_stats().buckets, 100_000);

    for _ in 0..10 {
        node.advance_ms(101);
    }
    assert_eq!(node.get_tenant_stats().buckets, 0);
    assert_eq!(node.engine.collect_stats().dedup_entries, 0);
}

#[test]
fn window_entries_survive_growth_shrinking_and_compaction() {
    const BUCKET_COUNT: u32 = 200;
    let mut node = TestNode::new();

    for second in 0..170_u32 {
        for bucket_id in 0..BUCKET_COUNT {
            // The bucket gains one entry in each of the first `entry_count` seconds.
            let entry_count = bucket_id % 64 + 1;
            let resource = make_resource(bucket_id, 64, 100 * SECOND_MS);
            if second < entry_count {
                assert!(node.try_acquire(&[resource]));
            }

            let expired_count = second.saturating_sub(99);
            let expected = entry_count.min(second + 1).saturating_sub(expired_count);
            assert_eq!(
                node.get_used_tokens(resource),
                expected,
                "bucket {bucket_id} at {second} s"
            );
        }
        node.advance_ms(SECOND_MS);
    }

    assert_eq!(node.get_tenant_stats().memory_bytes, 0);
}
