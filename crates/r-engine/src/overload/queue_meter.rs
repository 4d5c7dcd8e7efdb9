//! Summarizes the samples of one socket's queue, once per control interval.

use crate::time::LocalTime;

/// The state of a socket's queue, as of the next datagram that the worker will handle.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueSample {
    /// When that datagram arrived.
    pub arrived_at: LocalTime,
    /// Whether the worker is about to handle all that is queued. Any delay was then caused by
    /// scheduling and not by a backlog, so shedding would not reduce it.
    pub is_drained: bool,
    /// The number of packets that the socket queued before that datagram. It wraps around.
    pub received_packets: u32,
    /// The number of packets that the socket dropped before that datagram. It wraps around.
    pub dropped_packets: u32,
}

/// The queue during one control interval.
#[derive(Clone, Copy, Debug)]
pub struct QueueMeasurement {
    pub elapsed_us: f64,
    /// The time in which the interval's datagrams arrived, reduced by the share of packets that the
    /// kernel dropped. A count divided by this is an offered rate.
    pub arrival_span_us: f64,
    /// The share of packets that the kernel did not drop.
    pub delivered_share: f64,
    pub mean_delay_us: f64,
    pub min_delay_us: f64,
    pub was_drained: bool,
    /// Whether the interval ended early.
    pub is_partial: bool,
}

impl QueueMeasurement {
    /// Returns the rate at which the worker handled datagrams, divided by the offered rate.
    pub fn compute_progress(&self) -> f64 {
        self.arrival_span_us / self.elapsed_us
    }
}

#[derive(Default)]
pub struct QueueMeter(Option<Interval>);

/// The samples of one interval. The sample that ends an interval also starts the next.
struct Interval {
    started_at: LocalTime,
    first_sample: QueueSample,
    sample_count: u64,
    total_delay_us: u64,
    min_delay_us: u64,
    was_drained: bool,
}

impl QueueMeter {
    /// Adds `sample`. Returns a measurement if the current interval has lasted `interval_us`.
    ///
    /// Unless the worker `is_overloaded`, an interval also ends when the delay rises above
    /// `interval_us`. That aligns the intervals of all nodes, so that they start to shed together.
    #[inline]
    pub fn add_sample(
        &mut self,
        sample: QueueSample,
        now: LocalTime,
        interval_us: u64,
        is_overloaded: bool,
    ) -> Option<QueueMeasurement> {
        let interval = self.0.get_or_insert_with(|| Interval::new(sample, now));
        let delay_us = compute_delay_us(sample, now);
        interval.sample_count += 1;
        interval.total_delay_us += delay_us;
        interval.min_delay_us = interval.min_delay_us.min(delay_us);
        interval.was_drained |= sample.is_drained;

        let is_partial = now < interval.started_at + interval_us;
        let is_onset = interval.min_delay_us <= interval_us && delay_us > interval_us;
        if is_partial && (is_overloaded || !is_onset) {
            return None;
        }
        let finished = std::mem::replace(interval, Interval::new(sample, now));
        Some(finished.finish(sample, now, is_partial))
    }
}

impl Interval {
    fn new(first_sample: QueueSample, now: LocalTime) -> Self {
        Self {
            started_at: now,
            first_sample,
            sample_count: 0,
            total_delay_us: 0,
            min_delay_us: compute_delay_us(first_sample, now),
            was_drained: first_sample.is_drained,
        }
    }

    fn finish(self, last: QueueSample, now: LocalTime, is_partial: bool) -> QueueMeasurement {
        let first = self.first_sample;
        let received = f64::from(last.received_packets.wrapping_sub(first.received_packets)) + 1.0;
        let dropped = f64::from(last.dropped_packets.wrapping_sub(first.dropped_packets));
        let delivered_share = received / (received + dropped);
        let span_us = last.arrived_at.saturating_micros_since(first.arrived_at);

        QueueMeasurement {
            elapsed_us: (now - self.started_at) as f64,
            arrival_span_us: span_us.max(1) as f64 * delivered_share,
            delivered_share,
            mean_delay_us: self.total_delay_us as f64 / self.sample_count as f64,
            min_delay_us: self.min_delay_us as f64,
            was_drained: self.was_drained,
            is_partial,
        }
    }
}

#[inline]
fn compute_delay_us(sample: QueueSample, now: LocalTime) -> u64 {
    if sample.is_drained {
        0
    } else {
        now.saturating_micros_since(sample.arrived_at)
    }
}
