//! `r-trials million`: disk writes, snapshots and state transfers of a million live buckets.

use std::fs;
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use r_client::Bucket;
use r_harness::{
    Call, ClientLoad, Fleet, HOUR, Outcome, Probe, count_calls, create_resource, generate_key,
    read_written_bytes,
};

use crate::checks::{Check, Report, check_none_failed, check_p99_latency};
use crate::fleet::{fill_fleet, get_bucket_count, start_fleet, time_join, time_snapshots};
use crate::statistics::Latencies;

const BUCKET_COUNT: u64 = 1_000_000;
const CALLS_PER_SECOND: u32 = 5000;
const SNAPSHOT_COUNT: usize = 4;
const JOIN_COUNT: usize = 5;
/// The tokens that are granted [`KILL_DELAY`] before the node is killed.
const TOKENS_BEFORE_KILL: u32 = 4;
const KILL_DELAY: Duration = Duration::from_millis(100);
/// The load under which disk writes are measured for a minute.
const LOW_CALLS_PER_SECOND: u32 = 100;
/// Longer than the time from the end of the fill to the end of the last snapshot that it causes.
const COMPACTION_DELAY: Duration = Duration::from_secs(6);

const MAX_BYTES_PER_MINUTE: u64 = 5_000_000;
const MAX_JOIN_TIME: Duration = Duration::from_secs(2);

struct Measurements {
    call_count: u32,
    failed_count: u32,
    /// What the node wrote in a minute at [`LOW_CALLS_PER_SECOND`].
    written_bytes: u64,
    /// For each joining node, the time from its start until it served.
    join_times: Vec<Duration>,
    /// For each joining node, its live buckets when it served.
    joined_bucket_counts: Vec<u64>,
    /// The p99 latency of calls to the source node while nodes joined.
    source_p99: Option<Duration>,
    restored: RestoredState,
}

/// The state of the node after SIGKILL and a restart.
struct RestoredState {
    bucket_count: u64,
    /// How many of the [`TOKENS_BEFORE_KILL`] are still used.
    used_tokens: u32,
}

pub fn run(report: &mut Report) {
    report.record_all(evaluate(&measure()));
}

fn measure() -> Measurements {
    let mut calls = measure_snapshot_latencies();

    let mut fleet = start_fleet(1);
    fill_fleet(&fleet, BUCKET_COUNT);
    assert_eq!(get_bucket_count(&fleet.nodes[0]), BUCKET_COUNT);
    let written_bytes = measure_written_bytes(&fleet);

    let load = start_load(&fleet, CALLS_PER_SECOND);
    let joins: Vec<_> = (0..JOIN_COUNT).map(|_| time_join(&fleet)).collect();
    calls.extend(load.finish());

    let join_periods: Vec<_> = joins.iter().map(|join| join.period.clone()).collect();
    let source_latencies = Latencies::from_calls_during(&calls, &join_periods);
    println!("calls to the source node while nodes joined: {source_latencies}");

    Measurements {
        call_count: calls.len() as u32,
        failed_count: count_calls(&calls, Outcome::Failed),
        written_bytes,
        join_times: to_durations(&join_periods),
        joined_bucket_counts: joins.iter().map(|join| join.bucket_count).collect(),
        source_p99: source_latencies.get_percentile(99),
        restored: kill_and_restore(&mut fleet),
    }
}

fn start_load(fleet: &Fleet, calls_per_second: u32) -> ClientLoad {
    let bucket = Bucket::per_hour("unlimited", u32::MAX.into());
    ClientLoad::start(fleet.client_builder(), bucket, calls_per_second)
}

fn measure_written_bytes(fleet: &Fleet) -> u64 {
    let pid = fleet.nodes[0].id();
    let _load = start_load(fleet, LOW_CALLS_PER_SECOND);
    sleep(COMPACTION_DELAY);
    let bytes_before = read_written_bytes(pid);
    sleep(Duration::from_mins(1));
    read_written_bytes(pid) - bytes_before
}

/// Calls a node whose small log forces a snapshot every few seconds, and returns the calls.
fn measure_snapshot_latencies() -> Vec<Call> {
    let fleet = Fleet::start_with(&generate_key(), 1, |builder, _| {
        builder.flag("--max-log-size", "1MiB")
    });
    fill_fleet(&fleet, BUCKET_COUNT);

    let load = start_load(&fleet, CALLS_PER_SECOND);
    let snapshots = time_snapshots(&fleet.nodes[0], SNAPSHOT_COUNT);
    let calls = load.finish();
    print_snapshot_latencies(&fleet, &snapshots, &calls);
    calls
}

fn print_snapshot_latencies(fleet: &Fleet, snapshots: &[Range<Instant>], calls: &[Call]) {
    let snapshot_path = fleet.nodes[0].path("state/snapshot");
    let snapshot_bytes = fs::metadata(snapshot_path).unwrap().len();
    let gaps: Vec<_> = snapshots
        .array_windows()
        .map(|[previous, next]| previous.end..next.start)
        .collect();
    let latencies_between = Latencies::from_calls_during(calls, &gaps);
    let latencies_during = Latencies::from_calls_during(calls, snapshots);

    println!(
        "snapshots of {snapshot_bytes} bytes took {:.0?}",
        to_durations(snapshots)
    );
    println!("  calls between them: {latencies_between}");
    println!("  calls during them:  {latencies_during}");
}

