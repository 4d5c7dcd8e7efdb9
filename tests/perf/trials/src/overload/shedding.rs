//! The scenarios that check which requests a fleet decides. Each starts its own fleet.

use std::time::Duration;

use super::cluster::{Cluster, NodeSettings, print_counters};
use super::load::{ClientKind, Schedule, TenantLoad, Timeline, Workload};
use super::targets::{
    check_agreement, check_charged_tokens, check_decided_fraction, check_goodput,
    check_nothing_shed, check_overloaded, check_packing, check_recovery, check_saturated_grants,
    check_schedule,
};
use crate::checks::Report;

// Loads, as multiples of capacity.
const OVERLOAD: f64 = 3.0;
const NORMAL_LOAD: f64 = 0.6;
const QUIET_LOAD: f64 = 0.02;
const HIGH_LOAD: f64 = 0.8;

/// The most replies that one call of an official client can cost below capacity, as a multiple of
/// the three that capacity assumes. It sends its completion retransmissions as soon as the oldest
/// node has replied, so the other two reply twice. r-client sends none to a node that keeps up.
const OFFICIAL_CALL_COST: f64 = 5.0 / 3.0;

const LOAD_DURATION: Duration = Duration::from_secs(4);
const SPIKE_DURATION: Duration = Duration::from_secs(1);
/// The number of consecutive sets of saturated buckets in [`LOAD_DURATION`].
const GENERATION_COUNT: usize = 8;
/// The calls to a saturated bucket as a multiple of its limit. At the minimum goodput the nodes
/// decide 23% of them, which is still 2.3 times the limit.
const DEMAND_RATIO: f64 = 10.0;
/// The resolution at which goodput is printed.
const PRINT_INTERVAL: Duration = Duration::from_millis(250);

/// The subject of a scenario.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub settings: NodeSettings<'a>,
    pub client: ClientKind,
    /// In calls per second.
    pub capacity: f64,
}

impl Setup<'_> {
    /// Returns the rate of this client's calls that the fleet can decide without shedding.
    fn compute_sustainable_rate(self) -> f64 {
        match self.client {
            ClientKind::Official => self.capacity / OFFICIAL_CALL_COST,
            ClientKind::RClient => self.capacity,
        }
    }
}

pub fn run_sustained(setup: Setup, report: &mut Report) {
    let schedule = Schedule::with_constant_rate(LOAD_DURATION, OVERLOAD * setup.capacity);
    let workload =
        Workload::create_half_saturated(schedule.call_count(), GENERATION_COUNT, DEMAND_RATIO);
    let cluster = Cluster::start(setup.settings);
    let timeline = run_single_tenant(setup, &cluster, &schedule, &workload, report);
    record_overload_checks(setup, &cluster, &timeline, report);

    let goodput = timeline.compute_goodput(Duration::ZERO..LOAD_DURATION);
    report.record(check_goodput(goodput, setup.capacity));
    let saturated_indexes = workload.find_saturated_buckets();
    let limit = workload.resources[saturated_indexes.start].limit;
    let grant_counts = &timeline.grant_counts[saturated_indexes];
    print_generation_peaks(grant_counts, limit);
    report.record(check_saturated_grants(grant_counts, limit));
    record_charge_checks(&cluster, &workload, &timeline, report);
}

pub fn run_spike(setup: Setup, report: &mut Report) {
    let spike_start = Duration::from_millis(500);
    let normal_rate = NORMAL_LOAD * setup.compute_sustainable_rate();
    let schedule = Schedule::from_phases([
        (spike_start, normal_rate),
        (SPIKE_DURATION, OVERLOAD * setup.capacity),
        (Duration::from_secs(3), normal_rate),
    ]);
    let workload = Workload::create_unsaturated();
    let cluster = Cluster::start(setup.settings);
    let timeline = run_single_tenant(setup, &cluster, &schedule, &workload, report);
    record_overload_checks(setup, &cluster, &timeline, report);

    report.record(check_recovery(
        &timeline,
        spike_start + SPIKE_DURATION..schedule.duration(),
    ));
    record_charge_checks(&cluster, &workload, &timeline, report);
}

