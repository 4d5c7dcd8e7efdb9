//! Each request of a datagram counts once, also if its client times out and writes it back.

use std::ops::Range;

use r_wire::{
    Amend, AmendmentAction, BucketBlock, BucketId, Check, Lockout, NativeBatch, Record,
    RecordHeader, RequestId,
};

use crate::harness::*;

/// More than one word of the dedup cache's mask has.
const REQUEST_COUNT: u8 = 34;
const REFUSED_INDEXES: [u8; 4] = [0, 2, 31, 33];
/// A refused request that starts a lockout, and is therefore logged.
const LOCKOUT_INDEX: u8 = 2;

fn make_request_block(index: u8) -> BucketBlock {
    let limit = if REFUSED_INDEXES.contains(&index) {
        1
    } else {
        5
    };
    make_block(index.into(), limit, 10 * SECOND_MS, 1)
}

/// A datagram of checks, each for its own bucket.
struct PackedChecks {
    datagram_id: RequestId,
}

impl PackedChecks {
    fn new() -> Self {
        Self {
            datagram_id: next_request_id(),
        }
    }

    /// Fills the buckets of [`REFUSED_INDEXES`].
    fn fill_buckets(node: &mut TestNode) {
        for index in REFUSED_INDEXES {
            node.send_check(make_request_block(index));
        }
    }

    fn send_checks(&self, node: &mut TestNode) {
        let mut pdu = Vec::new();
        NativeBatch::encode(60, &mut pdu, |out| {
            for index in 0..REQUEST_COUNT {
                let mut block = make_request_block(index);
                block.lockout = (index == LOCKOUT_INDEX).then_some(Lockout {
                    id: BucketId([9; 16]),
                    duration_ms: MINUTE_MS.into(),
                });
                Check::encode(false, None, &[], &[block], out);
            }
        });
        node.send_batch(self.datagram_id, &pdu);
    }

    fn send_write_backs(&self, node: &mut TestNode, indexes: Range<u8>) {
        for index in indexes {
            send_write_back(node, self.datagram_id, index, make_request_block(index));
        }
    }
}

fn send_write_back(node: &mut TestNode, datagram_id: RequestId, index: u8, block: BucketBlock) {
    let header = RecordHeader {
        id: Some(datagram_id.with_index(index)),
        age_ms: 0,
        original_index: Some(index),
    };
    let mut pdu = Vec::new();
    NativeBatch::encode(60, &mut pdu, |out| Record::encode(&header, &[block], out));
    node.send_batch(next_request_id(), &pdu);
}

/// Asserts that each bucket has one token from its request, besides any that filled it.
#[track_caller]
fn assert_each_request_counts_once(node: &mut TestNode) {
    let actual: Vec<_> = (0..REQUEST_COUNT)
        .map(|index| node.read_block(make_request_block(index)))
        .collect();
    let expected: Vec<_> = (0..REQUEST_COUNT)
        .map(|index| 1 + u64::from(REFUSED_INDEXES.contains(&index)))
        .collect();
    assert_eq!(actual, expected);
}

#[test]
fn granted_and_refused_requests_count_once_with_their_write_backs_in_either_order() {
    for early_count in [0, 3, REQUEST_COUNT] {
        let mut node = TestNode::new();
        let checks = PackedChecks::new();
        PackedChecks::fill_buckets(&mut node);
        checks.send_write_backs(&mut node, 0..early_count);
        checks.send_checks(&mut node);
        checks.send_write_backs(&mut node, early_count..REQUEST_COUNT);
        assert_each_request_counts_once(&mut node);
    }
}

#[test]
fn write_backs_count_once_on_a_node_that_has_the_datagram_from_a_peer() {
    for export in [TestNode::export_operations, TestNode::export_state] {
        for early_count in [0, REQUEST_COUNT] {
            let mut source = TestNode::new();
            let mut peer = source.create_peer(5);
            let checks = PackedChecks::new();
            PackedChecks::fill_buckets(&mut source);
            checks.send_checks(&mut source);

            checks.send_write_backs(&mut peer, 0..early_count);
            peer.import_from(&source, TestNode::export_operations);
            checks.send_write_backs(&mut peer, early_count..REQUEST_COUNT);
            source.import_from(&peer, export);
            assert_each_request_counts_once(&mut peer);
            assert_each_request_counts_once(&mut source);
        }
    }
}

#[test]
fn write_backs_count_once_after_a_merge_with_a_peer_that_granted_more_of_the_datagram() {
    let mut node = TestNode::new();
    let mut peer = node.create_peer(5);
    let blocks = [1, 2, 3].map(|bucket_id| make_block(bucket_id, 1, HOUR_MS, 1));
    node.send_check(blocks[1]);
    node.send_check(blocks[2]);
    peer.send_check(blocks[0]);
    let datagram_id = next_request_id();
    let pdu = encode_checks(false, &[&blocks[..1], &blocks[1..2]]);
    node.send_batch(datagram_id, &pdu);
    peer.send_batch(datagram_id, &pdu);

    node.import_from(&peer, TestNode::export_state);
    for (index, block) in (0..2).zip(blocks) {
        assert_eq!(node.read_block(block), 2);
        send_write_back(&mut node, datagram_id, index, block);
        assert_eq!(node.read_block(block), 2);
    }
}

