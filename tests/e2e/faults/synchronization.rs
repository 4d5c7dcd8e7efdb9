//! Initial synchronization of a starting node, and anti-entropy repair between serving nodes.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use r_harness::{
    Fleet, HOUR, Node, Probe, create_resource, find_free_address, generate_key, wait_until,
};

use super::cluster::{PeerDiscovery, TestCluster};
use super::reference_state::{
    CHARGED_BUCKET, ObservedState, create_hourly_bucket, read_node_state, read_state,
    write_reference_state,
};
use crate::support::fleet::connect_to_nodes;

/// The debug event that `r-fleet` logs when it requests operations or state from a peer.
const FETCH_STARTED: &str = "fetch started";

#[test]
fn repair_replicates_requests_sent_to_one_node() {
    let cluster = TestCluster::start(PeerDiscovery::Static);
    let oldest = &cluster.fleet.nodes[0];
    let youngest = &cluster.fleet.nodes[2];
    let count_repairs = |node: &Node| {
        node.get_metric("r_server_repaired_operations")
            + node.get_metric("r_server_repaired_buckets")
    };
    assert_eq!(count_repairs(oldest), 0.0);

    write_reference_state(&connect_to_nodes(&cluster.fleet.key, &[youngest.address()]));

    wait_until("the repair metrics to increase", || {
        count_repairs(oldest) >= 3.0
    });
    // Checked before the state is read, because each of those peeks also reaches only one node.
    assert_eq!(youngest.get_metric("r_server_repaired_operations"), 0.0);
    cluster.wait_for_state(&ObservedState::REFERENCE);
    cluster.assert_reference_state_enforced();
    assert!(
        !oldest.read_log().contains(FETCH_STARTED),
        "a repair was logged at the default level"
    );
}

#[test]
fn repair_is_traced_in_debug_log() {
    let key = generate_key();
    let fleet = Fleet::start_with(&key, 2, |builder, peers| {
        builder.peers(peers).env("RUST_LOG", "info,r_fleet=debug")
    });
    let [repaired_node, source_node] = fleet.nodes.as_array().unwrap();
    let source_probe = Probe::new(&key, source_node.address());
    let repaired_probe = Probe::new(&key, repaired_node.address());
    let resource = create_resource("job", 1000, HOUR);
    let peer_field = format!("peer={}", source_node.address());
    let expected_events = [
        format!("digest mismatch {peer_field} "),
        format!("{FETCH_STARTED} {peer_field} reason=digest_mismatch "),
        format!("fetch completed {peer_field} reason=digest_mismatch operations=1 "),
    ];

    // Retried, because a resync after startup or after a stall can transfer the grant first.
    let mut granted_count = 0;
    wait_until("a repair whose events are logged in order", || {
        let log_offset = repaired_node.read_log().len();
        assert!(source_probe.request_resources(&[resource]).is_grant());
        granted_count += 1;
        wait_until("the grant to be replicated", || {
            repaired_probe.get_used_tokens(resource) == granted_count
        });

        let log = repaired_node.read_log();
        let mut new_lines = log[log_offset..].lines();
        expected_events
            .iter()
            .all(|event| new_lines.any(|line| line.contains(event)))
    });
}

#[test]
fn joining_node_waits_for_peer_listed_by_host_name() {
    let key = generate_key();
    let source_address = SocketAddr::from((Ipv4Addr::LOCALHOST, find_free_address().port()));
    let source_node = Node::builder(&key)
        .listen(&[source_address])
        .peers(&[])
        .start();
    write_reference_state(&connect_to_nodes(&key, &[source_node.address()]));

    // The only peer that is listed by IP address is the joining node itself.
    let joining_address = find_free_address();
    let _joining_node = Node::builder(&key)
        .listen(&[joining_address])
        .peers(&[joining_address])
        .flag("--peer", format!("localhost:{}", source_address.port()))
        .start();

    assert_eq!(
        read_node_state(&key, joining_address),
        ObservedState::REFERENCE
    );
}

#[test]
#[ignore = "needs root, for time namespaces"]
fn expiry_times_are_preserved_across_hosts_with_different_uptimes() {
    let key = generate_key();
    let started_at = Instant::now();
    let mut source_node = Node::builder(&key).peers(&[]).start();
    write_reference_state(&connect_to_nodes(&key, &[source_node.address()]));

    // Each joining node has the lowest server ID so far, and a monotonic clock far ahead of or
    // behind that of its source node. It then replaces the source node.
    for uptime_days in [400, 2] {
        source_node = Node::builder(&key)
            .peers(&[source_node.address()])
            .extra_uptime(24 * uptime_days * HOUR)
            .flag("--server-id", uptime_days)
            .start();

        let client = connect_to_nodes(&key, &[source_node.address()]);
        assert_eq!(read_state(&client), ObservedState::REFERENCE);
        let status = client.peek(create_hourly_bucket(CHARGED_BUCKET)).unwrap();
        let empty_after = status.buckets()[0].empty_after.unwrap();
        let min_empty_after = HOUR - started_at.elapsed() - Duration::from_secs(1);
        assert!(
            (min_empty_after..=HOUR).contains(&empty_after),
            "{empty_after:?}"
        );
    }
}

/// A seed node lists only itself as a peer, and relies on the other nodes to connect to it.
#[test]
fn wiped_seed_node_waits_for_incoming_peer() {
    let key = generate_key();
    let seed_address = find_free_address();
    let mut seed_node = Node::builder(&key)
        .listen(&[seed_address])
        .peers(&[seed_address])
        .spawn();
    let other_node = Node::builder(&key).peers(&[seed_address]).start();
    write_reference_state(&connect_to_nodes(&key, &[other_node.address()]));

    seed_node.kill();
    seed_node.wipe_state();
    seed_node.restart();

    assert_eq!(
        read_node_state(&key, seed_address),
        ObservedState::REFERENCE
    );
}
