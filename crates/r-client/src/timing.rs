//! Measures the latency of work for a guard's tracker.
//!
//! A tracker's value is the minimum of its samples, which has two consequences. A fast failure is
//! not reported, because it would hide a slow backend. And work is reported as soon as it reaches
//! the threshold, because work that hangs would otherwise never be reported.

use std::future::poll_fn;
use std::pin::pin;

use tokio::time::{Instant, sleep};

use crate::remote::RemoteLimiter;
use crate::tracker::Guard;

/// Runs `work`, and reports the time since `started_at` at most once: when it reaches the guard's
/// threshold, or earlier if `work` completes with an output for which `is_success` is true.
pub(crate) async fn measure_latency<T>(
    remote: &RemoteLimiter,
    started_at: Instant,
    guard: &Guard,
    work: impl Future<Output = T>,
    is_success: impl FnOnce(&T) -> bool,
) -> T {
    let mut reporter = LatencyReporter {
        remote,
        guard,
        started_at: Some(started_at),
    };
    let time_to_threshold = guard.threshold.saturating_sub(started_at.elapsed());
    let mut threshold_timer = pin!(sleep(time_to_threshold));
    let mut work = pin!(work);

    let output = poll_fn(|context| {
        let work_poll = work.as_mut().poll(context);
        if work_poll.is_pending() && threshold_timer.as_mut().poll(context).is_ready() {
            reporter.report_once();
        }
        work_poll
    })
    .await;

    if is_success(&output) {
        reporter.report_once();
    }
    output
}

/// Reports at most one latency sample.
struct LatencyReporter<'a> {
    remote: &'a RemoteLimiter,
    guard: &'a Guard,
    /// `None` once the sample has been reported.
    started_at: Option<Instant>,
}

impl LatencyReporter<'_> {
    fn report_once(&mut self) {
        if let Some(started_at) = self.started_at.take() {
            // An invalid tracker must not replace the work's output with an error. The caller gets
            // the same error from any request that contains this guard.
            let _ = self
                .remote
                .report_latency(&self.guard.tracker, started_at.elapsed());
        }
    }
}

/// Work that failed or was cancelled is reported only if it reached the threshold.
impl Drop for LatencyReporter<'_> {
    fn drop(&mut self) {
        if let Some(started_at) = self.started_at
            && started_at.elapsed() >= self.guard.threshold
        {
            self.report_once();
        }
    }
}
