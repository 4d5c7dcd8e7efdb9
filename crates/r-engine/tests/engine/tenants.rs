//! Keys, tenant isolation and tenant quotas.

use r_engine::{KeyringError, TenantKey};
use r_wire::{ApiKey, AuthMethod, KeyFormat, Quotas};

use crate::harness::*;

/// Returns a node and its second key. The keys belong to `tenants[0]` and `tenants[1]`.
fn create_node_with_two_keys(tenants: [&str; 2]) -> (TestNode, ApiKey) {
    let node = TestNode::new();
    let second_key = make_key(2, Quotas::default());
    node.set_keys(&[(&node.key, tenants[0]), (&second_key, tenants[1])]);
    (node, second_key)
}

fn make_quotas(buckets: u32, window_ms: u32) -> Quotas {
    Quotas {
        buckets,
        window_ms: Some(window_ms.into()),
        ..Quotas::default()
    }
}

#[test]
fn keys_of_one_tenant_share_buckets_and_dedup_entries() {
    let (mut node, second_key) = create_node_with_two_keys(["shop", "shop"]);
    let resource = make_resource(1, 3, HOUR_MS);
    let request = TestRequest::new(&[resource]);
    let first_reply = node.send_request(&request);

    node.key = second_key;
    assert_eq!(node.send_request(&request), first_reply);
    assert_eq!(node.acquire_repeatedly(5, &[resource]), 2);
}

#[test]
fn different_tenants_share_no_state() {
    let (mut node, second_key) = create_node_with_two_keys(["shop", "blog"]);
    let resource = make_resource(1, 3, HOUR_MS);
    let tracker = make_tracker(1, HOUR_MS, 1, 1);
    let mut request = TestRequest::new_refundable(&[with_tokens(3, resource)]);
    node.send_request(&request);
    node.send_report(tracker, 50);

    let first_key = std::mem::replace(&mut node.key, second_key);
    request.resources[0].tokens = 2;
    assert_eq!(node.send_request(&request).results[0].used, 2);
    assert_eq!(node.get_latency_ms(tracker), 0);
    assert_eq!(node.send_refund(request.id, resource, 1), 1);
    assert_eq!(node.send_reset(resource), 1);

    node.key = first_key;
    assert_eq!(node.get_used_tokens(resource), 3);
    assert_eq!(node.get_latency_ms(tracker), 50);
}

#[test]
fn each_tenant_quota_is_the_maximum_among_its_own_keys() {
    let mut node = TestNode::with_quotas(make_quotas(2, HOUR_MS));
    let same_tenant_key = make_key(2, make_quotas(8, MINUTE_MS));
    let other_tenant_key = make_key(3, make_quotas(1, HOUR_MS));
    node.set_keys(&[
        (&node.key, "a"),
        (&same_tenant_key, "a"),
        (&other_tenant_key, "b"),
    ]);

    for (key, expected) in [(same_tenant_key, 8), (other_tenant_key, 1)] {
        node.key = key;
        let grant_count = (0..20)
            .filter(|&bucket_id| node.try_acquire(&[make_resource(bucket_id, 1, HOUR_MS)]))
            .count();
        assert_eq!(grant_count, expected);
    }
}

#[test]
fn buckets_survive_the_removal_of_all_keys() {
    let mut node = TestNode::new();
    let resource = make_resource(1, 10, HOUR_MS);
    node.acquire_repeatedly(4, &[resource]);

    node.set_keys(&[]);
    assert_eq!(node.try_send_request(&TestRequest::new(&[resource])), None);

    node.key = make_key(9, Quotas::default());
    node.set_keys(&[(&node.key, "shop")]);
    assert_eq!(node.get_used_tokens(resource), 4);
}

#[test]
fn invalid_key_list_leaves_the_previous_keys_in_effect() {
    let mut node = TestNode::new();
    let key = make_key(2, Quotas::default());
    let conflicting = [Some("a"), None].map(|tenant| TenantKey::new(key.clone(), tenant));

    let error = node.engine.set_keys(&conflicting).unwrap_err();

    assert!(matches!(error, KeyringError::Conflict { index: 1, .. }));
    assert!(node.try_acquire(&[make_resource(1, 1, HOUR_MS)]));
}

#[test]
fn metric_cardinality_is_bounded_for_many_labels_and_unknown_keys() {
    let mut node = TestNode::with_quotas(Quotas {
        labels: 64,
        ..Quotas::default()
    });

    for index in 0..10_000_u32 {
        let request = TestRequest {
            label: Some(index.to_string()),
            ..TestRequest::new(&[make_resource(1, 100, HOUR_MS)])
        };
        node.send_request(&request);

        // Overwrite part of the key ID in the header.
        let mut unknown_key_datagram = node.seal_pdu(&request.to_pdu());
        unknown_key_datagram[8..12].copy_from_slice(&(index + 1).to_le_bytes());
        assert_eq!(node.deliver_datagram(unknown_key_datagram), None);
    }

    assert_eq!(node.engine.collect_stats().tenants.len(), 1);
    let labels = node.get_tenant_stats().labels;
    assert_eq!(labels.len(), 65);
    let overflow = labels[b"overflow".as_slice()];
    assert_eq!(overflow.granted, 36);
    assert_eq!(overflow.refused, 9900);
}

#[test]
fn expired_bucket_is_reusable_at_the_quota_before_a_sweep() {
    for make_request in [TestRequest::new, TestRequest::new_refundable] {
        let mut node = TestNode::with_quotas(Quotas {
            buckets: 1,
            ..Quotas::default()
        });
        let resources = [make_resource(1, 1, 300)];

        for _ in 0..3 {
            assert!(node.send_request(&make_request(&resources)).is_grant);
            let refusal = node.send_request(&make_request(&resources));
            // Unlike `advance_ms`, this does not sweep.
            node.uptime_us += u64::from(refusal.first_details().wait) * 1000;
        }
        assert_eq!(node.get_tenant_stats().buckets, 1);
    }
}

#[test]
fn format_0_key_can_use_a_dedup_ttl_above_the_default() {
    let dedup_ttl_ms = 30 * SECOND_MS;
    let quotas = Quotas {
        dedup_ttl_ms,
        ..Quotas::default()
    };
    let mut node = TestNode::new();
    node.key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V0, quotas).unwrap();
    node.set_keys(&[(&node.key, "shop")]);

    let resource = make_resource(1, 10, HOUR_MS);
    let request = TestRequest {
        dedup_ttl_ms,
        ..TestRequest::new(&[resource])
    };
    let first_reply = node.send_request(&request);
    for _ in 0..29 {
        node.advance_ms(SECOND_MS);
        assert_eq!(node.send_request(&request), first_reply);
    }

    node.advance_ms(5 * SECOND_MS);
    assert_eq!(node.try_send_request(&request), None);
    assert_eq!(node.get_used_tokens(resource), 1);
}
