//! Group `idle`: the CPU and memory that a node uses while it receives no requests.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use r_harness::{WAIT_TIMEOUT, read_cpu_time, read_resident_bytes};

use super::group::Group;
use crate::benchmark::{Benchmark, Sampler, Schedule};
use crate::context::BenchContext;
use crate::load::workload::{MILLION, Workload};
use crate::results::Results;
use crate::sample::{Metric, Sample};
use crate::servers::nodes::{Nodes, Topology};
use crate::servers::{LOOPBACK, Server};
use crate::table::{Table, Target};

pub const GROUP: Group = Group {
    name: "idle",
    installers: &[],
    list_benchmarks,
    format_tables,
};

const SCHEDULE: Schedule = Schedule {
    round_count: 1,
    ..Schedule::WITH_SNAPSHOT
};
/// The usage that `top` rounds to 0%.
const MAX_CPU_USAGE: f64 = 0.005;
const MAX_EMPTY_MIB: u32 = 32;

struct Case {
    name: &'static str,
    title: &'static str,
    topology: Topology,
    live_bucket_count: u64,
}

const CASES: &[Case] = &[
    Case {
        name: "idle/nodes/empty",
        title: "Empty",
        topology: Topology::Single,
        live_bucket_count: 0,
    },
    Case {
        name: "idle/nodes/peers",
        title: "Empty, with two peers",
        topology: Topology::ThreePeers,
        live_bucket_count: 0,
    },
    Case {
        name: "idle/nodes/full",
        title: "A million buckets",
        topology: Topology::Single,
        live_bucket_count: MILLION,
    },
];

fn list_benchmarks() -> Vec<Benchmark> {
    CASES
        .iter()
        .map(|case| Benchmark::new(case.name, SCHEDULE, |context| start_case(context, case)))
        .collect()
}

fn start_case(context: &BenchContext, case: &Case) -> Result<Sampler<'static>> {
    let workload = Workload {
        live_bucket_count: case.live_bucket_count,
        ..Workload::REFERENCE
    };
    let nodes = Nodes::start(context, LOOPBACK, workload, case.topology)?;
    nodes.fill_buckets()?;

    // A filled node is not idle until it has written its snapshot.
    let filled_at = Instant::now();
    while case.live_bucket_count > 0 && !nodes.has_snapshot() {
        ensure!(
            filled_at.elapsed() < WAIT_TIMEOUT,
            "the node wrote no snapshot in {WAIT_TIMEOUT:?}"
        );
        sleep(Duration::from_millis(50));
    }

    Ok(Box::new(move |duration| {
        let started_at = Instant::now();
        let cpu_time_before = read_cpu_time(nodes.pid());
        sleep(duration);
        let cpu_time = read_cpu_time(nodes.pid()) - cpu_time_before;
        let cpu_usage = cpu_time.div_duration_f64(started_at.elapsed());
        Ok(Sample::default()
            .with(Metric::CpuUsage, cpu_usage)
            .with(Metric::Bytes, read_resident_bytes(nodes.pid()) as f64))
    }))
}

fn format_tables(results: &Results) -> String {
    let mut table = Table::new(["Idle node", "CPU usage", "Target", "Resident", "Target"]);
    for case in CASES {
        let mut values = vec![
            results.format_value(case.name, Metric::CpuUsage),
            Target::AtMost(MAX_CPU_USAGE).format_result(
                results.get_value(case.name, Metric::CpuUsage),
                &Metric::CpuUsage.format_value(MAX_CPU_USAGE),
            ),
            results.format_value(case.name, Metric::Bytes),
        ];
        if case.live_bucket_count == 0 {
            values.push(
                Target::AtMost(f64::from(MAX_EMPTY_MIB << 20)).format_result(
                    results.get_value(case.name, Metric::Bytes),
                    &format!("{MAX_EMPTY_MIB} MiB"),
                ),
            );
        }
        table.add_row([case.title], values);
    }
    table.to_string()
}
