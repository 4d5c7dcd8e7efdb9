//! The operator's quota overrides and `grant_all`.

use r_engine::{Overrides, TenantKey};
use r_wire::Quotas;

use crate::harness::*;

fn set_overrides(node: &TestNode, overrides: Overrides) {
    let key = TenantKey {
        overrides,
        ..TenantKey::new(node.key.clone(), Some("shop"))
    };
    node.engine.set_keys(&[key]).unwrap();
}

fn enable_grant_all(node: &TestNode) {
    let overrides = Overrides {
        grant_all: true,
        ..Overrides::default()
    };
    set_overrides(node, overrides);
}

#[test]
fn override_raises_or_lowers_a_quota_without_evicting_buckets() {
    let mut node = TestNode::with_quotas(Quotas {
        buckets: 2,
        ..Quotas::default()
    });

    for (buckets, expected) in [(None, 2), (Some(5), 5), (Some(1), 5)] {
        let overrides = Overrides {
            buckets,
            ..Overrides::default()
        };
        set_overrides(&node, overrides);

        let grant_count = (0..20)
            .filter(|&bucket_id| node.try_acquire(&[make_resource(bucket_id, 10, HOUR_MS)]))
            .count();
        assert_eq!(grant_count, expected);
    }

    let overrides = Overrides {
        window_ms: Some(MINUTE_MS.into()),
        buckets: Some(10),
        ..Overrides::default()
    };
    set_overrides(&node, overrides);
    assert!(node.try_acquire(&[make_resource(30, 1, MINUTE_MS)]));
    assert!(!node.try_acquire(&[make_resource(31, 1, MINUTE_MS + 1)]));
}

#[test]
fn grant_all_grants_every_request_and_still_charges_buckets() {
    let mut node = TestNode::new();
    let resource = make_resource(1, 3, HOUR_MS);
    let tracker = make_tracker(1, HOUR_MS, 1, 1);
    node.send_report(tracker, 500);

    enable_grant_all(&node);
    assert_eq!(node.acquire_repeatedly(5, &[resource]), 5);
    let request = TestRequest::with_guard(make_guard(tracker, 100), &[with_tokens(4, resource)]);
    let reply = node.send_request(&request);
    assert!(reply.is_grant);
    assert_eq!(reply.results[0].used, 9);
    assert_eq!(reply.first_details().reason, None);
    assert_eq!(node.get_tenant_stats().waived_refusals, 3);
    assert_eq!(node.get_tenant_stats().buckets, 1);

    set_overrides(&node, Overrides::default());
    assert!(!node.try_acquire(&[resource]));
    assert_eq!(node.get_used_tokens(resource), 9);
    assert_eq!(node.get_latency_ms(tracker), 500);
}

#[test]
fn grant_all_stores_no_bucket_beyond_the_quotas() {
    let mut node = TestNode::with_quotas(Quotas {
        buckets: 2,
        window_ms: Some(HOUR_MS.into()),
        ..Quotas::default()
    });
    enable_grant_all(&node);

    assert!(node.try_acquire(&[make_resource(0, 1, DAY_MS)]));
    assert_eq!(node.get_tenant_stats().buckets, 0);

    for bucket_id in 1..20 {
        assert!(node.try_acquire(&[make_resource(bucket_id, 1, HOUR_MS)]));
    }
    assert_eq!(node.get_tenant_stats().buckets, 2);
}
