//! Group `tail`: tail latency at half of a node's capacity, while its tables grow, its buckets
//! expire and it writes snapshots.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::group::Group;
use crate::benchmark::{Benchmark, Schedule};
use crate::context::BenchContext;
use crate::load::closed_loop::Concurrency;
use crate::load::open_loop::measure_open_loop;
use crate::load::workload::{Distribution, Workload};
use crate::results::Results;
use crate::sample::{Metric, Sample};
use crate::servers::echo::{EchoServer, UdpLibrary};
use crate::servers::nodes::{Nodes, Topology};
use crate::servers::{LOOPBACK, Server, Subject};
use crate::table::{Table, Target, format_cell};

pub const GROUP: Group = Group {
    name: "tail",
    installers: &[],
    list_benchmarks,
    format_tables,
};

const R_SERVER: &str = "tail/open-loop/r-server";
const DISKLESS: &str = "tail/open-loop/diskless";
const ECHO: &str = "tail/open-loop/echo";
/// The target for a node's p99.9 minus the echo server's.
const MAX_EXCESS_US: f64 = 1000.0;
/// Every request creates a bucket, and half of those expire after a second.
const CHURN: Workload = Workload {
    distribution: Distribution::AlwaysNew { expiring_one_in: 2 },
    ..Workload::REFERENCE
};
const RECV_BATCH_SIZE: u64 = 32;
/// A node starts its first snapshot 4 s after it starts, so each sample includes one.
const SCHEDULE: Schedule = Schedule {
    sample_duration: Duration::from_secs(5),
    ..Schedule::WITH_SNAPSHOT
};

/// Takes one sample at a request rate per second, for a duration.
type MeasureFn = fn(&BenchContext, f64, Duration) -> Result<Sample>;

fn list_benchmarks() -> Vec<Benchmark> {
    let shared_rate = Arc::default();
    vec![
        create_benchmark(R_SERVER, &shared_rate, |context, rate, duration| {
            measure_node(context, Topology::Single, rate, duration)
        }),
        create_benchmark(DISKLESS, &shared_rate, |context, rate, duration| {
            measure_node(context, Topology::SingleDiskless, rate, duration)
        }),
        create_benchmark(ECHO, &shared_rate, measure_echo),
    ]
}

/// The first benchmark to start sets `shared_rate`, so that all of them use the same request rate.
fn create_benchmark(name: &str, shared_rate: &Arc<OnceLock<f64>>, measure: MeasureFn) -> Benchmark {
    let shared_rate = shared_rate.clone();
    Benchmark::new(name, SCHEDULE, move |context| {
        let rate = match shared_rate.get() {
            Some(&rate) => rate,
            None => {
                let capacity = measure_capacity(context)?;
                *shared_rate.get_or_init(|| capacity / 2.0)
            }
        };
        Ok(Box::new(move |duration| measure(context, rate, duration)))
    })
}

/// Returns a node's unbatched replies per CPU-second on [`CHURN`].
fn measure_capacity(context: &BenchContext) -> Result<f64> {
    let node = Subject::RServer(CHURN).start(context, LOOPBACK)?;
    let mut sampler = node.into_sampler(context, Concurrency::BURSTS)?;
    sampler(Duration::from_secs(1))?
        .get(Metric::PerCpuSecond)
        .context("the closed loop's sample has no rate")
}

/// Starts a new node for each sample. A node that kept running would write snapshots during the
/// echo server's samples, on the same core.
fn measure_node(
    context: &BenchContext,
    topology: Topology,
    rate: f64,
    duration: Duration,
) -> Result<Sample> {
    let node = Nodes::start(context, LOOPBACK, CHURN, topology)?;
    node.fill_buckets()?;
    let sample = measure_open_loop(node.connect(RECV_BATCH_SIZE)?, rate, duration)?;
    ensure!(
        duration < SCHEDULE.sample_duration || node.has_snapshot(),
        "the node completed no snapshot during a sample of {duration:?}"
    );
    Ok(sample)
}

fn measure_echo(context: &BenchContext, rate: f64, duration: Duration) -> Result<Sample> {
    let echo = EchoServer::start(context, LOOPBACK, UdpLibrary::RSys)?;
    measure_open_loop(echo.connect(RECV_BATCH_SIZE)?, rate, duration)
}

fn format_tables(results: &Results) -> String {
    const METRICS: [Metric; 4] = [
        Metric::PerSecond,
        Metric::P50Us,
        Metric::P99Us,
        Metric::P999Us,
    ];

    let mut table = Table::new([
        "Server",
        "Per second",
        "p50",
        "p99",
        "p99.9",
        "Highest p99.9",
        "Lost",
        "Target",
    ]);
    for (name, title) in [
        (R_SERVER, "r-server"),
        (DISKLESS, "r-server, with its state directory in memory"),
        (ECHO, "UDP echo"),
    ] {
        let mut values = results.format_values(name, &METRICS);
        values.push(format_cell(
            results.get_maximum(name, Metric::P999Us),
            |value| Metric::P999Us.format_value(value),
        ));
        values.push(results.format_value(name, Metric::Lost));
        if name != ECHO {
            let excess_us = compute_excess_us(results, name);
            values
                .push(Target::AtMost(MAX_EXCESS_US).format_result(excess_us, "the echo's + 1 ms"));
        }
        table.add_row([title], values);
    }
    table.to_string()
}

/// Returns how far the p99.9 of the benchmark `name` exceeds the echo server's, in the median
/// sample or the highest, whichever is more.
fn compute_excess_us(results: &Results, name: &str) -> Option<f64> {
    const METRIC: Metric = Metric::P999Us;

    let median_excess = results.get_value(name, METRIC)? - results.get_value(ECHO, METRIC)?;
    let highest_excess = results.get_maximum(name, METRIC)? - results.get_maximum(ECHO, METRIC)?;
    Some(median_excess.max(highest_excess))
}
