//! Selects a bounded number of events in each interval, without a lock.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// A steady rate gives from this many samples in an interval to twice as many, after which the
/// probability halves. A bucket with 1% of the events thus has at least about 20 samples.
const SAMPLES_PER_LEVEL: u64 = 2048;
const MAX_LEVEL: u32 = 31;

#[derive(Default)]
pub(super) struct Sampler {
    /// An event is selected with probability `2^-level`.
    level: AtomicU32,
    /// The samples of this interval. An event that is not selected writes nothing.
    sample_count: AtomicU64,
    /// The sum of their weights, which estimates the number of events.
    total_weight: AtomicU64,
}

impl Sampler {
    /// If this event is selected, returns the number of events that it represents.
    #[inline]
    pub fn sample_event(&self) -> Option<u64> {
        let level = self.level.load(Relaxed);
        if level > 0 && rand::random::<u32>().trailing_zeros() < level {
            return None;
        }

        let weight = 1 << level;
        self.total_weight.fetch_add(weight, Relaxed);
        if (self.sample_count.fetch_add(1, Relaxed) + 1).is_multiple_of(2 * SAMPLES_PER_LEVEL) {
            self.level.store((level + 1).min(MAX_LEVEL), Relaxed);
        }
        Some(weight)
    }

    /// Starts an interval at the probability that suits the previous one. Returns whether that had
    /// any sample.
    pub fn start_interval(&self) -> bool {
        let event_count = self.total_weight.swap(0, Relaxed);
        let level = (event_count / SAMPLES_PER_LEVEL).max(1).ilog2();
        self.level.store(level.min(MAX_LEVEL), Relaxed);
        self.sample_count.swap(0, Relaxed) > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_samples_estimate_many_events_and_an_idle_interval_restores_full_sampling() {
        let sampler = Sampler::default();
        for max_sample_count in [40_000, 5000] {
            let weights: Vec<_> = (0..1_000_000)
                .filter_map(|_| sampler.sample_event())
                .collect();
            assert!(weights.len() < max_sample_count, "{}", weights.len());
            assert!(weights.iter().sum::<u64>().abs_diff(1_000_000) < 150_000);
            assert!(sampler.start_interval());
        }

        assert!(!sampler.start_interval());
        assert!((0..1000).all(|_| sampler.sample_event() == Some(1)));
    }
}
