//! Duplicate detection, cached replies and timestamp checks.

use r_engine::Outcome;
use r_wire::Quotas;

use crate::harness::*;

const SMALL_CACHE_ENTRIES: usize = 800;

fn create_node_with_small_cache() -> TestNode {
    TestNode::with_settings(Quotas::default(), |settings| {
        settings.max_dedup_entries = SMALL_CACHE_ENTRIES;
    })
}

#[test]
fn duplicate_receives_the_cached_reply_within_its_ttl_and_is_dropped_after() {
    let mut node = TestNode::new();
    let resource = make_resource(1, 2, HOUR_MS);
    let request = TestRequest::new(&[resource]);
    let first_reply = node.send_request(&request);
    assert!(node.try_acquire(&[resource]));

    node.advance_ms(59);
    assert_eq!(node.send_request(&request), first_reply);
    node.advance_ms(1);
    assert_eq!(node.try_send_request(&request), None);

    assert_eq!(node.get_used_tokens(resource), 2);
    assert_eq!(node.count_datagrams(Outcome::DuplicateReplied), 1);
    assert_eq!(node.count_datagrams(Outcome::DuplicateDropped), 1);
}

#[test]
fn duplicate_of_a_refusal_is_refused_after_tokens_have_expired() {
    let mut node = TestNode::new();
    let resource = make_resource(1, 1, 10);
    assert!(node.try_acquire(&[resource]));
    let request = TestRequest::new(&[resource]);
    assert!(!node.send_request(&request).is_grant);

    node.advance_ms(20);

    assert!(!node.send_request(&request).is_grant);
    assert_eq!(node.get_used_tokens(resource), 0);
}

#[test]
fn key_quota_caps_the_dedup_ttl() {
    let mut node = TestNode::with_quotas(Quotas {
        dedup_ttl_ms: 100,
        ..Quotas::default()
    });
    let request = TestRequest {
        dedup_ttl_ms: u32::MAX,
        ..TestRequest::new(&[make_resource(1, 9, HOUR_MS)])
    };
    node.send_request(&request);

    node.advance_ms(99);
    assert!(node.try_send_request(&request).is_some());
    node.advance_ms(1);
    assert_eq!(node.try_send_request(&request), None);
}

#[test]
fn cached_replies_with_different_ttls_expire_independently() {
    let mut node = TestNode::new();
    let mut exchanges = Vec::new();

    for time_ms in 0..1500_u32 {
        let request = TestRequest {
            dedup_ttl_ms: [0, 5, 60, 700][time_ms as usize % 4],
            ..TestRequest::new(&[make_resource(1, 9999, HOUR_MS)])
        };
        let reply = node.send_request(&request);
        exchanges.push((request, reply));

        for age_ms in [0, 4, 5, 59, 61, 698, 701] {
            let Some(sent_at_ms) = time_ms.checked_sub(age_ms) else {
                continue;
            };
            let (request, first_reply) = &exchanges[sent_at_ms as usize];
            let expected = (age_ms < request.dedup_ttl_ms).then_some(first_reply);
            assert_eq!(node.try_send_request(request).as_ref(), expected);
        }
        node.advance_ms(1);
    }
}

#[test]
fn duplicate_is_never_charged_at_any_tolerated_clock_skew() {
    for skew_ms in [-5000, 0, 5000] {
        let mut node = TestNode::new();
        let resource = make_resource(1, 9, HOUR_MS);
        let request = TestRequest::new(&[resource]);
        let pdu = request.to_pdu();
        let timestamp_ms = node.now().unix_ms.strict_add_signed(skew_ms);
        let reply = node.send_pdu_with_timestamp(request.id, timestamp_ms, &pdu);
        assert!(reply.is_some());

        for _ in 0..400 {
            node.advance_ms(50);
            node.send_pdu_with_timestamp(request.id, timestamp_ms, &pdu);
            // Some clients give each retransmission a new timestamp, up to the maximum dedup TTL.
            node.send_pdu_with_timestamp(request.id, timestamp_ms + 2000, &pdu);
        }

        assert_eq!(node.get_used_tokens(resource), 1);
    }
}

#[test]
fn duplicate_report_adds_no_sample() {
    let mut node = TestNode::new();
    let tracker = make_tracker(1, MINUTE_MS, 2, 2);
    let report_id = next_request_id();

    node.send_pdu(report_id, &encode_report(tracker, 50));
    node.send_pdu(report_id, &encode_report(tracker, 50));
    assert_eq!(node.get_latency_ms(tracker), 0);

    node.send_report(tracker, 60);
    assert_eq!(node.get_latency_ms(tracker), 50);
}

