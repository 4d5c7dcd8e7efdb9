//! Tests of the snapshot format, on an engine with a simulated clock.

use std::time::Duration;

use r_engine::Now;
use r_wire::AmendmentAction;

use super::test_node::{
    MINUTE_MS, NEXT_BOOT_ID, REFUNDABLE_REQUEST_ID, SAMPLE_USAGE, TestNode, WRITER_BOOT_ID,
    WRITTEN_UNIX_MS, restore_snapshot,
};
use crate::storage::clock_reading::BootId;
use crate::storage::frame::ReadError;
use crate::storage::snapshot::format::write_snapshot;

/// The output of `write_sample_snapshot` in the first release. Never regenerate it: it represents
/// the files that users have.
const VERSION_1_SAMPLE: &[u8] = include_bytes!("../../../samples/snapshot-v1");

/// Returns a snapshot with every kind of record, written after 30 minutes of uptime. One token of
/// bucket 2 is 20 minutes older than all other tokens.
fn write_sample_snapshot() -> Vec<u8> {
    let mut node = TestNode::new(10 * MINUTE_MS, WRITTEN_UNIX_MS - 20 * MINUTE_MS);
    node.send_early_sample_requests();
    node.now = Now::new(Duration::from_millis(30 * MINUTE_MS), WRITTEN_UNIX_MS);
    node.send_late_sample_requests();

    let mut snapshot = Vec::new();
    write_snapshot(&mut snapshot, &node.engine, WRITER_BOOT_ID, || node.now).unwrap();
    snapshot
}

/// Loads the sample snapshot at the given time, and returns the usage of its buckets.
fn get_restored_usage(boot_id: BootId, uptime_ms: u64, unix_ms: u64) -> [u32; 4] {
    TestNode::from_snapshot(&write_sample_snapshot(), boot_id, uptime_ms, unix_ms).get_usage()
}

#[test]
fn version_1_and_current_snapshots_restore_all_state() {
    for snapshot in [VERSION_1_SAMPLE, &write_sample_snapshot()] {
        let node = TestNode::from_snapshot(snapshot, NEXT_BOOT_ID, 500, WRITTEN_UNIX_MS + 1000);
        assert_eq!(
            node.request_tokens(4, 1, 4, false),
            None,
            "a duplicate of a saved request must be dropped"
        );
        assert_eq!(node.get_usage(), SAMPLE_USAGE);
        assert_eq!(node.get_tracker_latency_ms(), 250);
        assert_eq!(node.engine.collect_stats().tenants[0].records, 2);

        let node = TestNode::from_snapshot(snapshot, NEXT_BOOT_ID, 500, WRITTEN_UNIX_MS + 1000);
        node.amend_bucket(10, 3, AmendmentAction::Refund(REFUNDABLE_REQUEST_ID), 8);
        assert_eq!(node.get_usage(), [4, 3, 0, 1]);
    }
}

#[test]
fn downtime_counts_as_elapsed_window_time() {
    for (downtime_ms, expected_usage) in [
        (40 * MINUTE_MS - 1, SAMPLE_USAGE),
        (40 * MINUTE_MS, [4, 2, 5, 1]),
        (60 * MINUTE_MS, [0; 4]),
    ] {
        let usage = get_restored_usage(NEXT_BOOT_ID, 500, WRITTEN_UNIX_MS + downtime_ms);
        assert_eq!(usage, expected_usage, "after {downtime_ms} ms");
    }
}

#[test]
fn wall_clock_step_across_a_restart_does_not_change_expiry() {
    const TWO_DAYS_MS: u64 = 48 * 60 * MINUTE_MS;

    for unix_ms in [WRITTEN_UNIX_MS - TWO_DAYS_MS, WRITTEN_UNIX_MS + TWO_DAYS_MS] {
        let usage_in_window = get_restored_usage(WRITER_BOOT_ID, 31 * MINUTE_MS, unix_ms);
        assert_eq!(usage_in_window, SAMPLE_USAGE);
        let usage_after_window = get_restored_usage(WRITER_BOOT_ID, 90 * MINUTE_MS, unix_ms);
        assert_eq!(usage_after_window, [0; 4]);
    }

    let usage_after_reboot = get_restored_usage(NEXT_BOOT_ID, 500, WRITTEN_UNIX_MS - TWO_DAYS_MS);
    assert_eq!(usage_after_reboot, SAMPLE_USAGE);
}

#[test]
fn every_truncation_and_changed_byte_is_detected_as_corruption() {
    let snapshot = write_sample_snapshot();
    for offset in 0..snapshot.len() {
        let truncated = &snapshot[..offset];
        let mut bit_flipped = snapshot.clone();
        bit_flipped[offset] ^= 0x10;
        let zero_filled = [&snapshot[..offset.min(snapshot.len() - 8)], &[0; 4096]].concat();

        for input in [truncated, &bit_flipped, &zero_filled] {
            let node = TestNode::new(0, WRITTEN_UNIX_MS);
            let result = restore_snapshot(input, &node.engine, WRITER_BOOT_ID, node.now);
            assert!(
                matches!(result, Err(ReadError::Corrupt(_))),
                "at offset {offset}: {result:?}"
            );
        }
    }
}
