//! The results of a load, counted by time. All times are relative to the start of the load.

use std::ops::Range;
use std::time::Duration;

use r_harness::Outcome;

use super::schedule::Schedule;

/// A decision that takes longer counts as no decision. Only r-client's send queue can cause one.
pub const MAX_LATENCY: Duration = Duration::from_millis(500);

/// A call that starts later than this after it was due is off schedule. It is half of a round.
pub const MAX_START_DELAY: Duration = Duration::from_millis(10);

/// The calls of one tenant.
#[derive(Clone, Default)]
pub struct Timeline {
    /// The counts of each millisecond.
    slots: Vec<Slot>,
    /// The number of decisions with each latency in milliseconds.
    latency_counts: Vec<u64>,
    /// The grants that callers saw, by the index of the call's first bucket in the workload.
    pub grant_counts: Vec<u64>,
    pub scheduled_count: u64,
    /// Calls that started within [`MAX_START_DELAY`] of their due time.
    pub on_schedule_count: u64,
    /// Replies that the kernel dropped at the load's own sockets. It is 0 for r-client, whose
    /// sockets are part of what is tested.
    pub dropped_reply_count: u64,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    started_count: u64,
    /// The calls in `started_count` that got a decision.
    decided_count: u64,
    /// The decisions that arrived in this slot.
    arrived_count: u64,
}

impl Timeline {
    pub fn new(scheduled_count: u64, bucket_count: usize) -> Self {
        Self {
            scheduled_count,
            grant_counts: vec![0; bucket_count],
            ..Self::default()
        }
    }

    /// Records that the calls of `schedule` with `call_indexes` started at `now`.
    pub fn record_starts(&mut self, schedule: &Schedule, call_indexes: Range<u64>, now: Duration) {
        let overdue_end = schedule.count_due_calls(now.saturating_sub(MAX_START_DELAY));
        let first_on_schedule = overdue_end.clamp(call_indexes.start, call_indexes.end);
        self.on_schedule_count += call_indexes.end - first_on_schedule;
        get_entry(&mut self.slots, now).started_count += call_indexes.end - call_indexes.start;
    }

    /// Records the outcome of a call that ran for `period`.
    pub fn record_outcome(
        &mut self,
        period: Range<Duration>,
        bucket_index: usize,
        outcome: Outcome,
    ) {
        if outcome == Outcome::Failed {
            return;
        }
        self.grant_counts[bucket_index] += u64::from(outcome == Outcome::Granted);

        let latency = period.end - period.start;
        *get_entry(&mut self.latency_counts, latency) += 1;
        if latency <= MAX_LATENCY {
            get_entry(&mut self.slots, period.start).decided_count += 1;
            get_entry(&mut self.slots, period.end).arrived_count += 1;
        }
    }

    /// Returns the calls per second that started in `period`.
    pub fn compute_offered_rate(&self, period: Range<Duration>) -> f64 {
        let seconds = (period.end - period.start).as_secs_f64();
        self.sum_slots(&period, |slot| slot.started_count) / seconds
    }

    /// Returns the decisions per second that arrived in `period`.
    pub fn compute_goodput(&self, period: Range<Duration>) -> f64 {
        let seconds = (period.end - period.start).as_secs_f64();
        self.sum_slots(&period, |slot| slot.arrived_count) / seconds
    }

    /// Returns the fraction of the calls started in `period` that got a decision, or 0 without
    /// calls.
    pub fn compute_decided_fraction(&self, period: Range<Duration>) -> f64 {
        let started_count = self.sum_slots(&period, |slot| slot.started_count);
        self.sum_slots(&period, |slot| slot.decided_count) / started_count.max(1.0)
    }

    /// Returns a percentile of the decisions' latency, rounded up to a millisecond.
    pub fn find_latency_percentile_ms(&self, percent: u64) -> Option<usize> {
        let rank = (self.latency_counts.iter().sum::<u64>() * percent).div_ceil(100);
        let mut cumulative_count = 0;
        let index = self.latency_counts.iter().position(|count| {
            cumulative_count += count;
            cumulative_count >= rank
        })?;
        Some(index + 1)
    }

    fn sum_slots(&self, period: &Range<Duration>, get_count: fn(&Slot) -> u64) -> f64 {
        self.slots
            .iter()
            .take(period.end.as_millis() as usize)
            .skip(period.start.as_millis() as usize)
            .map(get_count)
            .sum::<u64>() as f64
    }
}

/// Returns the entry for the millisecond that contains `time`, extending `entries` if necessary.
fn get_entry<T: Clone + Default>(entries: &mut Vec<T>, time: Duration) -> &mut T {
    let index = time.as_millis() as usize;
    if index >= entries.len() {
        entries.resize(index + 1, T::default());
    }
    &mut entries[index]
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn overdue_calls_are_off_schedule() {
        let schedule = Schedule::with_constant_rate(ms(1000), 1000.0);
        let mut timeline = Timeline::new(schedule.call_count(), 1);

        timeline.record_starts(&schedule, 0..5, ms(5));
        assert_eq!(timeline.on_schedule_count, 5);
        timeline.record_starts(&schedule, 5..100, ms(260));
        assert_eq!(timeline.on_schedule_count, 5);
        timeline.record_starts(&schedule, 100..260, ms(260));
        assert_eq!(timeline.on_schedule_count, 15);
        assert_eq!(timeline.compute_offered_rate(ms(0)..ms(500)), 520.0);
    }

    #[test]
    fn slow_grant_counts_as_a_grant_but_not_as_a_decision() {
        let schedule = Schedule::with_constant_rate(ms(1000), 4.0);
        let mut timeline = Timeline::new(4, 1);
        timeline.record_starts(&schedule, 0..4, ms(990));

        timeline.record_outcome(ms(990)..ms(991), 0, Outcome::Refused);
        timeline.record_outcome(ms(990)..ms(1010), 0, Outcome::Granted);
        timeline.record_outcome(ms(990)..ms(1050), 0, Outcome::Failed);
        timeline.record_outcome(ms(990)..ms(1600), 0, Outcome::Granted);

        assert_eq!(timeline.grant_counts, [2]);
        assert_eq!(timeline.compute_decided_fraction(ms(0)..ms(1000)), 0.5);
        assert_eq!(timeline.compute_goodput(ms(0)..ms(1000)), 1.0);
        assert_eq!(timeline.compute_goodput(ms(1000)..ms(2000)), 1.0);
        assert_eq!(timeline.find_latency_percentile_ms(50), Some(21));
    }
}
