//! Selects the decisions that are counted, so that the cost per decision falls as the rate rises.
//!
//! Each tenant has two streams, its checks and its refusals, so that a high rate in one stream does
//! not make another less exact. In each period a stream's first events are all selected. After
//! that, a random number of events is skipped after each sample, and the next sample's weight
//! includes them.

use crate::time::LocalTime;

const PERIOD_US: u64 = 5_000_000;
/// The mean distance between samples grows by one after every this many events of a stream.
const MAX_EVENTS_PER_STEP: u32 = 8192;
/// That number is this divided by the number of busy streams, so that the cost does not multiply
/// with the number of tenants.
const WORKER_EVENTS_PER_STEP: u32 = 4 * MAX_EVENTS_PER_STEP;
/// A stream is exact up to this many events in a period, and is *busy* beyond them.
const MIN_EVENTS_PER_STEP: u32 = 32;
/// The cap on the mean distance. Of a million events, a bucket with 1% still has 78 samples.
const MAX_MEAN_DISTANCE: u32 = 128;

/// The number of decisions that a sample represents in each stream. It is 0 if that stream has not
/// selected it.
#[derive(Clone, Copy)]
pub struct Weights {
    pub checks: u64,
    pub refusals: u64,
}

#[derive(Clone, Copy, Default)]
struct Stream {
    /// The events of this period, up to the last sample.
    event_count: u32,
    /// The number of events between the last sample and the next.
    skip_count: u8,
    remaining_skips: u8,
}

/// One worker's sampling state. It is deterministic.
#[derive(Default)]
pub struct Sampler {
    /// The checks and the refusals of each tenant, by tenant index.
    streams: Vec<[Stream; 2]>,
    period_end: LocalTime,
    busy_stream_count: u32,
    random_state: u64,
}

impl Sampler {
    /// Counts one decision, and returns its weights if it is selected.
    #[inline]
    pub fn select_decision(
        &mut self,
        tenant_index: u16,
        is_refused: bool,
        now: LocalTime,
    ) -> Option<Weights> {
        if now < self.period_end
            && let Some([checks, refusals]) = self.streams.get_mut(usize::from(tenant_index))
            && checks.remaining_skips > 0
            && refusals.remaining_skips >= u8::from(is_refused)
        {
            checks.remaining_skips -= 1;
            refusals.remaining_skips -= u8::from(is_refused);
            return None;
        }
        Some(self.take_sample(tenant_index.into(), is_refused, now))
    }

    #[cold]
    fn take_sample(&mut self, tenant_index: usize, is_refused: bool, now: LocalTime) -> Weights {
        if now >= self.period_end {
            self.period_end = now + PERIOD_US;
            self.busy_stream_count = 0;
            self.streams.fill(Default::default());
        }
        if tenant_index >= self.streams.len() {
            self.streams.resize(tenant_index + 1, Default::default());
        }

        let [mut checks, mut refusals] = self.streams[tenant_index];
        let weights = Weights {
            checks: self.advance_stream(&mut checks),
            refusals: if is_refused {
                self.advance_stream(&mut refusals)
            } else {
                0
            },
        };
        self.streams[tenant_index] = [checks, refusals];
        weights
    }

    /// Counts one event of `stream`, and returns its weight.
    fn advance_stream(&mut self, stream: &mut Stream) -> u64 {
        if stream.remaining_skips > 0 {
            stream.remaining_skips -= 1;
            return 0;
        }

        let weight = u32::from(stream.skip_count) + 1;
        stream.event_count = stream.event_count.saturating_add(weight);
        self.busy_stream_count += u32::from(stream.event_count == MIN_EVENTS_PER_STEP);

        let events_per_step = (WORKER_EVENTS_PER_STEP / self.busy_stream_count.max(1))
            .clamp(MIN_EVENTS_PER_STEP, MAX_EVENTS_PER_STEP);
        let mean_skip_count = (stream.event_count / events_per_step).min(MAX_MEAN_DISTANCE - 1);
        // A fixed distance could stay in phase with periodic traffic, and miss a bucket entirely.
        stream.skip_count = self.generate_below(2 * mean_skip_count + 1) as u8;
        stream.remaining_skips = stream.skip_count;
        weight.into()
    }

    /// Returns a uniform value in `0..bound`, from the high bits of Knuth's 64-bit linear
    /// congruential generator.
    fn generate_below(&mut self, bound: u32) -> u64 {
        self.random_state = self
            .random_state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        ((self.random_state >> u32::BITS) * u64::from(bound)) >> u32::BITS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the number of samples and the sum of their check weights, for 2 million grants that
    /// are spread evenly over `tenant_count` tenants.
    fn sample_grants(tenant_count: u32) -> (usize, u64) {
        let mut sampler = Sampler::default();
        let now = LocalTime::from_micros(1);
        let weights: Vec<u64> = (0..2_000_000)
            .filter_map(|index| sampler.select_decision((index % tenant_count) as u16, false, now))
            .map(|weights| weights.checks)
            .collect();
        (weights.len(), weights.iter().sum())
    }

    #[test]
    fn few_decisions_are_selected_and_their_weights_add_up() {
        for (tenant_count, max_sample_count) in [(1, 60_000), (100, 200_000)] {
            let (sample_count, total_weight) = sample_grants(tenant_count);
            assert!(sample_count < max_sample_count, "{sample_count} samples");
            assert!(
                (1_980_000..=2_000_000).contains(&total_weight),
                "{total_weight}"
            );
        }
    }
}