pub fn run_tenants(setup: Setup, report: &mut Report) {
    let cluster = Cluster::start(setup.settings);
    let workload = Workload::create_unsaturated();
    let noisy_load = TenantLoad {
        key: &cluster.plan.key,
        schedule: &Schedule::with_constant_rate(LOAD_DURATION, OVERLOAD * setup.capacity),
        workload: &workload,
    };
    let quiet_load = TenantLoad {
        key: &cluster.plan.quiet_key,
        schedule: &Schedule::with_constant_rate(LOAD_DURATION, QUIET_LOAD * setup.capacity),
        workload: &workload,
    };
    let [noisy_timeline, quiet_timeline] = setup
        .client
        .run_loads(&cluster.plan.addresses, [noisy_load, quiet_load]);

    print_timeline(
        "the noisy tenant's goodput",
        &noisy_timeline,
        LOAD_DURATION,
        setup.capacity,
    );
    print_timeline(
        "the quiet tenant's goodput",
        &quiet_timeline,
        LOAD_DURATION,
        QUIET_LOAD * setup.capacity,
    );
    print_node_counters(&cluster);
    report.record(check_schedule(&noisy_timeline));
    record_overload_checks(setup, &cluster, &noisy_timeline, report);
    let fraction = quiet_timeline.compute_decided_fraction(Duration::ZERO..Duration::MAX);
    report.record(check_decided_fraction("the quiet tenant", fraction));
}

pub fn run_below_capacity(setup: Setup, report: &mut Report) {
    let sustainable_rate = setup.compute_sustainable_rate();
    let schedule = Schedule::with_constant_rate(LOAD_DURATION, HIGH_LOAD * sustainable_rate);
    let cluster = Cluster::start(setup.settings);
    let timeline = run_single_tenant(
        setup,
        &cluster,
        &schedule,
        &Workload::create_unsaturated(),
        report,
    );

    let fraction = timeline.compute_decided_fraction(Duration::ZERO..Duration::MAX);
    report.record(check_decided_fraction("callers", fraction));
    report.record(check_nothing_shed(&cluster.read_counters()));
}

/// Runs one load, prints its measurements, and checks that it kept its schedule.
fn run_single_tenant(
    setup: Setup,
    cluster: &Cluster,
    schedule: &Schedule,
    workload: &Workload,
    report: &mut Report,
) -> Timeline {
    let load = TenantLoad {
        key: &cluster.plan.key,
        schedule,
        workload,
    };
    let [timeline] = setup.client.run_loads(&cluster.plan.addresses, [load]);
    print_timeline("goodput", &timeline, schedule.duration(), setup.capacity);
    print_node_counters(cluster);
    report.record(check_schedule(&timeline));
    timeline
}

/// Checks that the load of `timeline` overloaded the nodes, with packed calls if r-client made it.
fn record_overload_checks(
    setup: Setup,
    cluster: &Cluster,
    timeline: &Timeline,
    report: &mut Report,
) {
    let node_counters = cluster.read_counters();
    report.record(check_overloaded(&node_counters));
    if setup.client == ClientKind::RClient {
        let grant_count = timeline.grant_counts.iter().sum();
        report.record(check_packing(grant_count, &node_counters[0]));
    }
}

/// Compares the charges with the grants on the unsaturated buckets, where the limit hides no
/// charge.
fn record_charge_checks(
    cluster: &Cluster,
    workload: &Workload,
    timeline: &Timeline,
    report: &mut Report,
) {
    let bucket_count = workload.find_saturated_buckets().start;
    let charged_tokens = cluster.wait_for_charged_tokens(&workload.resources[..bucket_count]);
    let grant_count = timeline.grant_counts[..bucket_count].iter().sum();
    report.record(check_charged_tokens(&charged_tokens, grant_count));
    report.record(check_agreement(&charged_tokens));
}

/// Prints the goodput of each [`PRINT_INTERVAL`] as a percentage of `reference_rate`.
fn print_timeline(title: &str, timeline: &Timeline, duration: Duration, reference_rate: f64) {
    let percentages: Vec<_> = (0..duration.div_duration_f64(PRINT_INTERVAL) as u32)
        .map(|index| timeline.compute_goodput(index * PRINT_INTERVAL..(index + 1) * PRINT_INTERVAL))
        .map(|goodput| 100.0 * goodput / reference_rate)
        .collect();
    println!(
        "       {title} in each {PRINT_INTERVAL:?}, in % of {reference_rate:.0} a second: {percentages:.0?}"
    );
    if let [Some(p50_ms), Some(p99_ms)] =
        [50, 99].map(|percent| timeline.find_latency_percentile_ms(percent))
    {
        println!("       latency of its decisions: p50 {p50_ms} ms, p99 {p99_ms} ms");
    }
}

/// Prints the most that a bucket of each generation granted, as a multiple of `limit`.
fn print_generation_peaks(grant_counts: &[u64], limit: u32) {
    let ratios: Vec<_> = grant_counts
        .chunks(grant_counts.len() / GENERATION_COUNT)
        .filter_map(|generation| generation.iter().max())
        .map(|&grant_count| grant_count as f64 / f64::from(limit))
        .collect();
    println!("       most grants in each generation of buckets, over the limit: {ratios:.3?}");
}

fn print_node_counters(cluster: &Cluster) {
    for (index, counters) in cluster.read_counters().iter().enumerate() {
        print_counters(index, counters);
    }
}
