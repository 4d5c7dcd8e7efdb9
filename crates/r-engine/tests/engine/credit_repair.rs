//! Repair between nodes that applied different credits, or the same ones in a different order.

use r_wire::{AmendmentAction::*, BucketBlock, BucketKind};

use crate::harness::*;

fn make_period(tokens: u64) -> BucketBlock {
    BucketBlock {
        kind: BucketKind::Period,
        ..make_block(1, 10_000, DAY_MS, tokens)
    }
}

fn encode_charge(tokens: u64) -> Vec<u8> {
    encode_checks(false, &[&[make_period(tokens)]])
}

fn broadcast_pdu(nodes: &mut [TestNode; 2], pdu: &[u8]) {
    let request_id = next_request_id();
    for node in nodes {
        node.advance_ms(100);
        node.send_batch(request_id, pdu);
    }
}

/// Returns two nodes that each charged 39 tokens, and then ordered a reset and `racing_pdu`
/// differently. The first applied the reset first.
fn create_nodes_after_race(racing_pdu: &[u8]) -> [TestNode; 2] {
    let first = TestNode::new();
    let second = first.create_peer(5);
    let mut nodes = [first, second];
    broadcast_pdu(&mut nodes, &encode_charge(39));

    let mut datagrams = [encode_amend(Reset, make_period(0)), racing_pdu.to_vec()]
        .map(|pdu| (next_request_id(), pdu));
    for node in &mut nodes {
        for (request_id, pdu) in &datagrams {
            node.advance_ms(1);
            node.send_batch(*request_id, pdu);
        }
        datagrams.reverse();
    }
    nodes
}

fn reset_and_charge(nodes: &mut [TestNode; 2], tokens: u64) {
    broadcast_pdu(nodes, &encode_charge(70));
    broadcast_pdu(nodes, &encode_amend(Reset, make_period(0)));
    broadcast_pdu(nodes, &encode_charge(tokens));
}

#[test]
fn merge_applies_the_credit_that_each_node_lacks() {
    for kind in [BucketKind::Sliding, BucketKind::Period] {
        for importer_index in [0, 1] {
            let make_budget = |tokens| BucketBlock {
                kind,
                ..make_period(tokens)
            };
            let first = TestNode::new();
            let second = first.create_peer(5);
            let mut nodes = [first, second];
            broadcast_pdu(&mut nodes, &encode_checks(false, &[&[make_budget(100)]]));
            nodes[0].send_amend(Credit, make_budget(9));
            nodes.iter_mut().for_each(|node| node.advance_ms(100));
            nodes[1].send_amend(Credit, make_budget(1));

            let source = &nodes[1 - importer_index];
            nodes[importer_index].import_from(source, TestNode::export_snapshot);
            assert_eq!(nodes[importer_index].read_block(make_budget(0)), 90);
        }
    }
}

#[test]
fn merge_after_a_race_and_a_second_reset_keeps_the_later_grants() {
    let mut nodes = create_nodes_after_race(&encode_charge(4));
    reset_and_charge(&mut nodes, 8);

    for _ in 0..2 {
        nodes[0].import_from(&nodes[1], TestNode::export_state);
        assert_eq!(nodes[0].read_block(make_period(0)), 8);
        nodes.reverse();
    }
}

#[test]
fn node_that_fetches_each_reset_from_a_different_peer_merges_and_frees_the_racing_grant() {
    let mut nodes = create_nodes_after_race(&encode_charge(4));
    let mut lagging = nodes[0].create_peer(77);
    lagging.import_from(&nodes[0], TestNode::export_operations);
    reset_and_charge(&mut nodes, 8);
    lagging.advance_ms(300);

    let stats = lagging.import_from(&nodes[1], TestNode::export_operations);
    assert_eq!(stats.stale_operations, 2);
    lagging.import_from(&nodes[1], TestNode::export_state);
    assert_eq!(lagging.read_block(make_period(0)), 8);

    for node in &nodes {
        let stats = lagging.import_from(node, TestNode::export_operations);
        assert_eq!(stats.stale_operations, 0);
        lagging.import_from(node, TestNode::export_state);
        assert_eq!(lagging.read_block(make_period(0)), 8);
    }
}

#[test]
fn merge_after_two_resets_in_opposite_orders_keeps_the_later_grants() {
    let mut nodes = create_nodes_after_race(&encode_amend(Reset, make_period(0)));
    broadcast_pdu(&mut nodes, &encode_charge(50));

    nodes[0].import_from(&nodes[1], TestNode::export_state);
    assert_eq!(nodes[0].read_block(make_period(0)), 50);
}
