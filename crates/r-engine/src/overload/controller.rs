//! Detects overload, and adjusts the rate of work that one worker admits.
//!
//! Overload is a queue that is never drained, is long or overflows, and does not shrink. The
//! controller then starts from the measured capacity, and holds the queue delay at a target with a
//! proportional-integral law on the logarithm of the budget. All times scale with the requests'
//! deadline. The gains were tuned with `r-sim --overload`, and checked with `r-trials overload`.

use super::demand::OfferedLoad;
use super::queue_meter::QueueMeasurement;
use crate::time::LocalTime;

/// The default horizon. A shorter deadline would put the target within normal scheduling jitter.
const MIN_DEADLINE_MS: u32 = 60;
/// The longest dedup TTL of key formats 1 and 2.
const MAX_DEADLINE_MS: u32 = 2000;
/// How long the shortest deadline is remembered, so that it covers a tenant that seldom calls.
const DEADLINE_MEMORY_US: u64 = 2_000_000;

/// The control interval is the deadline divided by this. With the default policy that is one round,
/// so it is also the queue delay at which clients retransmit, and at which overload starts.
const INTERVALS_PER_DEADLINE: u64 = 3;
/// The target queue delay in intervals. It leaves the rest of a round for jitter.
const TARGET_DELAY: f64 = 0.3;

/// Below this progress, one interval proves overload. Otherwise it takes two in a row.
const SEVERE_PROGRESS: f64 = 0.7;
/// The first budget, as a share of the measured capacity. The rest is for shedding and for draining
/// the backlog.
const INITIAL_BUDGET_SHARE: f64 = 0.7;
const PROPORTIONAL_GAIN: f64 = 0.4;
const INTEGRAL_GAIN: f64 = 0.06;
/// Each consecutive interval below half of the target delay adds this to the step, after the first
/// [`IDLE_GRACE_INTERVALS`], which jitter can explain.
const IDLE_GAIN: f64 = 0.015;
const IDLE_GRACE_INTERVALS: f64 = 2.0;
/// One step changes the budget by at most a factor of two.
const MAX_STEP: f64 = std::f64::consts::LN_2;
/// Anti-windup: above the target delay, the budget is at most this multiple of the admitted rate.
const MAX_UNUSED_BUDGET: f64 = 1.25;
/// Overload ends when the budget is this multiple of the demand, or an interval has no load.
const RELEASE_FACTOR: f64 = 2.0;

/// The shortest deadline among recent requests.
pub struct DeadlineTracker {
    deadline_ms: u32,
    remembered_until: LocalTime,
}

impl Default for DeadlineTracker {
    fn default() -> Self {
        Self {
            deadline_ms: MAX_DEADLINE_MS,
            remembered_until: LocalTime::ZERO,
        }
    }
}

impl DeadlineTracker {
    /// Records a request's dedup TTL. A TTL of 0 states no deadline.
    #[inline]
    pub fn record_ttl(&mut self, ttl_ms: u32, now: LocalTime) {
        let deadline_ms = ttl_ms.clamp(MIN_DEADLINE_MS, MAX_DEADLINE_MS);
        if ttl_ms != 0 && (deadline_ms <= self.deadline_ms || now >= self.remembered_until) {
            self.deadline_ms = deadline_ms;
            self.remembered_until = now + DEADLINE_MEMORY_US;
        }
    }

    #[inline]
    pub fn deadline_us(&self) -> u64 {
        u64::from(self.deadline_ms) * 1000
    }

    #[inline]
    pub fn interval_us(&self) -> u64 {
        self.deadline_us() / INTERVALS_PER_DEADLINE
    }
}

#[derive(Default)]
pub struct Controller {
    /// The work per microsecond to admit, or `None` if the worker is not overloaded.
    budget: Option<f64>,
    /// The mean queue delay of the previous interval, in intervals.
    previous_delay: f64,
    was_falling_behind: bool,
    idle_interval_count: u32,
}

impl Controller {
    #[inline]
    pub fn is_overloaded(&self) -> bool {
        self.budget.is_some()
    }

    /// Processes one interval. Returns the work per microsecond to admit, or `None` for no limit.
    pub fn update_budget(
        &mut self,
        queue: &QueueMeasurement,
        load: &OfferedLoad,
        interval_us: u64,
    ) -> Option<f64> {
        let interval_us = interval_us as f64;
        // The cap keeps a long pause from driving the budget to its minimum.
        let delay = (queue.mean_delay_us / interval_us).min(INTERVALS_PER_DEADLINE as f64);

        let budget = match self.budget {
            None => self
                .detect_overload(queue, load, interval_us)
                .then(|| load.admitted_rate * queue.compute_progress() * INITIAL_BUDGET_SHARE),
            Some(_) if queue.was_drained && load.admitted_rate == 0.0 && !load.is_limited => None,
            Some(budget) if delay > TARGET_DELAY => {
                let usable_budget = budget.min(load.admitted_rate * MAX_UNUSED_BUDGET);
                Some(usable_budget * self.compute_step(queue, delay).exp())
            }
            Some(budget) => (budget < load.demand_rate * RELEASE_FACTOR)
                .then(|| budget * self.compute_step(queue, delay).exp()),
        };

        self.previous_delay = delay;
        self.budget = budget.map(|budget| budget.max(load.min_budget));
        self.budget
    }

    fn detect_overload(
        &mut self,
        queue: &QueueMeasurement,
        load: &OfferedLoad,
        interval_us: f64,
    ) -> bool {
        // If another worker or node already limits this load, the queue is not just a burst.
        let max_delay = if load.is_limited { 0.5 } else { 1.0 };
        let is_congested =
            queue.min_delay_us > max_delay * interval_us || queue.delivered_share < 1.0;
        let progress = queue.compute_progress();
        let is_falling_behind =
            !queue.was_drained && !queue.is_partial && is_congested && progress < 1.0;

        let is_overloaded =
            is_falling_behind && (self.was_falling_behind || progress < SEVERE_PROGRESS);
        self.was_falling_behind = is_falling_behind && !is_overloaded;
        self.idle_interval_count = 0;
        is_overloaded
    }

    /// Returns the change in the logarithm of the budget.
    fn compute_step(&mut self, queue: &QueueMeasurement, delay: f64) -> f64 {
        // A small socket buffer overflows before the delay reaches the target.
        let is_overflowing = !queue.was_drained && queue.delivered_share < 1.0;
        let is_idle = delay < TARGET_DELAY / 2.0 && !is_overflowing;
        self.idle_interval_count = if is_idle {
            self.idle_interval_count.saturating_add(1)
        } else {
            0
        };

        // Anti-windup: a backlog that is shrinking adds little to the integral.
        let mut error = TARGET_DELAY - delay;
        if delay < self.previous_delay {
            error = error.max(-TARGET_DELAY);
        }

        let mut step = INTEGRAL_GAIN * error
            + PROPORTIONAL_GAIN * (self.previous_delay - delay)
            + IDLE_GAIN * (f64::from(self.idle_interval_count) - IDLE_GRACE_INTERVALS).max(0.0);
        if is_overflowing {
            step = step.min(queue.delivered_share.ln());
        }
        step.clamp(-MAX_STEP, MAX_STEP)
    }
}
