//! Naive reference models of a bucket and a tracker. Times are microseconds of uptime.

use std::ops::RangeInclusive;

use r_wire::{RequestId, Resource, Tracker};

struct Grant {
    granted_at_us: u64,
    tokens: u32,
    /// The request's ID, if the grant is refundable.
    refundable_id: Option<RequestId>,
    refunded_tokens: u32,
}

/// A bucket as an exact log of its grants.
pub struct BucketModel {
    pub resource: Resource,
    grants: Vec<Grant>,
}

impl BucketModel {
    pub fn new(resource: Resource) -> Self {
        Self {
            resource,
            grants: Vec::new(),
        }
    }

    /// Returns the used-token counts that the engine may report: from that of an exact window, to
    /// that of a window in which every token expires as late as the granularity allows.
    pub fn allowed_used_tokens(&self, now_us: u64) -> RangeInclusive<u32> {
        let window_us = self.window_us();
        let max_delay_us = if self.resource.limit <= 64 {
            0
        } else {
            window_us / 64
        };
        self.sum_recent(window_us, now_us)..=self.sum_recent(window_us + max_delay_us, now_us)
    }

    pub fn add_grant(&mut self, now_us: u64, tokens: u32, refundable_id: Option<RequestId>) {
        self.grants.push(Grant {
            granted_at_us: now_us,
            tokens,
            refundable_id,
            refunded_tokens: 0,
        });
    }

    /// Raises the grant's cumulative refund to `total_tokens`, and returns the tokens freed.
    pub fn apply_refund(&mut self, grant_id: RequestId, total_tokens: u32, now_us: u64) -> u32 {
        let window_us = self.window_us();
        let Some(grant) = self.grants.iter_mut().find(|grant| {
            grant.refundable_id == Some(grant_id) && now_us < grant.granted_at_us + window_us
        }) else {
            return 0;
        };

        let freed_tokens = total_tokens
            .min(grant.tokens)
            .saturating_sub(grant.refunded_tokens);
        grant.refunded_tokens += freed_tokens;
        freed_tokens
    }

    pub fn apply_reset(&mut self) {
        self.grants.clear();
    }

    /// Sums the unrefunded tokens that were granted less than `span_us` ago.
    fn sum_recent(&self, span_us: u64, now_us: u64) -> u32 {
        self.grants
            .iter()
            .filter(|grant| now_us < grant.granted_at_us + span_us)
            .map(|grant| grant.tokens - grant.refunded_tokens)
            .sum()
    }

    fn window_us(&self) -> u64 {
        u64::from(self.resource.window) * 1000
    }
}

/// A tracker as a list of all its samples.
pub struct TrackerModel {
    tracker: Tracker,
    /// The time and the latency in milliseconds of each sample, oldest first.
    samples: Vec<(u64, u32)>,
}

impl TrackerModel {
    pub fn new(tracker: Tracker) -> Self {
        Self {
            tracker,
            samples: Vec::new(),
        }
    }

    pub fn add_sample(&mut self, now_us: u64, observed_ms: u32) {
        self.samples.push((now_us, observed_ms));
    }

    pub fn latency_ms(&self, now_us: u64) -> u32 {
        let ttl_us = u64::from(self.tracker.ttl_ms) * 1000;
        let latencies_ms: Vec<u32> = self
            .samples
            .iter()
            .rev()
            .take(self.tracker.max_samples as usize)
            .filter(|(sampled_at_us, _)| now_us - sampled_at_us < ttl_us)
            .map(|&(_, observed_ms)| observed_ms)
            .collect();

        let min_samples = self.tracker.min_samples.min(self.tracker.max_samples);
        if latencies_ms.len() < min_samples as usize {
            return 0;
        }
        latencies_ms.into_iter().min().unwrap_or(0)
    }
}
