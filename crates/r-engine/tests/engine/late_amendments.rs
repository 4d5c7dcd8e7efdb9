//! Amendments that a node applies late: after their tokens expired, or from a log.

use r_wire::{Amend, AmendmentAction::*, BucketBlock, BucketKind, NativeBatch};

use crate::harness::*;

fn make_budget(tokens: u64) -> BucketBlock {
    make_block(1, 10_000, MINUTE_MS, tokens)
}

fn make_period(tokens: u64) -> BucketBlock {
    BucketBlock {
        kind: BucketKind::Period,
        ..make_budget(tokens)
    }
}

#[test]
fn credit_or_reset_applies_to_an_older_grant_that_arrives_after_a_restart() {
    for (block, action, tokens, expected_tokens) in [
        (make_budget(0), Credit, 20, 17),
        (make_period(0), Credit, 20, 17),
        (make_period(0), Reset, 0, 7),
    ] {
        let with_tokens = |tokens| BucketBlock { tokens, ..block };
        let mut durable = DurableNode::new();
        let mut source = durable.node.create_peer(5);
        source.send_check(with_tokens(30));
        source.advance_ms(10);
        durable.advance_ms(10);
        durable.node.send_amend(action, with_tokens(tokens));
        source.advance_ms(10);
        durable.advance_ms(10);
        source.send_check(with_tokens(7));

        let mut node = durable.restart(&[]).node;
        node.import_from(&source, TestNode::export_operations);
        assert_eq!(node.read_block(block), expected_tokens, "{action:?}");
    }
}

#[test]
fn late_credit_whose_tokens_have_expired_takes_nothing_from_an_open_reservation() {
    let mut durable = DurableNode::new();
    durable.node.send_check(make_budget(30));
    durable.advance_ms(50 * SECOND_MS);
    durable.node.reserve_tokens(make_budget(100));
    let result = durable.node.send_amend(Credit, make_budget(30));
    assert_eq!(result.used_tokens, 100);
    durable.advance_ms(20 * SECOND_MS);

    let mut peer = durable.node.create_peer(5);
    peer.import_from(&durable.node, TestNode::export_state);
    assert_eq!(peer.read_block(make_budget(0)), 100);
    assert_eq!(durable.restart(&[]).node.read_block(make_budget(0)), 100);
}

#[test]
fn renewal_that_states_no_slots_restores_all_of_them_after_a_restart() {
    let make_lease = |tokens| BucketBlock {
        kind: BucketKind::Lease,
        ..make_budget(tokens)
    };
    let mut durable = DurableNode::new();
    let id = durable.node.reserve_tokens(make_lease(3));
    durable.advance_ms(50 * SECOND_MS);
    let renewal = Renew { id, is_held: false };
    durable.node.send_amend(renewal, make_lease(0));
    durable.advance_ms(20 * SECOND_MS);
    assert_eq!(durable.restart(&[]).node.read_block(make_lease(0)), 3);
}

#[test]
fn peer_accepts_an_operation_that_is_larger_than_its_datagram() {
    let make_period = |bucket_id, tokens| BucketBlock {
        kind: BucketKind::Period,
        ..make_block(bucket_id, 1 << 50, MINUTE_MS, tokens)
    };
    let mut node = TestNode::new();
    let mut blocks = Vec::new();
    for bucket_id in 0..48 {
        node.send_check(make_period(bucket_id, 1 << 49));
        blocks.push(BucketBlock {
            limit: 0,
            ..make_period(bucket_id, 0)
        });
    }

    let mut pdu = Vec::new();
    NativeBatch::encode(60, &mut pdu, |out| Amend::encode(Reset, &blocks, out));
    node.send_batch(next_request_id(), &pdu);
    node.send_check(make_period(47, 7));
    assert_count_survives_transfers(&node, make_period(47, 0), 7);
}

#[test]
fn partly_refunded_reservation_can_be_settled_after_its_tokens_have_expired() {
    let mut node = TestNode::new();
    let id = node.reserve_tokens(make_budget(40));
    node.send_amend(Refund(id), make_budget(10));
    node.advance_ms(2 * MINUTE_MS);
    assert_eq!(node.send_amend(Settle(id), make_budget(70)).used_tokens, 30);
}

#[test]
fn reset_of_a_period_also_frees_a_lease_such_as_a_compensation() {
    let mut node = TestNode::new();
    node.send_check(make_period(30));
    node.send_check(BucketBlock {
        kind: BucketKind::Lease,
        ..make_period(20)
    });
    assert_eq!(node.send_amend(Reset, make_period(0)).freed_tokens, 50);
    node.send_check(make_period(7));

    // The logged amount omits the lease, so a fetch of the operations asks for a merge.
    let mut peer = node.create_peer(5);
    let stats = peer.import_from(&node, TestNode::export_operations);
    assert_eq!(stats.stale_operations, 1);
    peer.import_from(&node, TestNode::export_state);
    assert_eq!(peer.read_block(make_period(0)), 7);

    for export in [TestNode::export_state, TestNode::export_snapshot] {
        let mut peer = node.create_peer(5);
        peer.import_from(&node, export);
        assert_eq!(peer.read_block(make_period(0)), 7);
    }
}
