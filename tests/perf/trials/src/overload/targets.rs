//! The targets of overload control, as pure functions of the measurements.

use std::ops::Range;
use std::time::Duration;

use super::cluster::{AGREEMENT_TIMEOUT, Counters};
use super::load::{MAX_LATENCY, MAX_START_DELAY, Timeline};
use crate::checks::Check;
use crate::statistics::{bytes_to_mib, find_median};

const MIN_GOODPUT_RATIO: f64 = 0.7;
const MAX_GRANTED_RATIO: f64 = 1.1;
/// Below this, the buckets were not saturated and [`MAX_GRANTED_RATIO`] would prove nothing.
const MIN_MEAN_GRANTED_RATIO: f64 = 0.8;
const MAX_CHARGED_RATIO: f64 = 1.05;
const MIN_DECIDED_FRACTION: f64 = 0.99;
const RECOVERY_TIMEOUT: Duration = Duration::from_millis(500);
const MIN_THROUGHPUT_RATIO: f64 = 0.97;
/// A virtual machine can pause the load for tens of milliseconds.
const MIN_ON_SCHEDULE_FRACTION: f64 = 0.95;
/// Below this share of their datagrams, the nodes have shed only after a disturbance.
const MIN_SHED_FRACTION: f64 = 0.02;
const MIN_GRANTS_PER_DATAGRAM: f64 = 2.0;
/// The counters that show a request which a node received and did not decide.
const DROP_COUNTER_NAMES: [&str; 3] = ["shed", "expired", "kernel_drops"];

/// Checks that the load was offered as scheduled, without which no other check is valid.
pub fn check_schedule(timeline: &Timeline) -> Check {
    let fraction = timeline.on_schedule_count as f64 / timeline.scheduled_count as f64;
    Check::new(
        fraction >= MIN_ON_SCHEDULE_FRACTION && timeline.dropped_reply_count == 0,
        format!(
            "the load started {:.1}% of {} calls within {MAX_START_DELAY:?} of their schedule, and \
             dropped {} replies (expected at least {:.0}%, and none)",
            100.0 * fraction,
            timeline.scheduled_count,
            timeline.dropped_reply_count,
            100.0 * MIN_ON_SCHEDULE_FRACTION
        ),
    )
}

/// Checks that the load overloaded the nodes, without which the other checks prove nothing.
pub fn check_overloaded(node_counters: &[Counters]) -> Check {
    let shed_count = sum_counter(node_counters, "shed");
    let decided_count =
        sum_counter(node_counters, "granted") + sum_counter(node_counters, "refused");
    let fraction = shed_count as f64 / (shed_count + decided_count) as f64;
    Check::new(
        fraction >= MIN_SHED_FRACTION,
        format!(
            "the nodes shed {shed_count} datagrams and decided {decided_count}, so they shed {:.1}% \
             (expected at least {:.0}%)",
            100.0 * fraction,
            100.0 * MIN_SHED_FRACTION
        ),
    )
}

/// Checks that the `grant_count` that callers saw came from datagrams with several calls.
pub fn check_packing(grant_count: u64, oldest_counters: &Counters) -> Check {
    let ratio = oldest_counters
        .get("granted")
        .map_or(0.0, |&datagram_count| {
            grant_count as f64 / datagram_count as f64
        });
    Check::new(
        ratio >= MIN_GRANTS_PER_DATAGRAM,
        format!(
            "callers saw {ratio:.1} grants for each datagram that the oldest node granted (expected \
             at least {MIN_GRANTS_PER_DATAGRAM})"
        ),
    )
}

fn sum_counter(node_counters: &[Counters], name: &str) -> u64 {
    node_counters
        .iter()
        .filter_map(|counters| counters.get(name))
        .sum()
}

pub fn check_goodput(goodput: f64, capacity: f64) -> Check {
    Check::new(
        goodput >= MIN_GOODPUT_RATIO * capacity,
        format!(
            "goodput was {goodput:.0} a second, {:.1}% of capacity (expected at least {:.0}%)",
            100.0 * goodput / capacity,
            100.0 * MIN_GOODPUT_RATIO
        ),
    )
}

/// Checks the grants that callers saw on each saturated bucket. All of the buckets have `limit`.
pub fn check_saturated_grants(grant_counts: &[u64], limit: u32) -> Check {
    let limit = f64::from(limit);
    let max_ratio = grant_counts.iter().copied().max().unwrap_or(0) as f64 / limit;
    let mean_ratio = grant_counts.iter().sum::<u64>() as f64 / grant_counts.len() as f64 / limit;
    Check::new(
        max_ratio <= MAX_GRANTED_RATIO && mean_ratio >= MIN_MEAN_GRANTED_RATIO,
        format!(
            "{} saturated buckets granted at most {max_ratio:.3} times their limit of {limit}, and \
             {mean_ratio:.3} times on average (expected at most {MAX_GRANTED_RATIO}, and at least \
             {MIN_MEAN_GRANTED_RATIO})",
            grant_counts.len()
        ),
    )
}