#[test]
fn write_backs_count_once_after_a_restart_from_the_log_or_a_snapshot() {
    for has_snapshot in [false, true] {
        let mut durable = DurableNode::new();
        let checks = PackedChecks::new();
        PackedChecks::fill_buckets(&mut durable.node);
        checks.send_checks(&mut durable.node);
        let snapshot = has_snapshot.then(|| durable.node.export_snapshot());
        durable.advance_ms(SECOND_MS);

        let mut node = durable.restart(&snapshot.unwrap_or_default()).node;
        checks.send_write_backs(&mut node, 0..REQUEST_COUNT);
        assert_each_request_counts_once(&mut node);
    }
}

#[test]
fn write_back_counts_once_after_a_restart_if_the_client_clock_is_ahead() {
    let mut durable = DurableNode::new();
    let block = make_block(1, 5, HOUR_MS, 1);
    let datagram_id = next_request_id();
    let timestamp_ms = durable.node.now().unix_ms + 4000;
    let pdu = encode_checks(false, &[&[block]]);
    durable
        .node
        .send_pdu_with_timestamp(datagram_id, timestamp_ms, &pdu)
        .unwrap();
    durable.commit_log();
    let snapshot = durable.node.export_snapshot();
    durable.advance_ms(10 * SECOND_MS);

    let mut node = durable.restart(&snapshot).node;
    send_write_back(&mut node, datagram_id, 0, block);
    assert_eq!(node.read_block(block), 1);
}

#[test]
fn only_a_datagram_with_grants_and_refusals_needs_a_second_dedup_entry_and_it_is_not_exported() {
    let granted = [make_block(1, 100, HOUR_MS, 1)];
    let refused = [make_block(2, 1, HOUR_MS, 2)];
    for (first, second, expected_count) in [
        (&granted, &granted, 1),
        (&refused, &refused, 1),
        (&granted, &refused, 2),
    ] {
        let mut node = TestNode::new();
        node.send_batch(next_request_id(), &encode_checks(false, &[first, second]));
        assert_eq!(node.engine.collect_stats().dedup_entries, expected_count);
        assert_eq!(
            node.restore_snapshot(5)
                .engine
                .collect_stats()
                .dedup_entries,
            1
        );
    }
}

#[test]
fn record_without_an_id_counts_once_with_its_write_back_in_either_order() {
    for is_write_back_first in [false, true] {
        let mut node = TestNode::new();
        let block = make_block(1, 5, HOUR_MS, 3);
        let datagram_id = next_request_id();
        let mut pdu = Vec::new();
        NativeBatch::encode(60, &mut pdu, |out| {
            Record::encode(&RecordHeader::default(), &[block], out);
        });

        if is_write_back_first {
            send_write_back(&mut node, datagram_id, 0, block);
        }
        node.send_batch(datagram_id, &pdu);
        if !is_write_back_first {
            send_write_back(&mut node, datagram_id, 0, block);
        }
        assert_count_survives_transfers(&node, block, 3);
    }
}

#[test]
fn client_record_with_an_index_and_no_id_is_charged_on_a_peer_too() {
    let mut source = TestNode::new();
    let mut peer = source.create_peer(5);
    let block = make_block(1, 5, HOUR_MS, 3);
    let datagram_id = next_request_id();
    let header = RecordHeader {
        original_index: Some(0),
        ..RecordHeader::default()
    };
    let mut pdu = Vec::new();
    NativeBatch::encode(60, &mut pdu, |out| Record::encode(&header, &[block], out));
    source.send_batch(datagram_id, &pdu);

    peer.import_from(&source, TestNode::export_operations);
    for node in [&mut source, &mut peer] {
        send_write_back(node, datagram_id, 0, block);
        assert_eq!(node.read_block(block), 3);
    }
}

#[test]
fn grant_that_is_packed_with_a_missed_reset_counts_once_after_the_merge() {
    let mut source = TestNode::new();
    let mut node = source.create_peer(5);
    let reset_block = make_block(1, 1000, HOUR_MS, 0);
    let granted_block = make_block(2, 1000, HOUR_MS, 7);
    let datagram_id = next_request_id();
    let mut pdu = Vec::new();
    NativeBatch::encode(60, &mut pdu, |out| {
        Check::encode(false, None, &[], &[granted_block], out);
        Amend::encode(AmendmentAction::Reset, &[reset_block], out);
    });
    source.send_batch(datagram_id, &pdu);

    // This window entry may have tokens from before the reset, so the reset needs a merge.
    source.advance_ms(10);
    node.advance_ms(10);
    node.send_check(make_block(1, 1000, HOUR_MS, 2));
    let stats = node.import_from(&source, TestNode::export_state);
    assert_eq!(stats.stale_operations, 1);
    send_write_back(&mut node, datagram_id, 0, granted_block);
    assert_eq!(node.read_block(granted_block), 7);

    // The dedup entry expires, and then the operation arrives again.
    let chunks = source.export_operations();
    let source_time = source.now().monotonic.to_peer_time();
    let offset = r_engine::ClockOffset::between(node.now().monotonic, source_time);
    node.advance_ms(20 * SECOND_MS);
    node.import_chunks(&chunks, offset);
    assert_eq!(node.read_block(granted_block), 7);
}
