//! Lets a background job share a CPU core with a UDP worker.

use std::time::{Duration, Instant};

/// How long a job runs between yields. Without them, the scheduler would keep a runnable packet
/// worker waiting for milliseconds.
const TIME_SLICE: Duration = Duration::from_micros(100);

/// Yields the CPU between the steps of one job, for a bounded total time.
///
/// The bound lets the job finish even if a UDP worker is never idle.
pub struct YieldBudget {
    next_yield_at: Instant,
    remaining: Duration,
}

impl YieldBudget {
    /// Stops yielding once the total time yielded exceeds `budget`.
    pub fn new(budget: Duration) -> Self {
        Self {
            next_yield_at: Instant::now() + TIME_SLICE,
            remaining: budget,
        }
    }

    /// Yields the CPU if the job has run for `TIME_SLICE` and has budget left.
    pub fn yield_if_due(&mut self) {
        let yielded_at = Instant::now();
        if yielded_at >= self.next_yield_at && !self.remaining.is_zero() {
            std::thread::yield_now();
            let resumed_at = Instant::now();
            self.remaining = self.remaining.saturating_sub(resumed_at - yielded_at);
            self.next_yield_at = resumed_at + TIME_SLICE;
        }
    }
}
