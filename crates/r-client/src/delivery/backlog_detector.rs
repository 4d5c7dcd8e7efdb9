//! Detects that calls keep arriving faster than they can be sent.
//!
//! In FIFO order, such a backlog delays every new call for seconds after the load has fallen, so
//! the dispatcher then sends the newest calls first. A single burst, or a fixed number of callers
//! that each wait for their result, makes a long queue that does not keep growing. FIFO order
//! completes the most calls in those cases.

use std::time::Duration;

use super::policy::Policy;

/// The number of sampling intervals in `max_queue_time`. An interval is 62.5 ms by default.
const INTERVALS_PER_QUEUE_TIME: u32 = 32;

/// A backlog needs this many consecutive intervals of growth, and a call that has waited as long.
const MIN_GROWTH_INTERVALS: u32 = 4;

/// Compares arrivals with transmissions, once per interval.
pub(super) struct BacklogDetector {
    max_queue_time: Duration,
    interval: Duration,
    /// The growth that a fixed number of callers can cause, as their requests complete in batches.
    growth_tolerance: i64,
    interval_end: Duration,
    /// Arrivals minus transmissions in the current interval.
    interval_growth: i64,
    /// The number of consecutive intervals with growth, and the sum of that growth.
    growth_interval_count: u32,
    total_growth: i64,
    /// When every call that was queued at the latest detection has been sent or has expired.
    backlog_end: Duration,
}

impl BacklogDetector {
    pub fn new(policy: &Policy) -> Self {
        let growth_tolerance = policy.max_on_wire.saturating_mul(2);
        Self {
            max_queue_time: policy.max_queue_time,
            interval: policy.max_queue_time / INTERVALS_PER_QUEUE_TIME,
            growth_tolerance: growth_tolerance.try_into().unwrap_or(i64::MAX),
            interval_end: Duration::ZERO,
            interval_growth: 0,
            growth_interval_count: 0,
            total_growth: 0,
            backlog_end: Duration::ZERO,
        }
    }

    /// Records a call, whether or not the queue accepts it. `get_oldest_call_time` returns the
    /// submission time of the oldest queued call.
    #[inline]
    pub fn record_arrival(
        &mut self,
        now: Duration,
        get_oldest_call_time: impl FnOnce() -> Option<Duration>,
    ) {
        if now >= self.interval_end {
            self.end_interval(now, get_oldest_call_time());
        }
        self.interval_growth += 1;
    }

    pub fn record_transmissions(&mut self, call_count: u64) {
        self.interval_growth -= call_count as i64;
    }

    pub fn has_backlog(&self, now: Duration) -> bool {
        now < self.backlog_end
    }

    #[cold]
    fn end_interval(&mut self, now: Duration, oldest_call_time: Option<Duration>) {
        self.interval_end = now.saturating_add(self.interval);
        let growth = std::mem::take(&mut self.interval_growth);
        if growth > 0 && oldest_call_time.is_some() {
            self.growth_interval_count = self.growth_interval_count.saturating_add(1);
            self.total_growth += growth;
        } else {
            self.growth_interval_count = 0;
            self.total_growth = 0;
        }

        let Some(oldest_call_time) = oldest_call_time else {
            self.backlog_end = Duration::ZERO;
            return;
        };
        if self.growth_interval_count >= MIN_GROWTH_INTERVALS
            && self.total_growth > self.growth_tolerance
            && now.saturating_sub(oldest_call_time) >= self.interval * MIN_GROWTH_INTERVALS
        {
            self.backlog_end = now.saturating_add(self.max_queue_time);
        }
    }
}
