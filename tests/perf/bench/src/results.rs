//! The samples of every benchmark, and statistics of them. They are stored in a file, so that
//! several invocations can add up to a full set.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::paths::create_bench_directory;
use crate::sample::{Metric, Sample};
use crate::table::format_cell;

/// The samples of one benchmark, from its latest run.
#[derive(Serialize, Deserialize)]
pub struct BenchmarkResult {
    /// Equal for benchmarks that were sampled alternately. It is the Unix time in milliseconds at
    /// which their comparison started.
    pub run_id: u64,
    /// See [`BenchContext::build_hash`](crate::context::BenchContext::build_hash).
    pub build_hash: u64,
    pub sample_seconds: f64,
    pub samples: Vec<Sample>,
}

impl BenchmarkResult {
    pub fn new(run_id: u64, build_hash: u64, sample_duration: Duration) -> Self {
        Self {
            run_id,
            build_hash,
            sample_seconds: sample_duration.as_secs_f64(),
            samples: Vec::new(),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Results {
    /// The description of the machine that took the samples.
    pub machine: String,
    /// By benchmark name.
    pub benchmarks: BTreeMap<String, BenchmarkResult>,
}

impl Results {
    /// Reads the stored results, unless they are from another machine and so not comparable.
    pub fn load(machine: String) -> Result<Self> {
        let path = get_results_path()?;
        if path.exists() {
            let stored: Self = serde_json::from_slice(&fs::read(&path)?).with_context(|| {
                format!("cannot parse {}; delete it to start again", path.display())
            })?;
            if stored.machine == machine {
                return Ok(stored);
            }
        }
        Ok(Self {
            machine,
            benchmarks: BTreeMap::new(),
        })
    }

    /// Replaces the stored results atomically.
    pub fn save(&self) -> Result<()> {
        let path = get_results_path()?;
        let temporary_path = path.with_extension("new");
        fs::write(&temporary_path, serde_json::to_vec_pretty(self)?)?;
        Ok(fs::rename(temporary_path, path)?)
    }

    pub fn remove_group(&mut self, group_name: &str) {
        self.benchmarks
            .retain(|name, _| !Path::new(name).starts_with(group_name));
    }

    /// Returns the value to report for the benchmark `name`: the median of its samples, or for
    /// [`Metric::Lost`] the maximum, because a median would hide occasional loss.
    pub fn get_value(&self, name: &str, metric: Metric) -> Option<f64> {
        match metric {
            Metric::Lost => self.get_maximum(name, metric),
            _ => compute_median(&self.collect_sorted_values(name, metric)),
        }
    }

    pub fn get_maximum(&self, name: &str, metric: Metric) -> Option<f64> {
        self.collect_sorted_values(name, metric).pop()
    }

    /// Returns the value of the benchmark `numerator` divided by that of `denominator`.
    ///
    /// If they were sampled alternately, this is the median of the ratios in each round. Their own
    /// medians may come from different rounds, between which the machine's speed changed.
    pub fn compute_ratio(&self, numerator: &str, denominator: &str, metric: Metric) -> Option<f64> {
        match self.compute_round_ratios(numerator, denominator, metric) {
            Some(ratios) => compute_median(&ratios),
            None => Some(self.get_value(numerator, metric)? / self.get_value(denominator, metric)?),
        }
    }

    /// Returns the ratio in each round, sorted, or `None` unless both benchmarks ran together.
    pub fn compute_round_ratios(
        &self,
        numerator: &str,
        denominator: &str,
        metric: Metric,
    ) -> Option<Vec<f64>> {
        let numerator = self.benchmarks.get(numerator)?;
        let denominator = self.benchmarks.get(denominator)?;
        if numerator.run_id != denominator.run_id {
            return None;
        }

        let mut ratios: Vec<_> = numerator
            .samples
            .iter()
            .zip(&denominator.samples)
            .filter_map(|(dividend, divisor)| Some(dividend.get(metric)? / divisor.get(metric)?))
            .collect();
        ratios.sort_by(f64::total_cmp);
        Some(ratios)
    }

    /// Formats [`Results::get_value`] as a table cell.
    pub fn format_value(&self, name: &str, metric: Metric) -> String {
        format_cell(self.get_value(name, metric), |value| {
            metric.format_value(value)
        })
    }

    /// Calls [`Results::format_value`] for each of `metrics`.
    pub fn format_values(&self, name: &str, metrics: &[Metric]) -> Vec<String> {
        metrics
            .iter()
            .map(|&metric| self.format_value(name, metric))
            .collect()
    }

    /// Formats the lowest and the highest sample as a table cell.
    pub fn format_range(&self, name: &str, metric: Metric) -> String {
        match self.collect_sorted_values(name, metric)[..] {
            [lowest, .., highest] => format!(
                "{}–{}",
                metric.format_value(lowest),
                metric.format_value(highest)
            ),
            _ => String::new(),
        }
    }

    fn collect_sorted_values(&self, name: &str, metric: Metric) -> Vec<f64> {
        let mut values: Vec<_> = self
            .benchmarks
            .get(name)
            .into_iter()
            .flat_map(|result| &result.samples)
            .filter_map(|sample| sample.get(metric))
            .collect();
        values.sort_by(f64::total_cmp);
        values
    }
}

fn compute_median(sorted_values: &[f64]) -> Option<f64> {
    let last_index = sorted_values.len().checked_sub(1)?;
    Some(sorted_values[last_index / 2].midpoint(sorted_values[last_index.div_ceil(2)]))
}

fn get_results_path() -> Result<PathBuf> {
    Ok(create_bench_directory()?.join("results.json"))
}

/// Returns a result whose one sample has every metric.
#[cfg(test)]
pub fn create_full_result() -> BenchmarkResult {
    let second = Duration::from_secs(1);
    let sample = [Metric::P50Us, Metric::P99Us, Metric::P999Us, Metric::Bytes]
        .into_iter()
        .fold(
            Sample::from_counts(1, 0, second, second),
            |sample, metric| sample.with(metric, 1.0),
        );
    BenchmarkResult {
        samples: vec![sample],
        ..BenchmarkResult::new(1, 0, second)
    }
}

/// Adds a result for the benchmark `name`, with one sample for each of `rates`.
#[cfg(test)]
pub fn insert_rates(results: &mut Results, name: &str, run_id: u64, rates: &[f64]) {
    let mut result = BenchmarkResult::new(run_id, 0, Duration::from_secs(1));
    for &rate in rates {
        let sample = Sample::default().with(Metric::PerCpuSecond, rate);
        result.samples.push(sample);
    }
    results.benchmarks.insert(name.into(), result);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reported_value_is_the_median_rate_and_the_maximum_loss() {
        let second = Duration::from_secs(1);
        let mut result = BenchmarkResult::new(1, 0, second);
        for (verified_count, lost_count) in [(90, 0), (10, 10), (20, 0), (40, 0)] {
            let sample = Sample::from_counts(verified_count, lost_count, second, second / 2);
            result.samples.push(sample);
        }
        let mut results = Results::default();
        results.benchmarks.insert("name".into(), result);

        assert_eq!(results.get_value("name", Metric::PerCpuSecond), Some(60.0));
        assert_eq!(results.get_value("name", Metric::Lost), Some(0.5));
        assert_eq!(results.get_value("name", Metric::Bytes), None);
    }

    #[test]
    fn ratio_is_per_round_only_within_one_run() {
        let mut results = Results::default();
        insert_rates(&mut results, "ours", 1, &[20.0, 20.0, 40.0]);
        insert_rates(&mut results, "same-run", 1, &[10.0, 20.0, 20.0]);
        insert_rates(&mut results, "later-run", 2, &[10.0, 20.0, 20.0]);

        for (name, expected) in [
            ("same-run", Some(2.0)),
            ("later-run", Some(1.0)),
            ("missing", None),
        ] {
            let ratio = results.compute_ratio("ours", name, Metric::PerCpuSecond);
            assert_eq!(ratio, expected, "{name}");
        }
    }
}
