//! The samples of one latency tracker, whose latency is the minimum of its newest samples.

use std::collections::VecDeque;

use r_wire::Tracker;

use crate::time::LocalTime;

/// The cap on a tracker's `max_samples`.
pub const MAX_SAMPLES: usize = 1024;

/// One sample, as a tracker stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StoredSample {
    pub sampled_at: LocalTime,
    /// The minimum latency of this sample and all newer ones. A query always covers the newest
    /// samples, so the sample's own latency is not needed.
    pub suffix_min_ms: u32,
}

/// The recent samples of one tracker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SampleHistory {
    /// Ordered from oldest to newest.
    pub samples: VecDeque<StoredSample>,
    /// The TTL in the latest report.
    pub ttl_ms: u32,
}

impl SampleHistory {
    /// Inserts a sample in time order and drops the oldest samples beyond the tracker's maximum.
    /// Unless `may_grow` is set, the buffer's current capacity is also a maximum.
    pub fn add_sample(
        &mut self,
        tracker: &Tracker,
        sampled_at: LocalTime,
        observed_ms: u32,
        may_grow: bool,
    ) {
        self.ttl_ms = tracker.ttl_ms;

        // A sample is normally the newest. One that is imported from a peer may not be.
        let newer_count = self
            .samples
            .iter()
            .rev()
            .take_while(|sample| sample.sampled_at > sampled_at)
            .count();
        let index = self.samples.len() - newer_count;

        let suffix_min_ms = self
            .samples
            .get(index)
            .map_or(observed_ms, |next| next.suffix_min_ms.min(observed_ms));
        for older in self.samples.range_mut(..index).rev() {
            if older.suffix_min_ms <= suffix_min_ms {
                break;
            }
            older.suffix_min_ms = suffix_min_ms;
        }

        let capacity = if may_grow {
            MAX_SAMPLES
        } else {
            self.samples.capacity().max(1)
        };
        let max_len = get_capped_max_samples(tracker).min(capacity);
        let excess_count = (self.samples.len() + 1).saturating_sub(max_len);
        // Removing before inserting keeps a full buffer from doubling.
        if let Some(index) = index.checked_sub(excess_count) {
            self.samples.drain(..excess_count);
            let sample = StoredSample {
                sampled_at,
                suffix_min_ms,
            };
            self.samples.insert(index, sample);
        } else {
            // The new sample is itself among the oldest.
            self.samples.drain(..excess_count - 1);
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.samples.capacity() * size_of::<StoredSample>()
    }

    /// Returns the minimum latency of the newest `tracker.max_samples` live samples, or 0 if there
    /// are fewer than `tracker.min_samples`.
    pub fn latency_ms(&self, tracker: &Tracker, now: LocalTime) -> u32 {
        let max_samples = get_capped_max_samples(tracker);
        let min_samples = (tracker.min_samples as usize).min(max_samples).max(1);
        let sample_count = self.count_live(tracker.ttl_ms, now).min(max_samples);

        if sample_count < min_samples {
            0
        } else {
            self.samples[self.samples.len() - sample_count].suffix_min_ms
        }
    }

    /// Returns when the newest sample expires, or [`LocalTime::ZERO`] if there is none.
    pub fn expires_at(&self) -> LocalTime {
        self.samples.back().map_or(LocalTime::ZERO, |newest| {
            newest.sampled_at + u64::from(self.ttl_ms) * 1000
        })
    }

    /// Keeps whichever history has more live samples, or on a tie the one that expires later.
    /// Samples have no IDs, so a union would count most of them twice.
    pub fn merge(&mut self, other: Self, now: LocalTime) {
        if other.merge_priority(now) > self.merge_priority(now) {
            *self = other;
        }
    }

    /// Returns the sort key for [`merge`](Self::merge). It ends with the whole history, so that all
    /// nodes break a tie in the same way.
    fn merge_priority(&self, now: LocalTime) -> (usize, LocalTime, u32, &VecDeque<StoredSample>) {
        let live_count = self.count_live(self.ttl_ms, now);
        (live_count, self.expires_at(), self.ttl_ms, &self.samples)
    }

    /// Counts the samples that are younger than `ttl_ms`.
    fn count_live(&self, ttl_ms: u32, now: LocalTime) -> usize {
        let ttl_us = u64::from(ttl_ms) * 1000;
        let is_expired = |sample: &StoredSample| sample.sampled_at + ttl_us <= now;

        if self.samples.front().is_some_and(is_expired) {
            self.samples.len() - self.samples.partition_point(is_expired)
        } else {
            self.samples.len()
        }
    }
}

fn get_capped_max_samples(tracker: &Tracker) -> usize {
    (tracker.max_samples as usize).min(MAX_SAMPLES)
}
