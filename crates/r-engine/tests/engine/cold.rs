//! A cold node decides only the requests that their clients replay.

use r_engine::Outcome;
use r_wire::{AmendmentAction, COLD_REPLY_TIMESTAMP_MS, Header};

use crate::harness::{HOUR_MS, TestNode, TestRequest, encode_amendment, make_resource};

fn create_cold_node() -> TestNode {
    let mut node = TestNode::new();
    node.worker.set_cold(true);
    node
}

fn create_request() -> TestRequest {
    TestRequest {
        dedup_ttl_ms: 60,
        ..TestRequest::new(&[make_resource(1, 5, HOUR_MS)])
    }
}

#[test]
fn only_a_replay_is_decided_and_charged() {
    for (description, delay_ms, timestamp_offset_ms, is_replay, is_completion) in [
        ("network duplicate", 11, 0, false, false),
        ("early completion", 1, 1, false, false),
        ("delayed early completion", 20, 1, false, false),
        ("marked completion", 20, -1, false, true),
        ("identical replay", 20, 0, true, false),
        ("resealed replay", 20, 20, true, false),
        ("primed first round", 0, 12, true, false),
    ] {
        let mut node = create_cold_node();
        let request = create_request();
        let timestamp_ms = node.now().unix_ms.strict_add_signed(timestamp_offset_ms);
        assert!(node.try_send_request(&request).is_none());

        node.advance_ms(delay_ms);
        let reply = node.send_pdu_with_timestamp(request.id, timestamp_ms, &request.to_pdu());
        assert_eq!(reply.is_some(), is_replay, "{description}");
        assert_eq!(
            node.worker.take_completion_flag(),
            is_completion,
            "{description}"
        );
        assert_eq!(
            node.count_datagrams(Outcome::Deferred),
            2 - u64::from(is_replay)
        );

        node.worker.set_cold(false);
        let used = node.get_used_tokens(request.resources[0]);
        assert_eq!(used, u32::from(is_replay), "{description}");
    }
}

#[test]
fn deferred_request_is_repaired_from_the_peer_that_granted_it() {
    let mut node = create_cold_node();
    node.advance_ms(1);
    let mut peer = node.create_peer(1000);
    let request = create_request();
    assert!(node.try_send_request(&request).is_none());
    assert!(peer.send_request(&request).is_grant);

    node.import_from(&peer, TestNode::export_operations);
    node.worker.set_cold(false);
    assert_eq!(node.get_used_tokens(request.resources[0]), 1);
}

#[test]
fn replays_are_recognized_at_100_000_requests_a_second() {
    let mut node = create_cold_node();
    let requests: Vec<_> = (0..2000).map(|_| create_request()).collect();
    assert!(
        requests
            .iter()
            .all(|request| node.try_send_request(request).is_none())
    );

    node.advance_ms(20);
    let replies = requests.iter().map(|request| node.send_request(request));
    assert_eq!(replies.filter(|reply| reply.is_grant).count(), 5);
}

#[test]
fn amendment_gets_a_marked_reply_at_once_and_a_probe_gets_the_time() {
    let mut node = create_cold_node();
    let reset = encode_amendment(AmendmentAction::Reset, make_resource(1, 5, HOUR_MS), 0);
    let probe = TestRequest::new(&[]).to_pdu();
    for (pdu, expected) in [
        (reset, COLD_REPLY_TIMESTAMP_MS),
        (probe, node.now().unix_ms),
    ] {
        let reply = node.deliver_datagram(node.seal_pdu(&pdu)).unwrap();
        assert_eq!(Header::decode(&reply).unwrap().timestamp_ms, expected);
    }
}
