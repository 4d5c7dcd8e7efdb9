//! Restarts, kills and suspensions of nodes must preserve the reference state.

use std::thread;
use std::time::Duration;

use r_harness::Node;

use super::cluster::{PeerDiscovery, TestCluster};
use super::reference_state::{
    LIMIT, ObservedState, REFUNDED_BUCKET, apply_amendments, apply_charges,
    assert_reference_state_enforced, create_hourly_bucket, write_reference_state,
};
use crate::support::log_messages;

/// Longer than the 250 ms after which a node detects a stall.
const SUSPENSION_TIME: Duration = Duration::from_millis(400);

test_with_each_discovery_method!(
    counts_survive_rolling_restart,
    counts_survive_rolling_kill_with_wiped_state,
    counts_survive_full_fleet_restart,
    counts_survive_wiped_oldest_node_in_any_start_order,
    wiped_oldest_node_serves_empty_state_until_peer_starts,
    counts_survive_suspension_of_oldest_node,
    counts_survive_restart_of_youngest_node_only,
);

fn counts_survive_rolling_restart(mut cluster: TestCluster) {
    cluster.write_reference_state();

    for node in &mut cluster.fleet.nodes {
        assert!(node.terminate().success());
        node.restart();
    }

    cluster.assert_reference_state_enforced();
}

fn counts_survive_rolling_kill_with_wiped_state(mut cluster: TestCluster) {
    cluster.write_reference_state();

    for node in &mut cluster.fleet.nodes {
        node.kill();
        node.wipe_state();
        node.restart();
    }

    cluster.assert_reference_state_enforced();
}

fn counts_survive_full_fleet_restart(mut cluster: TestCluster) {
    cluster.write_reference_state();

    cluster.stop_all_nodes();
    cluster.fleet.nodes.iter_mut().for_each(Node::respawn);

    cluster.assert_reference_state_enforced();
}

fn counts_survive_wiped_oldest_node_in_any_start_order(mut cluster: TestCluster) {
    cluster.write_reference_state();

    let start_orders = [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [2, 0, 1],
        [1, 2, 0],
        [2, 1, 0],
    ];
    for start_order in start_orders {
        cluster.stop_all_nodes();
        let nodes = &mut cluster.fleet.nodes;
        nodes[0].wipe_state();
        for index in start_order {
            nodes[index].respawn();
            nodes[index].wait_for_log(log_messages::LISTENING);
        }
        nodes.iter_mut().for_each(Node::wait_until_serving);

        assert_eq!(
            cluster.read_node_state(0),
            ObservedState::REFERENCE,
            "start order {start_order:?}"
        );
    }

    cluster.assert_reference_state_enforced();
}

fn wiped_oldest_node_serves_empty_state_until_peer_starts(mut cluster: TestCluster) {
    cluster.write_reference_state();
    cluster.stop_all_nodes();

    cluster.fleet.nodes[0].wipe_state();
    cluster.fleet.nodes[0].restart();
    assert_eq!(cluster.read_node_state(0).charged_remaining, LIMIT);

    // By the time a node with the counts serves, the wiped node must no longer serve empty state.
    cluster.fleet.nodes[2].restart();
    assert_eq!(cluster.read_node_state(0), ObservedState::REFERENCE);

    cluster.fleet.nodes[1].restart();
    cluster.assert_reference_state_enforced();
}

fn counts_survive_suspension_of_oldest_node(mut cluster: TestCluster) {
    // On resuming, the node receives each request twice: from its socket buffer and from its peers.
    cluster.fleet.nodes[0].suspend();
    write_reference_state(&cluster.connect_client());
    thread::sleep(SUSPENSION_TIME);
    cluster.fleet.nodes[0].resume();

    cluster.assert_reference_state_enforced();
}

fn counts_survive_restart_of_youngest_node_only(mut cluster: TestCluster) {
    cluster.write_reference_state();

    cluster.stop_all_nodes();
    cluster.fleet.nodes[2].restart();

    assert_eq!(cluster.read_node_state(2), ObservedState::REFERENCE);
    assert_reference_state_enforced(&cluster.connect_client());
}

#[test]
fn suspended_oldest_node_recovers_requests_it_never_received() {
    let mut cluster = TestCluster::start(PeerDiscovery::Static);

    cluster.fleet.nodes[0].suspend();
    write_reference_state(&cluster.connect_to_younger_nodes());
    thread::sleep(SUSPENSION_TIME);
    cluster.fleet.nodes[0].resume();

    cluster.assert_reference_state_enforced();
}

#[test]
fn stale_snapshot_does_not_revert_refund_or_reset() {
    let mut cluster = TestCluster::start(PeerDiscovery::Static);
    let ticket = apply_charges(&cluster.connect_client());
    cluster.wait_for_state(&ObservedState::BEFORE_AMENDMENTS);
    cluster.fleet.nodes[0].terminate();
    apply_amendments(&cluster.connect_to_younger_nodes(), ticket);

    // After a restart, the amendments reach the stale node in a state merge.
    for node in &mut cluster.fleet.nodes[1..] {
        node.terminate();
        node.restart();
    }
    cluster.fleet.nodes[0].restart();

    let duplicate_refund = create_hourly_bucket(REFUNDED_BUCKET).tokens(4);
    assert_eq!(
        cluster.connect_client().refund(ticket, duplicate_refund),
        Ok(0)
    );
    cluster.assert_reference_state_enforced();
}
