//! Checks of measurements against bounds, and the report that turns them into an exit code.

use std::ops::RangeInclusive;
use std::process::ExitCode;
use std::time::Duration;

use r_harness::{Call, Outcome, count_calls};

use crate::statistics::{Latencies, ratio};

/// The most that a saturated bucket may grant in one window through failovers and packet loss, as
/// a multiple of its limit. A node that took over without the counts would grant twice the limit.
pub const MAX_PEAK_RATIO: f64 = 1.25;

/// The largest fraction of calls that may get no decision, in the tests that allow any.
const MAX_FAILED_FRACTION: f64 = 0.001;

/// The bound on a client's p99 latency after a failover and during a state transfer.
const MAX_P99_LATENCY: Duration = Duration::from_millis(1);

/// The result of comparing one measurement with its bound.
#[derive(Debug)]
#[must_use]
pub struct Check {
    pub passed: bool,
    /// States the measurement.
    description: String,
}

impl Check {
    pub fn new(passed: bool, description: String) -> Self {
        Self {
            passed,
            description,
        }
    }
}

/// Checks that there are `calls` and that each was granted. `subject` starts the description.
pub fn check_all_granted(subject: &str, calls: &[Call]) -> Check {
    let failed_count = count_calls(calls, Outcome::Failed);
    let refused_count = count_calls(calls, Outcome::Refused);
    let latencies = Latencies::from_calls(calls);
    Check::new(
        !calls.is_empty() && failed_count + refused_count == 0,
        format!("{subject}: {latencies}, {failed_count} with no decision, {refused_count} refused"),
    )
}

/// Checks that there were calls and that each got a decision.
pub fn check_none_failed(failed_count: u32, call_count: u32) -> Check {
    Check::new(
        call_count > 0 && failed_count == 0,
        format!("{failed_count} of {call_count} calls got no decision (expected none)"),
    )
}

/// Checks that there were calls and that at most [`MAX_FAILED_FRACTION`] got no decision.
pub fn check_few_failed(failed_count: u32, call_count: u32) -> Check {
    Check::new(
        call_count > 0 && ratio(failed_count, call_count) <= MAX_FAILED_FRACTION,
        format!(
            "{failed_count} of {call_count} calls got no decision (expected at most {}%)",
            100.0 * MAX_FAILED_FRACTION
        ),
    )
}

/// Checks `granted_ratio`, which is the tokens granted in `period` divided by the limit for it.
pub fn check_granted_ratio(period: &str, granted_ratio: f64, bounds: RangeInclusive<f64>) -> Check {
    Check::new(
        bounds.contains(&granted_ratio),
        format!(
            "{period} granted {granted_ratio:.3} times the limit (expected {} to {})",
            bounds.start(),
            bounds.end()
        ),
    )
}

/// Checks that `p99` is below [`MAX_P99_LATENCY`]. `None` means that `period` had no calls.
pub fn check_p99_latency(period: &str, p99: Option<Duration>) -> Check {
    let description = match p99 {
        Some(p99) => format!("p99 {period} was {p99:.2?} (expected under {MAX_P99_LATENCY:?})"),
        None => format!("no call started {period}"),
    };
    Check::new(p99.is_some_and(|p99| p99 < MAX_P99_LATENCY), description)
}

/// Checks that an injected network fault had an effect.
pub fn check_packets_dropped(dropped_count: u64) -> Check {
    Check::new(
        dropped_count > 0,
        format!("the network dropped {dropped_count} packets (expected at least 1)"),
    )
}

/// Prints checks and counts those that failed.
#[derive(Default)]
pub struct Report {
    failure_count: usize,
}

impl Report {
    pub fn record(&mut self, check: Check) {
        let status = if check.passed { "ok" } else { "FAILED" };
        println!("{status:<6} {}", check.description);
        self.failure_count += usize::from(!check.passed);
    }

    pub fn record_all(&mut self, checks: impl IntoIterator<Item = Check>) {
        for check in checks {
            self.record(check);
        }
    }

    /// Returns exit code 1 if any check failed.
    pub fn finish(self) -> ExitCode {
        if self.failure_count == 0 {
            return ExitCode::SUCCESS;
        }
        eprintln!("FAILED: {} of the checks", self.failure_count);
        ExitCode::FAILURE
    }
}

/// Asserts that exactly one of `checks` failed, and that its description contains `text`.
#[cfg(test)]
#[track_caller]
pub fn assert_only_failure(checks: &[Check], text: &str) {
    let failures: Vec<_> = checks.iter().filter(|check| !check.passed).collect();
    assert!(
        matches!(failures[..], [failure] if failure.description.contains(text)),
        "expected one failure with {text:?}, got {failures:#?}"
    );
}

#[cfg(test)]
#[track_caller]
pub fn assert_all_passed(checks: &[Check]) {
    assert!(checks.iter().all(|check| check.passed), "{checks:#?}");
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn one_failed_check_sets_the_exit_code() {
        let get_exit_code = |results: [bool; 2]| {
            let mut report = Report::default();
            report.record_all(results.map(|passed| Check::new(passed, String::new())));
            report.finish()
        };
        assert_eq!(get_exit_code([true, true]), ExitCode::SUCCESS);
        assert_eq!(get_exit_code([false, true]), ExitCode::FAILURE);
    }

    #[test]
    fn checks_fail_without_calls() {
        assert!(!check_all_granted("client", &[]).passed);
        assert!(!check_none_failed(0, 0).passed);
        assert!(!check_few_failed(0, 0).passed);
        assert!(!check_p99_latency("in the period", None).passed);
    }

    #[test]
    fn all_granted_check_fails_on_a_refusal_or_a_failed_call() {
        for outcome in [Outcome::Granted, Outcome::Refused, Outcome::Failed] {
            let calls = [Outcome::Granted, outcome].map(|outcome| Call {
                started_at: Instant::now(),
                latency: Duration::ZERO,
                outcome,
            });
            let check = check_all_granted("client", &calls);
            assert_eq!(check.passed, outcome == Outcome::Granted);
        }
    }
}
