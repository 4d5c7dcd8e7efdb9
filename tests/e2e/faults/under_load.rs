//! Restarts and membership changes while a client with stale DNS records keeps calling.

use r_harness::ClientLoad;

use super::call_checks::{assert_all_calls_granted, create_load_bucket, wait_until_grants_counted};
use super::cluster::TestCluster;
use super::stall_monitor::StallMonitor;
use crate::support::fleet::connect_to_nodes;

const CALLS_PER_SECOND: u32 = 500;

/// The number of calls before the first fault and after each restart.
const CALLS_BETWEEN_FAULTS: usize = 100;

/// The number of calls after the last fault. They span several anti-entropy intervals.
const CALLS_AFTER_FAULTS: usize = 300;

test_with_each_discovery_method!(
    counts_are_exact_after_rolling_restart,
    counts_are_exact_after_rolling_kill_with_wiped_state,
    counts_are_exact_after_adding_node,
    counts_are_exact_after_replacing_oldest_node,
);

fn counts_are_exact_after_rolling_restart(cluster: TestCluster) {
    assert_counts_exact_after(cluster, |cluster, load| {
        for node in &mut cluster.fleet.nodes {
            node.terminate();
            node.restart();
            load.wait_for_calls(CALLS_BETWEEN_FAULTS);
        }
    });
}

fn counts_are_exact_after_rolling_kill_with_wiped_state(cluster: TestCluster) {
    assert_counts_exact_after(cluster, |cluster, load| {
        for node in &mut cluster.fleet.nodes {
            node.kill();
            node.wipe_state();
            node.restart();
            load.wait_for_calls(CALLS_BETWEEN_FAULTS);
        }
    });
}

fn counts_are_exact_after_adding_node(cluster: TestCluster) {
    assert_counts_exact_after(cluster, |cluster, _| cluster.add_node(4));
}

fn counts_are_exact_after_replacing_oldest_node(cluster: TestCluster) {
    assert_counts_exact_after(cluster, |cluster, _| {
        cluster.fleet.nodes.remove(0).kill();
        cluster.add_node(1);
    });
}

/// Runs `inject_fault` under load from a client with stale DNS records, then adds a second client
/// that knows the current nodes and charges the same bucket. Asserts that every call is granted,
/// and that every node counts each grant once.
fn assert_counts_exact_after(
    mut cluster: TestCluster,
    inject_fault: impl FnOnce(&mut TestCluster, &ClientLoad),
) {
    cluster.write_reference_state();
    let start_load = |builder| ClientLoad::start(builder, create_load_bucket(), CALLS_PER_SECOND);

    let stall_monitor = StallMonitor::start();
    let stale_load = start_load(cluster.create_stale_client_builder());
    stale_load.wait_for_calls(CALLS_BETWEEN_FAULTS);
    inject_fault(&mut cluster, &stale_load);
    let current_load = start_load(cluster.create_client_builder());
    current_load.wait_for_calls(CALLS_AFTER_FAULTS);
    let calls = [stale_load.finish(), current_load.finish()].concat();

    assert_all_calls_granted(&calls, &stall_monitor.finish());
    for address in cluster.fleet.addresses() {
        wait_until_grants_counted(&connect_to_nodes(&cluster.fleet.key, &[address]), &calls);
    }
    cluster.assert_reference_state_enforced();
}
