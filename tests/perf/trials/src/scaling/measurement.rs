//! Measurements at two sizes, and the bound on their growth.

use std::thread::sleep;
use std::time::{Duration, Instant};

use r_harness::read_cpu_time;

use crate::checks::{Check, Report};
use crate::statistics::bytes_to_mib;

/// The tolerance for times: a larger table has more cache misses, and timings are noisy.
const TIME_TOLERANCE: f64 = 1.5;
/// The tolerance for memory: tables grow in steps of 15%.
const MEMORY_TOLERANCE: f64 = 1.15;
/// The harness polls every 5 ms, so shorter times cannot be compared.
const MIN_COMPARABLE_MS: f64 = 10.0;
const CPU_SAMPLE_DURATION: Duration = Duration::from_secs(3);

/// One measured quantity at one size.
pub struct Measurement {
    name: &'static str,
    value: f64,
    unit: &'static str,
    /// `value` with its tolerance. The large size may use this multiplied by the growth factor.
    budget: f64,
}

impl Measurement {
    pub fn from_duration(name: &'static str, duration: Duration) -> Self {
        let milliseconds = duration.as_secs_f64() * 1e3;
        Self {
            name,
            value: milliseconds,
            unit: "ms",
            budget: milliseconds.max(MIN_COMPARABLE_MS) * TIME_TOLERANCE,
        }
    }

    pub fn from_bytes(name: &'static str, bytes: u64) -> Self {
        Self {
            name,
            value: bytes_to_mib(bytes),
            unit: "MiB",
            budget: bytes_to_mib(bytes) * MEMORY_TOLERANCE,
        }
    }
}

/// Runs `operation` and returns its duration.
pub fn measure_duration(name: &'static str, operation: impl FnOnce()) -> Measurement {
    let started_at = Instant::now();
    operation();
    Measurement::from_duration(name, started_at.elapsed())
}

/// Returns the mean CPU usage of the processes `pids` over the next [`CPU_SAMPLE_DURATION`].
pub fn measure_cpu_usage(name: &'static str, pids: &[u32]) -> Measurement {
    let read_total = || pids.iter().copied().map(read_cpu_time).sum::<Duration>();
    let total_before = read_total();
    sleep(CPU_SAMPLE_DURATION);
    let core_count = (read_total() - total_before).div_duration_f64(CPU_SAMPLE_DURATION);

    let percent = 100.0 * core_count / pids.len() as f64;
    Measurement {
        name,
        value: percent,
        unit: "% of a core",
        budget: percent * TIME_TOLERANCE,
    }
}

/// Calls `measure` with each of `sizes`, and checks each measurement's growth.
///
/// `size_unit` names what the sizes count. The workload of the second size is `growth_factor`
/// times that of the first.
pub fn compare_sizes(
    size_unit: &str,
    sizes: [u64; 2],
    growth_factor: f64,
    report: &mut Report,
    measure: fn(u64, &mut Report) -> Vec<Measurement>,
) {
    let [base_measurements, large_measurements] = sizes.map(|size| measure(size, report));
    println!(
        "with {} and {} {size_unit}, where the workload grows {growth_factor:.1} times:",
        sizes[0], sizes[1]
    );
    for (base, large) in base_measurements.iter().zip(&large_measurements) {
        report.record(check_growth(base, large, growth_factor));
    }
}

fn check_growth(base: &Measurement, large: &Measurement, growth_factor: f64) -> Check {
    Check::new(
        large.value <= base.budget * growth_factor,
        format!(
            "{:<34}{:>8.1} {:>8.1} {} ({:.1} times)",
            base.name,
            base.value,
            large.value,
            base.unit,
            large.value / base.value
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_may_grow_with_the_workload_plus_the_tolerance() {
        let passes = |base_ms, large_ms| {
            let [base, large] = [base_ms, large_ms]
                .map(|ms| Measurement::from_duration("time", Duration::from_millis(ms)));
            check_growth(&base, &large, 10.0).passed
        };
        assert!(passes(100, 1490));
        assert!(!passes(100, 1510));
        // The base is raised to `MIN_COMPARABLE_MS`.
        assert!(passes(1, 149));
    }
}