/// Checks the tokens that each node charged against the `grant_count` that callers saw. No node may
/// have fewer, because that would be a lost count.
pub fn check_charged_tokens(charged_tokens: &[u64], grant_count: u64) -> Check {
    let ratios: Vec<_> = charged_tokens
        .iter()
        .map(|&tokens| tokens as f64 / grant_count as f64)
        .collect();
    Check::new(
        ratios
            .iter()
            .all(|ratio| (1.0..=MAX_CHARGED_RATIO).contains(ratio)),
        format!(
            "the nodes charged {ratios:.4?} times the {grant_count} grants that callers saw \
             (expected 1 to {MAX_CHARGED_RATIO})"
        ),
    )
}

pub fn check_agreement(charged_tokens: &[u64]) -> Check {
    Check::new(
        charged_tokens
            .iter()
            .all(|&tokens| tokens == charged_tokens[0]),
        format!(
            "the nodes have {charged_tokens:?} tokens used (expected equal within \
             {AGREEMENT_TIMEOUT:?})"
        ),
    )
}

/// Checks each interval of [`RECOVERY_TIMEOUT`] in `period_after_spike`, except the first.
pub fn check_recovery(timeline: &Timeline, period_after_spike: Range<Duration>) -> Check {
    let Range { start, end } = period_after_spike;
    let interval_count = (end - start).div_duration_f64(RECOVERY_TIMEOUT) as u32;
    let min_fraction = (1..interval_count)
        .map(|index| start + index * RECOVERY_TIMEOUT)
        .map(|start| timeline.compute_decided_fraction(start..start + RECOVERY_TIMEOUT))
        .reduce(f64::min);
    let subject =
        format!("in the worst interval from {RECOVERY_TIMEOUT:?} after the spike, callers");
    check_decided_fraction(&subject, min_fraction.unwrap_or(0.0))
}

/// Checks the `fraction` of calls that got a decision. `subject` starts the description.
pub fn check_decided_fraction(subject: &str, fraction: f64) -> Check {
    Check::new(
        fraction >= MIN_DECIDED_FRACTION,
        format!(
            "{subject} got {:.2}% of decisions within {MAX_LATENCY:?} (expected at least {:.0}%)",
            100.0 * fraction,
            100.0 * MIN_DECIDED_FRACTION
        ),
    )
}

pub fn check_nothing_shed(node_counters: &[Counters]) -> Check {
    let drop_counts = DROP_COUNTER_NAMES.map(|name| sum_counter(node_counters, name));
    Check::new(
        drop_counts.iter().all(|&count| count == 0),
        format!("the nodes counted {drop_counts:?} as {DROP_COUNTER_NAMES:?} (expected none)"),
    )
}

/// Checks the median of `ratios`, each a capacity divided by the baseline's.
pub fn check_throughput(ratios: &[f64]) -> Check {
    let median = find_median(ratios);
    Check::new(
        median >= MIN_THROUGHPUT_RATIO,
        format!(
            "capacity was {median:.3} times the baseline's, the median of {} samples (expected at \
             least {MIN_THROUGHPUT_RATIO})",
            ratios.len()
        ),
    )
}

/// Checks a node's peak resident set size. `None` means that the node has exited.
pub fn check_peak_memory(node_index: usize, peak_bytes: Option<u64>, limit_bytes: u64) -> Check {
    let result = match peak_bytes {
        Some(bytes) => format!("peaked at {:.0} MiB", bytes_to_mib(bytes)),
        None => "was killed".to_owned(),
    };
    Check::new(
        peak_bytes.is_some_and(|bytes| bytes < limit_bytes),
        format!(
            "node {} {result} (expected under {} MiB)",
            node_index + 1,
            bytes_to_mib(limit_bytes)
        ),
    )
}

/// Checks the `status_code` of a node's `/readyz`, so that a node cannot save memory by never
/// joining.
pub fn check_readiness(node_index: usize, status_code: u16) -> Check {
    Check::new(
        status_code == 200,
        format!(
            "node {} answered /readyz with {status_code} after the load (expected 200)",
            node_index + 1
        ),
    )
}

#[cfg(test)]
mod tests {
    use r_harness::Outcome;

    use super::*;
    use crate::overload::load::Schedule;

