//! Snapshots and the state directory, including corrupt files and a full disk.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;
use std::{fs, io, thread};

use r_client::Bucket;
use r_harness::{Node, generate_key, wait_until};
use r_wire::ApiKey;

use super::cluster::TestCluster;
use super::disk::{SmallFileSystem, list_segment_paths, wait_until_saved};
use super::reference_state::{
    ObservedState, apply_amendments, apply_charges, assert_reference_state_enforced, read_state,
    write_reference_state,
};
use crate::support::fleet::connect_to_nodes;

const SNAPSHOT_PATH: &str = "state/snapshot";

/// Starts a node that has no peers, and writes the reference state to it.
fn start_node_with_reference_state(key: &ApiKey) -> Node {
    let node = Node::builder(key).flag("--http", 0).start();
    write_reference_state(&connect_to_nodes(key, &[node.address()]));
    node
}

#[test]
fn standalone_node_restores_state_after_kill() {
    let key = generate_key();
    let mut node = start_node_with_reference_state(&key);
    wait_until_saved(&node);

    node.kill();
    // A kill during the next snapshot leaves a partial temporary file like this one.
    fs::write(node.path("state/snapshot.new"), "RSRVSNAP\x04").unwrap();
    node.restart();

    assert_reference_state_enforced(&connect_to_nodes(&key, &[node.address()]));
}

#[test]
fn downtime_counts_towards_windows() {
    let key = generate_key();
    let mut node = start_node_with_reference_state(&key);
    let client = connect_to_nodes(&key, &[node.address()]);
    let window = Duration::from_secs(2);
    let bucket = Bucket::new("short-window", 1, window);
    assert!(client.check(&bucket).unwrap().is_granted());

    node.terminate();
    thread::sleep(window);
    node.restart();

    assert!(client.check(&bucket).unwrap().is_granted());
    assert_reference_state_enforced(&client);
}

#[test]
fn corrupt_snapshot_is_renamed_and_state_is_restored_from_peers() {
    let mut cluster = TestCluster::start_with_reference_state();
    let corruptions: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes[70] ^= 1,
        |bytes| bytes.truncate(80),
        Vec::clear,
    ];

    for corrupt in corruptions {
        let oldest = &mut cluster.fleet.nodes[0];
        oldest.terminate();
        let mut snapshot = fs::read(oldest.path(SNAPSHOT_PATH)).unwrap();
        corrupt(&mut snapshot);
        fs::write(oldest.path(SNAPSHOT_PATH), &snapshot).unwrap();
        // The log would restore the state without the peers.
        for path in list_segment_paths(oldest) {
            fs::remove_file(path).unwrap();
        }
        oldest.restart();

        assert!(oldest.read_log().contains("the snapshot is corrupt"));
        assert!(oldest.read_log().contains("buckets_kept=0"));
        assert_eq!(
            fs::read(oldest.path("state/snapshot.damaged")).unwrap(),
            snapshot
        );
        assert_eq!(cluster.read_node_state(0), ObservedState::REFERENCE);
    }

    cluster.assert_reference_state_enforced();
}

#[test]
fn snapshot_of_newer_format_version_is_not_overwritten() {
    let mut node = start_node_with_reference_state(&generate_key());
    node.terminate();
    // The magic bytes, then the first frame: a length of 4, the checksum and format version 3.
    let newer_snapshot = b"RSRVSNAP\x04\0\0\0\x7d\x7e\xdd\xf3\x03\0\0\0version 3 payload";
    fs::write(node.path(SNAPSHOT_PATH), newer_snapshot).unwrap();

    node.respawn();

    assert_eq!(node.wait_for_exit().code(), Some(1));
    assert!(node.read_log().contains("format version 3"));
    assert_eq!(fs::read(node.path(SNAPSHOT_PATH)).unwrap(), newer_snapshot);
}

#[test]
fn state_directory_is_locked_against_second_process() {
    let key = generate_key();
    let mut first = start_node_with_reference_state(&key);

    let mut second = Node::builder(&key)
        .symlink("state", first.path("state"))
        .spawn();
    assert_eq!(second.wait_for_exit().code(), Some(1));
    assert!(
        second
            .read_log()
            .contains("another r-server is using the state directory")
    );

    first.terminate();
    second.restart();
    assert_reference_state_enforced(&connect_to_nodes(&key, &[second.address()]));
}

#[test]
fn state_directory_is_private_and_contains_no_secret() {
    let mut cluster = TestCluster::start_with_reference_state();
    let node = &mut cluster.fleet.nodes[0];
    wait_until("the peers file", || node.path("state/peers").exists());
    node.terminate();

    let read_mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(read_mode(&node.path("state")), 0o700);

    let fleet_secret = fs::read(node.path("secret")).unwrap();
    let key_text = cluster.fleet.key.reveal();
    let segment_paths = list_segment_paths(node);
    assert!(!segment_paths.is_empty());
    let other_paths = ["lock", "peers", "server-id", "snapshot"]
        .map(|file_name| node.path("state").join(file_name));
    for path in segment_paths.into_iter().chain(other_paths) {
        let file_name = path.display();
        assert_eq!(read_mode(&path), 0o600, "{file_name}");

        let contents = fs::read(&path).unwrap();
        for secret in [&fleet_secret[..], key_text.as_bytes()] {
            let contains_secret = contents
                .windows(secret.len())
                .any(|window| window == secret);
            assert!(!contains_secret, "{file_name} contains a secret");
        }
    }
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn node_keeps_serving_with_full_disk() {
    let file_system = SmallFileSystem::mount("64k");
    let filler_path = file_system.path().join("filler");
    let error = fs::write(&filler_path, [0; 128 << 10]).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);

    let key = generate_key();
    let mut node = Node::builder(&key)
        .symlink("state", file_system.path())
        .flag("--http", 0)
        .start();
    let client = connect_to_nodes(&key, &[node.address()]);
    let ticket = apply_charges(&client);
    node.wait_for_log("cannot write the operation log");
    node.wait_for_log("cannot save the snapshot");
    assert!(node.get_metric("r_server_log_failures_total") > 0.0);
    wait_until("the age of the saved state to exceed 3 s", || {
        node.get_metric("r_server_snapshot_age_seconds") > 3.0
    });
    apply_amendments(&client, ticket);
    assert_eq!(read_state(&client), ObservedState::REFERENCE);

    // Once there is free space, the node saves both its state and its server ID.
    fs::remove_file(filler_path).unwrap();
    wait_until_saved(&node);
    wait_until("the server ID file", || {
        node.path("state/server-id").exists()
    });
    let server_id = node.server_id();
    node.kill();
    node.restart();
    assert_eq!(node.server_id(), server_id);
    assert_reference_state_enforced(&client);
}
