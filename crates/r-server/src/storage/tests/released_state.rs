//! Tests that a state directory written by release 0.1.0 still opens.
//!
//! Never regenerate `samples/state-dir-v1`: it represents the directories that users have. Its node
//! had one peer, and two buckets with a window of one hour.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use r_fleet::Identity;
use r_wire::ServerId;
use tempfile::TempDir;

use super::stored_node::{StoredNode, copy_directory, list_segment_paths};
use super::test_node::{NEXT_BOOT_ID, TestNode};
use crate::storage::{KnownPeers, StateDir, read_peers_file, resolve_server_id, write_peers_file};

const SAMPLE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/state-dir-v1");
const SERVER_ID: ServerId = ServerId(534_059_852_646_578);
const WRITTEN_UNIX_MS: u64 = 1_799_354_497_205;

/// Opens a temporary copy of the sample, which is deleted when the `TempDir` is dropped.
fn open_sample_copy() -> (TempDir, StateDir) {
    let directory = copy_directory(Path::new(SAMPLE_DIRECTORY));
    let state_dir = StateDir::open(directory.path()).unwrap();
    (directory, state_dir)
}

fn read_sample_file(file_name: &str) -> Vec<u8> {
    fs::read(Path::new(SAMPLE_DIRECTORY).join(file_name)).unwrap()
}

#[test]
fn server_id_file_is_read_and_rewritten_identically() {
    let (_directory, state_dir) = open_sample_copy();
    assert_eq!(resolve_server_id(&state_dir, None).unwrap(), SERVER_ID);

    let path = state_dir.join("server-id");
    fs::remove_file(&path).unwrap();
    resolve_server_id(&state_dir, Some(SERVER_ID)).unwrap();
    assert_eq!(fs::read(path).unwrap(), read_sample_file("server-id"));
}

#[test]
fn peers_file_is_read_and_rewritten_identically() {
    let address = SocketAddr::from(([127, 0, 0, 1], 17455));
    let identity = Identity {
        server_id: ServerId(2),
        incarnation: 6_580_219_672_574_565_793,
        addresses: vec![address],
    };
    let expected_peers = KnownPeers::from([(address, identity)]);

    let (_directory, state_dir) = open_sample_copy();
    assert_eq!(read_peers_file(&state_dir), expected_peers);

    let path = state_dir.join("peers");
    fs::remove_file(&path).unwrap();
    write_peers_file(&state_dir, &expected_peers).unwrap();
    assert_eq!(fs::read(path).unwrap(), read_sample_file("peers"));
}

#[test]
fn snapshot_restores_its_buckets_and_is_continued_by_the_log() {
    let directory = copy_directory(Path::new(SAMPLE_DIRECTORY));
    let start_node = || {
        let node = TestNode::new(1000, WRITTEN_UNIX_MS + 1000);
        StoredNode::start(directory.path(), node, NEXT_BOOT_ID)
    };

    let node = start_node();
    assert_eq!(node.count_buckets(), 2);
    node.create_buckets(1);
    node.commit_log();
    drop(node);

    // The process was killed before it could replace the snapshot.
    let node = start_node();
    assert_eq!(node.count_buckets(), 3);
    assert_eq!(
        fs::read(directory.path().join("snapshot")).unwrap(),
        read_sample_file("snapshot")
    );
    node.storage.save_final_state().unwrap();
    drop(node);

    assert_eq!(start_node().count_buckets(), 3);
}

#[test]
fn log_from_before_a_downgrade_is_not_replayed() {
    let directory = TempDir::new().unwrap();
    let node = TestNode::new(1000, WRITTEN_UNIX_MS - 1000);
    StoredNode::start(directory.path(), node, NEXT_BOOT_ID).log_blocks(1, 5);
    fs::write(
        directory.path().join("snapshot"),
        read_sample_file("snapshot"),
    )
    .unwrap();

    let node = TestNode::new(3000, WRITTEN_UNIX_MS + 1000);
    let node = StoredNode::start(directory.path(), node, NEXT_BOOT_ID);

    assert_eq!(node.count_buckets(), 2);
    assert!(list_segment_paths(directory.path()).is_empty());
}
