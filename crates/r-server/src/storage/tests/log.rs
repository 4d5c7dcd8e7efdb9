//! Tests of the log's segments: replay, torn writes, corruption and reboots.

use std::fs;
use std::path::Path;

use r_engine::Archive;
use r_wire::AmendmentAction;
use tempfile::TempDir;

use super::stored_node::{StoredNode, copy_directory, count_restored_buckets, list_segment_paths};
use super::test_node::{
    MINUTE_MS, NEXT_BOOT_ID, REFUNDABLE_REQUEST_ID, SAMPLE_USAGE, TestNode, WRITER_BOOT_ID,
    WRITTEN_UNIX_MS,
};
use crate::storage::frame::write_preamble;

/// The output of `write_sample_directory` in the first release with a log. Never regenerate it: it
/// represents the directories that users have.
const SAMPLE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/state-dir-v2");

/// Returns a directory with a snapshot and a closed segment from one process, and a segment without
/// an index frame from a second. Only that segment has the late sample requests.
fn write_sample_directory() -> TempDir {
    let directory = TempDir::new().unwrap();
    let node = StoredNode::start_at(directory.path(), 10);
    node.send_early_sample_requests();
    node.storage.save_final_state().unwrap();
    drop(node);

    let node = StoredNode::start_at(directory.path(), 30);
    node.send_late_sample_requests();
    node.commit_log();
    directory
}

/// Starts a node on `directory` just after a reboot that ended `downtime_ms` after the samples.
fn start_after_reboot(directory: &Path, downtime_ms: u64) -> StoredNode {
    let node = TestNode::with_other_tenants(500, WRITTEN_UNIX_MS + downtime_ms, &["other"]);
    StoredNode::start(directory, node, NEXT_BOOT_ID)
}

/// Returns a directory with one segment of three blocks, which create 1, 2 and 4 buckets, and the
/// offsets at which the blocks end.
fn write_three_blocks(is_closed: bool) -> (TempDir, [usize; 3]) {
    let directory = TempDir::new().unwrap();
    let node = StoredNode::start_at(directory.path(), 30);
    let end_offsets = [1, 2, 4].map(|bucket_count| {
        node.log_blocks(1, bucket_count);
        node.storage.collect_stats().log_bytes as usize
    });
    if is_closed {
        node.storage.writer().close_segment();
    }
    (directory, end_offsets)
}

/// Returns a copy of `directory` in which `modify` has changed the first segment.
fn copy_with_modified_segment(directory: &TempDir, modify: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let copy = copy_directory(directory.path());
    let path = list_segment_paths(copy.path()).remove(0);
    let mut bytes = fs::read(&path).unwrap();
    modify(&mut bytes);
    fs::write(path, bytes).unwrap();
    copy
}

#[test]
fn sample_and_current_directories_restore_all_state_with_other_tenant_indexes() {
    for source in [Path::new(SAMPLE_DIRECTORY), write_sample_directory().path()] {
        // Without the snapshot, the closed segment is replayed too.
        for has_snapshot in [true, false] {
            let directory = copy_directory(source);
            if !has_snapshot {
                fs::remove_file(directory.path().join("snapshot")).unwrap();
            }

            let node = start_after_reboot(directory.path(), 1000);
            assert_eq!(
                node.request_tokens(4, 1, 4, false),
                None,
                "a duplicate of a logged request must be dropped"
            );
            assert_eq!(node.get_usage(), SAMPLE_USAGE);
            assert_eq!(node.get_tracker_latency_ms(), 250);
            drop(node);

            let node = start_after_reboot(directory.path(), 1000);
            node.amend_bucket(10, 3, AmendmentAction::Refund(REFUNDABLE_REQUEST_ID), 8);
            assert_eq!(node.get_usage(), [4, 3, 0, 1]);
        }
    }
}

#[test]
fn downtime_of_a_reboot_counts_as_elapsed_window_time() {
    for (downtime_ms, expected_usage) in [
        (40 * MINUTE_MS - 1, SAMPLE_USAGE),
        (40 * MINUTE_MS, [4, 2, 5, 1]),
        (60 * MINUTE_MS, [0; 4]),
    ] {
        let directory = write_sample_directory();
        let usage = start_after_reboot(directory.path(), downtime_ms).get_usage();
        assert_eq!(usage, expected_usage, "after {downtime_ms} ms");
    }
}

#[test]
fn wall_clock_step_before_a_reboot_does_not_count_as_downtime() {
    let directory = TempDir::new().unwrap();
    let node = StoredNode::start_at(directory.path(), 30);
    node.request_tokens(1, 1, 1, false);
    node.storage.save_final_state().unwrap();
    drop(node);

    let mut node = StoredNode::start_at(directory.path(), 31);
    node.request_tokens(2, 2, 2, false);
    node.commit_log();
    node.step_wall_clock(120 * MINUTE_MS);
    node.request_tokens(3, 3, 3, false);
    node.commit_log();
    drop(node);

    let node = start_after_reboot(directory.path(), 122 * MINUTE_MS);
    assert_eq!(node.get_usage(), [1, 2, 3, 0]);
}

#[test]
fn truncation_at_every_byte_loses_only_the_torn_block() {
    let (directory, end_offsets) = write_three_blocks(true);
    let file_bytes = fs::read(&list_segment_paths(directory.path())[0])
        .unwrap()
        .len();
    assert!(file_bytes > end_offsets[2], "the index frame is missing");

    for length in 0..=file_bytes {
        let block_count = end_offsets.partition_point(|&end_offset| end_offset <= length);
        let expected_count = [0, 1, 3, 7][block_count];
        let copy = copy_with_modified_segment(&directory, |bytes| bytes.truncate(length));

        let node = StoredNode::start_at(copy.path(), 31);
        assert_eq!(node.count_buckets(), expected_count, "length {length}");
        assert_eq!(node.storage.index().loss_count(), 0, "length {length}");
        node.log_blocks(1, 8);
        drop(node);

        let node = StoredNode::start_at(copy.path(), 32);
        assert_eq!(node.count_buckets(), expected_count + 8, "length {length}");
    }
}

