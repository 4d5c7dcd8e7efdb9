//! Running comparisons, and storing their results.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use r_harness::{get_unix_time_ms, run_on_core};

use crate::benchmark::{Benchmark, Skipped, split_comparisons};
use crate::context::BenchContext;
use crate::results::{BenchmarkResult, Results};

/// Runs before each sample, to reload the CPU caches after the other benchmarks' samples.
const WARM_UP_DURATION: Duration = Duration::from_millis(30);

/// Runs each comparison in `benchmarks` and saves `results` after it. With `reuse`, it skips those
/// that already have complete results.
///
/// Returns the names of the comparisons that failed. They lose their earlier results, and the other
/// comparisons still run.
pub fn run_comparisons(
    context: &BenchContext,
    benchmarks: &[Benchmark],
    reuse: bool,
    results: &mut Results,
) -> Result<Vec<String>> {
    let mut failed_names = Vec::new();
    for comparison in split_comparisons(benchmarks) {
        if reuse && has_complete_results(comparison, results, context.build_hash) {
            continue;
        }
        for benchmark in comparison {
            results.benchmarks.remove(&benchmark.name);
        }

        // A separate thread, so that a network namespace that a benchmark enters ends with it.
        let outcome = thread::scope(|scope| {
            scope
                .spawn(|| run_on_core(context.load_core, || run_comparison(context, comparison)))
                .join()
                .expect("a benchmark panicked")
        });
        match outcome {
            Ok(new_results) => results.benchmarks.extend(new_results),
            Err(error) => {
                eprintln!("{error:#}");
                if !error.is::<Skipped>() {
                    failed_names.push(comparison[0].comparison_name().to_owned());
                }
            }
        }
        results.save()?;
    }
    Ok(failed_names)
}

/// Whether every benchmark in `comparison` has a result from one and the same run of the build
/// `build_hash`, with its current sample duration.
pub fn has_complete_results(comparison: &[Benchmark], results: &Results, build_hash: u64) -> bool {
    let find_run_id = |benchmark: &Benchmark| {
        let result = results.benchmarks.get(&benchmark.name)?;
        let is_current = result.build_hash == build_hash
            && result.sample_seconds == benchmark.schedule.sample_duration.as_secs_f64();
        is_current.then_some(result.run_id)
    };
    let first_run_id = find_run_id(&comparison[0]);
    first_run_id.is_some()
        && comparison
            .iter()
            .all(|benchmark| find_run_id(benchmark) == first_run_id)
}

/// Starts every benchmark in `comparison`, and then takes one sample of each in every round.
fn run_comparison(
    context: &BenchContext,
    comparison: &[Benchmark],
) -> Result<Vec<(String, BenchmarkResult)>> {
    let run_id = get_unix_time_ms();
    let mut running = Vec::new();
    for benchmark in comparison {
        let sampler = benchmark
            .start(context)
            .with_context(|| benchmark.name.clone())?;
        let sample_duration = benchmark.schedule.sample_duration;
        let result = BenchmarkResult::new(run_id, context.build_hash, sample_duration);
        running.push((benchmark, sampler, result));
    }

    for round in 1..=comparison[0].schedule.round_count {
        for (benchmark, sampler, result) in &mut running {
            let name = &benchmark.name;
            let sample_duration = benchmark.schedule.sample_duration;
            if !sample_duration.is_zero() {
                sampler(WARM_UP_DURATION).with_context(|| name.clone())?;
            }
            let sample = sampler(sample_duration).with_context(|| name.clone())?;
            eprintln!("{name:40} {round:2} {sample}");
            result.samples.push(sample);
        }
    }

    Ok(running
        .into_iter()
        .map(|(benchmark, _, result)| (benchmark.name.clone(), result))
        .collect())
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::benchmark::{QUICK_SAMPLE_DURATION, Schedule};
    use crate::sample::Sample;

    const NAMES: [&str; 2] = ["group/comparison/a", "group/comparison/b"];

    #[test]
    fn results_are_complete_only_from_one_full_length_run_of_this_build() {
        let comparison =
            NAMES.map(|name| Benchmark::new(name, Schedule::SHORT, |_| unreachable!()));
        let full_duration = Schedule::SHORT.sample_duration;
        let is_complete = |second_run_id, second_duration, build_hash| {
            let mut results = Results::default();
            results
                .benchmarks
                .extend(NAMES.map(String::from).into_iter().zip([
                    BenchmarkResult::new(1, 0, full_duration),
                    BenchmarkResult::new(second_run_id, 0, second_duration),
                ]));
            has_complete_results(&comparison, &results, build_hash)
        };

        assert!(is_complete(1, full_duration, 0));
        assert!(!is_complete(2, full_duration, 0));
        assert!(!is_complete(1, QUICK_SAMPLE_DURATION, 0));
        assert!(!is_complete(1, full_duration, 9));
    }

    #[test]
    fn benchmarks_are_sampled_alternately_after_a_warm_up() {
        static CALLS: Mutex<Vec<(&str, Duration)>> = Mutex::new(Vec::new());
        let schedule = Schedule {
            round_count: 2,
            ..Schedule::SHORT
        };
        let comparison = NAMES.map(|name| {
            Benchmark::new(name, schedule, move |_| {
                Ok(Box::new(move |duration| {
                    CALLS.lock().unwrap().push((name, duration));
                    Ok(Sample::default())
                }))
            })
        });
        let context = BenchContext {
            server_executable: "r-server".into(),
            baseline_executable: None,
            build_hash: 0,
            server_core: 0,
            load_core: 1,
        };

        let results = run_comparison(&context, &comparison).unwrap();

        let round = NAMES.map(|name| [(name, WARM_UP_DURATION), (name, schedule.sample_duration)]);
        assert_eq!(*CALLS.lock().unwrap(), round.concat().repeat(2));
        assert!(results.iter().all(|(_, result)| result.samples.len() == 2));
    }
}
