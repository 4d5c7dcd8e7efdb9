//! The scenarios that check a node's memory under an overload of the largest requests.

use std::thread::{self, sleep};
use std::time::Duration;

use r_harness::{Node, http_get, read_peak_resident_bytes};

use super::cluster::{ClusterPlan, NODE_COUNT, NodeSettings, print_counters, read_counters};
use super::load::{ClientKind, Schedule, TenantLoad, Workload};
use super::targets::{check_peak_memory, check_readiness, check_schedule};
use crate::cgroup::Cgroup;
use crate::checks::Report;

const CGROUP_LIMIT_BYTES: u64 = 256 << 20;
const MAX_MEMORY_MIB: u64 = 128;
const OFFICIAL_CALLS_PER_SECOND: f64 = 60_000.0;
/// r-client hashes the names of all 39 buckets in each call, so one core cannot offer more.
const R_CLIENT_CALLS_PER_SECOND: f64 = 30_000.0;
const LOAD_DURATION: Duration = Duration::from_secs(7);
/// The time from the start of the load until the joining nodes start.
const JOIN_DELAY: Duration = Duration::from_secs(2);
/// How long the nodes run after the load, so that their peaks include the repairs that follow it.
const REPAIR_DURATION: Duration = Duration::from_secs(4);

/// Runs the load against `initial_count` nodes, and starts the others during it.
pub fn run_wide_load(
    settings: NodeSettings,
    client: ClientKind,
    initial_count: usize,
    report: &mut Report,
) {
    let plan = ClusterPlan::new(settings);
    let cgroups: Vec<_> = (0..NODE_COUNT)
        .map(|index| {
            Cgroup::with_memory_limit(&format!("r-trials-overload-{index}"), CGROUP_LIMIT_BYTES)
        })
        .collect();
    let spawn_node = |index: usize| {
        plan.spawn_node(index, |builder| {
            let builder = builder.flag("--max-memory", format!("{MAX_MEMORY_MIB}MiB"));
            cgroups[index].attach_node(builder)
        })
    };
    let mut nodes: Vec<_> = (0..initial_count).map(spawn_node).collect();
    nodes.iter_mut().for_each(Node::wait_until_serving);

    let calls_per_second = match client {
        ClientKind::Official => OFFICIAL_CALLS_PER_SECOND,
        ClientKind::RClient => R_CLIENT_CALLS_PER_SECOND,
    };
    let load = TenantLoad {
        key: &plan.key,
        schedule: &Schedule::with_constant_rate(LOAD_DURATION, calls_per_second),
        workload: &Workload::create_wide(),
    };
    let [timeline] = thread::scope(|scope| {
        scope.spawn(|| {
            sleep(JOIN_DELAY);
            nodes.extend((initial_count..NODE_COUNT).map(spawn_node));
        });
        client.run_loads(&plan.addresses, [load])
    });
    let goodput = timeline.compute_goodput(Duration::ZERO..LOAD_DURATION);
    println!("       goodput was {goodput:.0} of {calls_per_second} calls a second");
    report.record(check_schedule(&timeline));
    sleep(REPAIR_DURATION);

    for (index, node) in nodes.iter().enumerate() {
        let is_running = node.poll_exit_status().is_none();
        let peak_bytes = is_running.then(|| read_peak_resident_bytes(node.id()));
        report.record(check_peak_memory(index, peak_bytes, MAX_MEMORY_MIB << 20));
        if is_running {
            print_counters(index, &read_counters(plan.http_addresses[index]));
            let (status_code, _) = http_get(plan.http_addresses[index], "/readyz");
            report.record(check_readiness(index, status_code));
        }
    }
}