    /// Checks 3 s of calls, one in each millisecond, after a spike that ends at 1 s. The calls that
    /// start in `failed_period_ms` fail.
    fn is_recovered(failed_period_ms: Range<u64>) -> bool {
        let duration = Duration::from_secs(3);
        let schedule = Schedule::with_constant_rate(duration, 1000.0);
        let mut timeline = Timeline::new(schedule.call_count(), 1);
        for index in 0..schedule.call_count() {
            let now = Duration::from_millis(index);
            timeline.record_starts(&schedule, index..index + 1, now);
            if !failed_period_ms.contains(&index) {
                timeline.record_outcome(now..now, 0, Outcome::Granted);
            }
        }
        check_recovery(&timeline, Duration::from_secs(1)..duration).passed
    }

    #[test]
    fn slow_recovery_and_a_later_collapse_fail() {
        assert!(is_recovered(0..1505));
        assert!(!is_recovered(0..1506));
        assert!(!is_recovered(2994..3000));
    }

    #[test]
    fn late_calls_and_dropped_replies_fail() {
        let is_valid = |scheduled_count, on_schedule_count, dropped_reply_count| {
            let mut timeline = Timeline::new(scheduled_count, 0);
            timeline.on_schedule_count = on_schedule_count;
            timeline.dropped_reply_count = dropped_reply_count;
            check_schedule(&timeline).passed
        };
        assert!(is_valid(100, 95, 0));
        assert!(!is_valid(100, 94, 0));
        assert!(!is_valid(100, 100, 1));
        assert!(!is_valid(0, 0, 0));
    }

    #[test]
    fn load_that_was_not_shed_or_not_packed_fails() {
        let build_counters = |granted_count, shed_count| {
            Counters::from([
                ("granted".to_owned(), granted_count),
                ("shed".to_owned(), shed_count),
            ])
        };
        assert!(check_overloaded(&[build_counters(98, 2)]).passed);
        assert!(!check_overloaded(&[build_counters(99, 1)]).passed);
        assert!(!check_overloaded(&[Counters::new()]).passed);
        assert!(check_packing(200, &build_counters(100, 0)).passed);
        assert!(!check_packing(199, &build_counters(100, 0)).passed);
        assert!(!check_packing(200, &Counters::new()).passed);
    }

    #[test]
    fn low_goodput_fails() {
        assert!(check_goodput(700.0, 1000.0).passed);
        assert!(!check_goodput(699.0, 1000.0).passed);
    }

    #[test]
    fn one_bucket_over_its_bound_or_no_saturation_fails() {
        assert!(check_saturated_grants(&[1000, 1100], 1000).passed);
        assert!(!check_saturated_grants(&[1000, 1101], 1000).passed);
        assert!(!check_saturated_grants(&[1000, 500], 1000).passed);
        assert!(!check_saturated_grants(&[], 1000).passed);
    }

    #[test]
    fn excess_and_lost_charges_fail() {
        assert!(check_charged_tokens(&[1000, 1050], 1000).passed);
        assert!(!check_charged_tokens(&[1000, 1051], 1000).passed);
        assert!(!check_charged_tokens(&[1000, 999], 1000).passed);
        assert!(!check_charged_tokens(&[0, 0], 0).passed);
    }

    #[test]
    fn different_counts_fail() {
        assert!(check_agreement(&[5, 5, 5]).passed);
        assert!(!check_agreement(&[5, 5, 6]).passed);
    }

    #[test]
    fn too_few_decisions_fail() {
        assert!(check_decided_fraction("the tenant", 0.99).passed);
        assert!(!check_decided_fraction("the tenant", 0.989).passed);
    }

    #[test]
    fn one_dropped_request_on_any_node_fails() {
        let is_nothing_shed = |name: &str| {
            check_nothing_shed(&[Counters::new(), [(name.to_owned(), 1)].into()]).passed
        };
        assert!(is_nothing_shed("granted"));
        for name in ["shed", "expired", "kernel_drops"] {
            assert!(!is_nothing_shed(name), "{name}");
        }
    }

    #[test]
    fn low_median_throughput_fails() {
        assert!(check_throughput(&[1.0, 0.5, 0.97]).passed);
        assert!(!check_throughput(&[0.96, 1.5, 0.9]).passed);
    }

    #[test]
    fn high_peak_and_a_killed_node_fail() {
        assert!(check_peak_memory(0, Some(99), 100).passed);
        assert!(!check_peak_memory(0, Some(100), 100).passed);
        assert!(!check_peak_memory(0, None, 100).passed);
    }

    #[test]
    fn node_that_is_not_ready_fails() {
        assert!(check_readiness(0, 200).passed);
        assert!(!check_readiness(0, 503).passed);
    }
}