#[test]
fn zeros_after_a_power_loss_are_a_torn_tail() {
    let (directory, end_offsets) = write_three_blocks(false);
    let copy = copy_with_modified_segment(&directory, |bytes| {
        bytes.truncate(end_offsets[1] + 20);
        bytes.resize(8192, 0);
    });

    let node = StoredNode::start_at(copy.path(), 31);
    assert_eq!(node.count_buckets(), 3);
    assert_eq!(node.storage.index().loss_count(), 0);
}

#[test]
fn corruption_of_any_byte_of_a_middle_block_skips_only_that_block() {
    let (directory, end_offsets) = write_three_blocks(false);
    for offset in end_offsets[0]..end_offsets[1] {
        let copy = copy_with_modified_segment(&directory, |bytes| bytes[offset] ^= 0x10);
        let node = StoredNode::start_at(copy.path(), 31);
        assert_eq!(node.count_buckets(), 5, "offset {offset}");
        assert_eq!(node.storage.index().loss_count(), 1, "offset {offset}");
    }
}

#[test]
fn corrupt_extent_of_a_closed_segment_is_skipped_and_forces_a_snapshot() {
    let (directory, end_offsets) = write_three_blocks(true);
    StoredNode::start_at(directory.path(), 31).log_blocks(1, 8);
    let copy = copy_with_modified_segment(&directory, |bytes| bytes[end_offsets[0] + 50] ^= 1);

    let mut node = StoredNode::start_at(copy.path(), 32);
    assert_eq!(node.count_buckets(), 8);
    node.run_compaction();
    assert_eq!(node.storage.collect_stats().snapshot_count, 1);
}

#[test]
fn segment_with_a_corrupt_header_is_renamed() {
    let (directory, _) = write_three_blocks(false);
    StoredNode::start_at(directory.path(), 31).log_blocks(1, 8);
    let copy = copy_with_modified_segment(&directory, |bytes| bytes[30] ^= 1);

    assert_eq!(StoredNode::start_at(copy.path(), 32).count_buckets(), 8);
    assert!(copy.path().join("log.damaged").exists());
    assert_eq!(list_segment_paths(copy.path()).len(), 1);
}

#[test]
fn segment_of_a_newer_version_is_an_error_and_is_kept() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("log-0000000007");
    let mut bytes = Vec::new();
    write_preamble(&mut bytes, b"RSRVOLOG", 2).unwrap();
    fs::write(&path, &bytes).unwrap();

    let node = TestNode::new(0, WRITTEN_UNIX_MS);
    let error = StoredNode::try_start(directory.path(), node, WRITER_BOOT_ID).err();
    let message = format!("{:#}", error.unwrap());
    assert!(
        message.contains("log-0000000007: format version 2 is newer"),
        "{message}"
    );
    assert_eq!(fs::read(path).unwrap(), bytes);
}

#[test]
fn tenant_that_is_added_during_a_segment_starts_a_new_one() {
    let directory = TempDir::new().unwrap();
    let node = StoredNode::start_at(directory.path(), 30);
    node.log_blocks(2, 1);
    node.engine.resolve_tenant("added").unwrap();
    node.log_blocks(2, 1);

    let segments = node.storage.index().list_segments();
    let tables: Vec<_> = segments
        .iter()
        .map(|segment| &segment.file.header.tenant_names)
        .collect();
    assert_eq!(tables, [&["shop"][..], &["shop", "added"]]);
}

#[test]
fn tiny_blocks_share_extents_and_are_read_in_order_after_a_restart() {
    const BLOCK_COUNT: u32 = 1000;
    let directory = TempDir::new().unwrap();
    StoredNode::start_at(directory.path(), 30).log_blocks(BLOCK_COUNT, 1);

    let node = StoredNode::start_at(directory.path(), 31);
    let index = node.storage.index();
    let segments = index.list_segments();
    assert!(segments.len() > 1);
    assert!(segments.iter().all(|segment| segment.extents.len() == 1));

    let mut next_block = 10;
    while let blocks = index.read_blocks(next_block, &|_| true).unwrap()
        && !blocks.is_empty()
    {
        for block in blocks {
            assert_eq!(block.header.span.blocks.start, next_block);
            next_block += 1;
        }
    }
    assert_eq!(next_block, u64::from(BLOCK_COUNT));

    let last_extent = index
        .read_blocks(0, &|span| span.blocks.end == next_block)
        .unwrap();
    assert_eq!(
        last_extent[0].header.span.blocks.start,
        segments[segments.len() - 2].end_block
    );
}

#[test]
fn failed_commit_is_retried_without_loss() {
    let directory = TempDir::new().unwrap();
    let node = StoredNode::start_at(directory.path(), 30);
    let obstacle = directory.path().join("log-0000000000");
    fs::create_dir(&obstacle).unwrap();

    node.create_buckets(3);
    assert!(node.storage.writer().commit().is_err());
    assert_eq!(node.storage.collect_stats().log_failures, 1);
    fs::remove_dir(obstacle).unwrap();
    node.log_blocks(1, 4);

    assert_eq!(count_restored_buckets(directory.path()), 7);
}