fn kill_and_restore(fleet: &mut Fleet) -> RestoredState {
    let node = &mut fleet.nodes[0];
    let probe = Probe::new(&fleet.key, node.address());
    let resource = create_resource("before-kill", 10, HOUR);
    let reply = probe.request_resources(&[resource; TOKENS_BEFORE_KILL as usize]);
    assert!(reply.is_grant(), "the request before the kill was refused");

    sleep(KILL_DELAY);
    node.kill();
    node.restart();
    // The node logs `loaded the stored state ... took=` before it serves.
    if let Some(load_time) = node.find_log_words_after(" took=").first() {
        println!("after SIGKILL, the node loaded its state in {load_time}");
    }

    RestoredState {
        bucket_count: get_bucket_count(node),
        used_tokens: probe.get_used_tokens(resource),
    }
}

fn to_durations(periods: &[Range<Instant>]) -> Vec<Duration> {
    periods
        .iter()
        .map(|period| period.end - period.start)
        .collect()
}

fn evaluate(measurements: &Measurements) -> [Check; 7] {
    let Measurements {
        written_bytes,
        join_times,
        joined_bucket_counts,
        restored,
        ..
    } = measurements;
    let longest_join_time = join_times.iter().max();
    let smallest_bucket_count = joined_bucket_counts.iter().min();
    [
        check_none_failed(measurements.failed_count, measurements.call_count),
        Check::new(
            *written_bytes < MAX_BYTES_PER_MINUTE,
            format!(
                "the node wrote {written_bytes} bytes in a minute at {LOW_CALLS_PER_SECOND} calls \
                 a second (expected under {MAX_BYTES_PER_MINUTE})"
            ),
        ),
        Check::new(
            longest_join_time.is_some_and(|&time| time < MAX_JOIN_TIME),
            format!(
                "joining nodes served after {join_times:.0?} (expected under {MAX_JOIN_TIME:?})"
            ),
        ),
        Check::new(
            smallest_bucket_count.is_some_and(|&count| count >= BUCKET_COUNT),
            format!(
                "joining nodes had {joined_bucket_counts:?} buckets (expected at least \
                 {BUCKET_COUNT})"
            ),
        ),
        check_p99_latency("while nodes joined", measurements.source_p99),
        Check::new(
            restored.bucket_count >= BUCKET_COUNT,
            format!(
                "the killed node restored {} buckets (expected at least {BUCKET_COUNT})",
                restored.bucket_count
            ),
        ),
        Check::new(
            restored.used_tokens == TOKENS_BEFORE_KILL,
            format!(
                "it restored {} of the {TOKENS_BEFORE_KILL} tokens granted {KILL_DELAY:?} before \
                 the kill (expected all)",
                restored.used_tokens
            ),
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{assert_all_passed, assert_only_failure};

    fn evaluate_with(modify: impl FnOnce(&mut Measurements)) -> [Check; 7] {
        let mut measurements = Measurements {
            call_count: 90_000,
            failed_count: 0,
            written_bytes: 1_000_000,
            join_times: vec![Duration::from_millis(520); 5],
            joined_bucket_counts: vec![BUCKET_COUNT + 1; 5],
            source_p99: Some(Duration::from_micros(300)),
            restored: RestoredState {
                bucket_count: BUCKET_COUNT + 2,
                used_tokens: TOKENS_BEFORE_KILL,
            },
        };
        modify(&mut measurements);
        evaluate(&measurements)
    }

    #[test]
    fn typical_measurements_pass() {
        assert_all_passed(&evaluate_with(|_| ()));
    }

    #[test]
    fn one_call_without_a_decision_fails() {
        let checks = evaluate_with(|measurements| measurements.failed_count = 1);
        assert_only_failure(&checks, "no decision");
    }

    #[test]
    fn excessive_disk_writes_fail() {
        let checks = evaluate_with(|measurements| {
            measurements.written_bytes = MAX_BYTES_PER_MINUTE;
        });
        assert_only_failure(&checks, "bytes in a minute");
    }

    #[test]
    fn one_slow_join_fails() {
        let checks = evaluate_with(|measurements| measurements.join_times[3] = MAX_JOIN_TIME);
        assert_only_failure(&checks, "served after");
    }

    #[test]
    fn one_incomplete_transfer_fails() {
        let checks = evaluate_with(|measurements| {
            measurements.joined_bucket_counts[2] = BUCKET_COUNT - 1;
        });
        assert_only_failure(&checks, "joining nodes had");
    }

    #[test]
    fn slow_source_node_fails() {
        let checks = evaluate_with(|measurements| {
            measurements.source_p99 = Some(Duration::from_millis(1));
        });
        assert_only_failure(&checks, "while nodes joined");
    }

    #[test]
    fn buckets_lost_in_the_restart_fail() {
        let checks = evaluate_with(|measurements| {
            measurements.restored.bucket_count = BUCKET_COUNT - 1;
        });
        assert_only_failure(&checks, "the killed node restored");
    }

    #[test]
    fn tokens_lost_or_doubled_in_the_restart_fail() {
        for used_tokens in [3, 8] {
            let checks =
                evaluate_with(|measurements| measurements.restored.used_tokens = used_tokens);
            assert_only_failure(&checks, "before the kill");
        }
    }
}
