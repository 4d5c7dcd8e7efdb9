//! Measuring goodput against offered load.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::chart::{Point, Series};
use super::cluster::{Cluster, NodeSettings};
use super::load::{ClientKind, Schedule, TenantLoad, Workload};
use super::shedding::Setup;
use crate::statistics::find_median;

/// The scheduled loads, in percent of capacity.
const LOAD_PERCENTS: [u32; 7] = [50, 75, 100, 150, 200, 300, 400];
const SAMPLE_DURATION: Duration = Duration::from_secs(1);

/// One load on a new fleet. The ratios are multiples of capacity.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    client: ClientKind,
    is_baseline: bool,
    load_percent: u32,
    /// Lower than `load_percent` if the client's core could not keep up.
    offered_ratio: f64,
    goodput_ratio: f64,
}

/// Measures each of [`LOAD_PERCENTS`] with `setup`, and with `baseline` at the same rate.
pub fn measure_samples(setup: Setup, baseline: Option<NodeSettings>) -> Vec<Sample> {
    let mut samples = Vec::new();
    for load_percent in LOAD_PERCENTS {
        samples.push(measure_sample(setup, false, load_percent));
        if let Some(NodeSettings { executable, .. }) = baseline {
            let settings = NodeSettings {
                executable,
                ..setup.settings
            };
            samples.push(measure_sample(
                Setup { settings, ..setup },
                true,
                load_percent,
            ));
        }
    }
    samples
}

fn measure_sample(setup: Setup, is_baseline: bool, load_percent: u32) -> Sample {
    let cluster = Cluster::start(setup.settings);
    let calls_per_second = f64::from(load_percent) / 100.0 * setup.capacity;
    let load = TenantLoad {
        key: &cluster.plan.key,
        schedule: &Schedule::with_constant_rate(SAMPLE_DURATION, calls_per_second),
        workload: &Workload::create_unsaturated(),
    };
    let [timeline] = setup.client.run_loads(&cluster.plan.addresses, [load]);

    let period = Duration::ZERO..SAMPLE_DURATION;
    let sample = Sample {
        client: setup.client,
        is_baseline,
        load_percent,
        offered_ratio: timeline.compute_offered_rate(period.clone()) / setup.capacity,
        goodput_ratio: timeline.compute_goodput(period) / setup.capacity,
    };
    println!(
        "       {}: scheduled {load_percent}% of capacity, offered {:.0}%, goodput {:.0}%",
        if is_baseline { "baseline" } else { "r-server" },
        100.0 * sample.offered_ratio,
        100.0 * sample.goodput_ratio
    );
    sample
}

/// Adds the samples in the JSON file at `path`, if it exists, to `samples`, and saves them all.
pub fn merge_with_file(samples: &mut Vec<Sample>, path: &Path) {
    match fs::read(path) {
        Ok(json) => samples.extend(
            serde_json::from_slice::<Vec<Sample>>(&json).unwrap_or_else(|error| {
                panic!("{} is not a samples file: {error}", path.display())
            }),
        ),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => panic!("cannot read {}: {error}", path.display()),
    }
    fs::write(path, serde_json::to_vec(samples).unwrap())
        .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
}

/// Returns a series for each client and server in `samples`, with the median of each load. The
/// baseline's are first, so that the chart draws the others over them.
pub fn compute_series(samples: &[Sample]) -> Vec<Series> {
    let mut all_series = Vec::new();
    for is_baseline in [true, false] {
        for &client in ClientKind::value_variants() {
            let points: Vec<_> = LOAD_PERCENTS
                .into_iter()
                .filter_map(|load_percent| {
                    compute_median_point(samples.iter().filter(|sample| {
                        sample.client == client
                            && sample.is_baseline == is_baseline
                            && sample.load_percent == load_percent
                    }))
                })
                .collect();
            if !points.is_empty() {
                all_series.push(Series {
                    client,
                    is_baseline,
                    points,
                });
            }
        }
    }
    all_series
}

fn compute_median_point<'a>(samples: impl Iterator<Item = &'a Sample>) -> Option<Point> {
    let (offered_ratios, goodput_ratios): (Vec<_>, Vec<_>) = samples
        .map(|sample| (sample.offered_ratio, sample.goodput_ratio))
        .unzip();
    (!offered_ratios.is_empty()).then(|| Point {
        offered_ratio: find_median(&offered_ratios),
        goodput_ratio: find_median(&goodput_ratios),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn point_is_the_median_of_its_own_samples() {
        let samples = [(false, 0.9), (true, 0.1), (false, 0.5), (false, 0.8)].map(
            |(is_baseline, goodput_ratio)| Sample {
                client: ClientKind::Official,
                is_baseline,
                load_percent: 300,
                offered_ratio: 3.0,
                goodput_ratio,
            },
        );

        let points: Vec<_> = compute_series(&samples)
            .iter()
            .flat_map(|series| {
                series
                    .points
                    .iter()
                    .map(|point| (series.is_baseline, point.goodput_ratio))
            })
            .collect();

        assert_eq!(points, [(true, 0.1), (false, 0.8)]);
    }
}
