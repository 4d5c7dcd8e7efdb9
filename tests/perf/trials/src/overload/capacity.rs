//! Measuring the capacity of a fleet, which every load is a multiple of.
//!
//! Capacity is the rate of single-bucket calls to which all three nodes reply, in a closed loop
//! that keeps their core busy and retransmits nothing. Retransmissions therefore count against
//! goodput. Each client has its own capacity, because r-client's calls share datagrams.

use std::time::{Duration, Instant};

use super::cluster::{Cluster, NodeSettings};
use super::load::ClientKind;
use super::targets::check_throughput;
use crate::checks::Report;
use crate::statistics::find_median;

/// The time before each sample, in which the load's buffers become resident.
const WARM_UP_DURATION: Duration = Duration::from_millis(30);
/// Short, because the speed of a virtual core drifts by more than the 3% that a comparison checks.
const SAMPLE_DURATION: Duration = Duration::from_millis(170);
const SAMPLE_COUNT: usize = 7;
/// The number of pairs of samples in a comparison.
const PAIR_COUNT: usize = 45;

/// Starts a fleet, and returns its capacity for `client` in calls per second.
pub fn measure_capacity(settings: NodeSettings, client: ClientKind) -> f64 {
    let cluster = Cluster::start(settings);
    let cpu_time_before = cluster.read_cpu_time();
    let started_at = Instant::now();
    let samples = [(); SAMPLE_COUNT].map(|()| sample_capacity(&cluster, client));
    let cpu_time = cluster.read_cpu_time() - cpu_time_before;

    let capacity = find_median(&samples);
    println!(
        "       capacity: {capacity:.0} calls a second, the median of {samples:.0?}, with the \
         nodes' core {:.0}% busy",
        100.0 * cpu_time.div_duration_f64(started_at.elapsed())
    );
    capacity
}

/// Samples the capacities of `settings` and `baseline` alternately, and checks their ratio.
pub fn compare_capacity(settings: NodeSettings, baseline: NodeSettings, report: &mut Report) {
    let cluster = Cluster::start(settings);
    let baseline_cluster = Cluster::start(baseline);
    let sample = |cluster| sample_capacity(cluster, ClientKind::Official);
    let ratios = [(); PAIR_COUNT].map(|()| sample(&cluster) / sample(&baseline_cluster));
    report.record(check_throughput(&ratios));
}

fn sample_capacity(cluster: &Cluster, client: ClientKind) -> f64 {
    let duration = WARM_UP_DURATION + SAMPLE_DURATION;
    client
        .run_closed_loop(&cluster.plan.addresses, &cluster.plan.key, duration)
        .compute_goodput(WARM_UP_DURATION..duration)
}
