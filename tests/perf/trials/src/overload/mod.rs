//! `r-trials overload`: three nodes share one core, and an open-loop load on another core offers
//! more than they can decide.
//!
//! | Module | Job |
//! |---|---|
//! | [`load`] | Makes calls on a schedule, by the official delivery policy or through r-client |
//! | [`cluster`], [`gso`], [`throttle`] | Run the nodes |
//! | [`capacity`] | Defines and measures the unit of every load |
//! | [`shedding`], [`memory`] | The scenarios |
//! | [`targets`] | Decides whether they pass |
//! | [`sweep`], [`chart`] | Goodput against offered load |

mod capacity;
mod chart;
mod cluster;
mod gso;
mod load;
mod memory;
mod shedding;
mod sweep;
mod targets;
mod throttle;

use std::path::PathBuf;
use std::{fs, io};

use clap::{Args, ValueEnum, value_parser};
use r_harness::{get_allowed_cores, run_on_core};

use crate::checks::Report;
use capacity::{compare_capacity, measure_capacity};
use chart::draw_chart;
use cluster::{NODE_COUNT, NodeSettings};
use load::ClientKind;
use shedding::Setup;

#[derive(Args)]
pub struct Options {
    /// The scenarios to run.
    #[arg(default_values = ["sustained", "spike", "tenants", "below-capacity", "memory", "join"])]
    scenarios: Vec<Scenario>,
    /// The clients that make the calls.
    #[arg(long = "client", value_name = "CLIENT", default_values = ["official", "r-client"])]
    clients: Vec<ClientKind>,
    /// The r-server to test, instead of the one in the directory of this executable.
    #[arg(long, value_name = "PATH", value_parser = resolve_path)]
    server: Option<PathBuf>,
    /// Another r-server, for `throughput` and `sweep` to compare with.
    #[arg(long, value_name = "PATH", value_parser = resolve_path, required_if_eq("scenarios", "throughput"))]
    baseline: Option<PathBuf>,
    /// Use this capacity instead of measuring it.
    #[arg(long, value_name = "CALLS_PER_SECOND", value_parser = value_parser!(u32).range(1000..=10_000_000))]
    capacity: Option<u32>,
    /// The share of their core that the nodes get under r-client's load. With all of it, they decide
    /// packed calls faster than one core can make them.
    #[arg(long, value_name = "PERCENT", default_value_t = 32, value_parser = value_parser!(u32).range(5..=90))]
    r_client_cpu_percent: u32,
    /// The file that `sweep` writes.
    #[arg(
        long,
        value_name = "PATH",
        default_value = "docs/reference/overload.svg"
    )]
    chart: PathBuf,
    /// A file to which `sweep` adds its samples. The chart then has the medians of all runs.
    #[arg(long, value_name = "PATH")]
    samples: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Scenario {
    /// Three times capacity for 4 s.
    Sustained,
    /// Three times capacity for 1 s, then 60% of capacity.
    Spike,
    /// One tenant at three times capacity, and a quiet one.
    Tenants,
    /// 80% of the rate that the nodes can sustain with the client, for 4 s.
    BelowCapacity,
    /// 39-bucket requests at 60,000 a second for 7 s, with each node in a 256 MiB cgroup.
    Memory,
    /// The load of `memory` on one node, while two peers join.
    Join,
    /// Compare the capacity with the baseline's.
    Throughput,
    /// Draw goodput against loads from 0.5 to 4 times capacity.
    Sweep,
}

/// Makes `path` absolute, because a node runs in its own working directory.
fn resolve_path(path: &str) -> io::Result<PathBuf> {
    fs::canonicalize(path)
}

pub fn run(options: &Options, report: &mut Report) {
    let [node_core, .., load_core] = get_allowed_cores()[..] else {
        panic!("the overload test needs two cores");
    };
    run_on_core(load_core, || run_scenarios(options, node_core, report));
}

fn run_scenarios(options: &Options, core: usize, report: &mut Report) {
    let settings = NodeSettings {
        executable: options.server.as_deref(),
        core,
        cpu_percent: None,
    };
    let baseline = options.baseline.as_deref().map(|path| NodeSettings {
        executable: Some(path),
        ..settings
    });

    let mut samples = Vec::new();
    for &client in &options.clients {
        let throttled_settings = NodeSettings {
            cpu_percent: (client == ClientKind::RClient).then_some(options.r_client_cpu_percent),
            ..settings
        };
        // Each scenario measures the capacity anew, because the speed of a virtual core drifts.
        let get_setup = || Setup {
            settings: throttled_settings,
            client,
            capacity: options
                .capacity
                .map_or_else(|| measure_capacity(throttled_settings, client), f64::from),
        };

        for &scenario in options
            .scenarios
            .iter()
            .filter(|&&scenario| scenario != Scenario::Throughput)
        {
            let name = scenario.to_possible_value().unwrap();
            println!("\n{}, with {}", name.get_name(), client.name());
            match scenario {
                Scenario::Sustained => shedding::run_sustained(get_setup(), report),
                Scenario::Spike => shedding::run_spike(get_setup(), report),
                Scenario::Tenants => shedding::run_tenants(get_setup(), report),
                Scenario::BelowCapacity => shedding::run_below_capacity(get_setup(), report),
                Scenario::Memory => memory::run_wide_load(settings, client, NODE_COUNT, report),
                Scenario::Join => memory::run_wide_load(settings, client, 1, report),
                Scenario::Sweep => samples.extend(sweep::measure_samples(get_setup(), baseline)),
                Scenario::Throughput => unreachable!("it does not depend on the client"),
            }
        }
    }

    if let Some(baseline) = baseline
        && options.scenarios.contains(&Scenario::Throughput)
    {
        println!("\nthroughput, alternating with the baseline");
        compare_capacity(settings, baseline, report);
    }
    if !samples.is_empty() {
        if let Some(path) = &options.samples {
            sweep::merge_with_file(&mut samples, path);
        }
        fs::write(&options.chart, draw_chart(&sweep::compute_series(&samples)))
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", options.chart.display()));
    }
}