#[test]
fn timestamps_beyond_the_clock_tolerance_are_dropped() {
    let mut node = TestNode::new();
    let now_ms = node.now().unix_ms;
    let pdu = TestRequest::new(&[make_resource(1, 9, HOUR_MS)]).to_pdu();

    for timestamp_ms in [0, now_ms - 5001, now_ms + 5001, u64::MAX] {
        let reply = node.send_pdu_with_timestamp(next_request_id(), timestamp_ms, &pdu);
        assert_eq!(reply, None);
    }
    assert_eq!(node.count_datagrams(Outcome::StaleTimestamp), 4);
}

#[test]
fn small_duplicate_does_not_receive_a_larger_cached_reply() {
    let mut node = TestNode::new();
    let large_request = TestRequest::new(&[make_resource(1, 99, HOUR_MS); 20]);
    node.send_request(&large_request);

    let small_pdu = TestRequest::new(&[]).to_pdu();
    assert_eq!(node.send_pdu(large_request.id, &small_pdu), None);
}

#[test]
fn full_cache_drops_only_the_oldest_timestamps_of_the_busiest_tenant() {
    let mut node = create_node_with_small_cache();
    let idle_key = make_key(2, Quotas::default());
    node.set_keys(&[(&node.key, "busy"), (&idle_key, "idle")]);
    let resource = make_resource(1, 1_000_000, HOUR_MS);
    let start_ms = node.now().unix_ms;

    let mut sent = Vec::new();
    for _ in 0..2000 {
        let request = TestRequest::new(&[resource]);
        assert!(node.send_request(&request).is_grant);
        sent.push((request, node.now().unix_ms));
        node.advance_ms(2);
    }
    assert!(node.engine.collect_stats().dedup_entries <= SMALL_CACHE_ENTRIES);

    for (request, timestamp_ms) in &sent {
        node.send_pdu_with_timestamp(request.id, *timestamp_ms, &request.to_pdu());
    }
    assert_eq!(node.get_used_tokens(resource), 2000);
    assert!(node.count_datagrams(Outcome::Evicted) >= 1200);

    node.key = idle_key;
    let pdu = TestRequest::new(&[resource]).to_pdu();
    let reply = node.send_pdu_with_timestamp(next_request_id(), start_ms, &pdu);
    assert!(reply.is_some());
}

#[test]
fn wall_clock_step_forward_and_back_drops_no_new_request() {
    let mut node = create_node_with_small_cache();
    let step_us = u64::from(2 * DAY_MS) * 1000;
    node.unix_us += step_us;

    for bucket_id in 0..2 {
        for _ in 0..1500 {
            assert!(node.try_acquire(&[make_resource(bucket_id, 9999, HOUR_MS)]));
            node.advance_ms(2);
        }
        node.unix_us -= step_us;
    }
}

#[test]
fn wall_clock_step_back_does_not_admit_a_duplicate_whose_entry_has_expired() {
    let mut node = TestNode::new();
    let resource = make_resource(1, 9, HOUR_MS);
    let request = TestRequest::new(&[resource]);
    let timestamp_ms = node.now().unix_ms;
    node.send_request(&request);

    node.advance_ms(8 * SECOND_MS);
    node.unix_us -= 4_500_000;
    // A snapshot omits expired dedup entries, even those that have not been purged yet.
    let mut restored = node.restore_snapshot(0);

    for node in [&mut node, &mut restored] {
        node.send_pdu_with_timestamp(request.id, timestamp_ms, &request.to_pdu());
        assert!(node.try_acquire(&[resource]));
        assert_eq!(node.get_used_tokens(resource), 2);
    }
}

#[test]
fn wall_clock_step_back_on_both_node_and_client_drops_no_new_request() {
    for step_ms in [900, 4500, 6500, 9000, 12_000, HOUR_MS] {
        let mut node = TestNode::new();
        let resource = make_resource(1, 9999, HOUR_MS);

        for _ in 0..2 {
            for _ in 0..200 {
                assert!(node.try_acquire(&[resource]));
                node.advance_ms(100);
            }
            node.unix_us -= u64::from(step_ms) * 1000;
        }
    }
}
