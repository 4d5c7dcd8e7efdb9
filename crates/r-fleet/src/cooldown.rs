//! Limits the share of time that a serving node spends on state merges from one peer.
//!
//! Under heavy load, a merge can be overrun, which makes another necessary. The cooldown keeps
//! them from running back to back. Under overload, the repair budget limits them further.

use r_engine::LocalTime;

/// The cooldown is this many times as long as the import that precedes it.
const COOLDOWN_FACTOR: u64 = 4;

/// A chunk adds at most this to the import time, plus a microsecond per `MIN_BYTES_PER_US`. A
/// longer interval between two chunks is due to other threads or a slow network, not to work.
const MAX_CHUNK_OVERHEAD_US: u64 = 100;

/// Merges of a million buckets ran at roughly this rate per microsecond of both nodes' CPU time.
const MIN_BYTES_PER_US: u64 = 100;

/// Measures the import time of each exchange, and holds the resulting cooldown.
#[derive(Default)]
pub struct MergeCooldown {
    last_response_at: LocalTime,
    /// The import time of the current exchange, estimated from the intervals between chunks.
    import_us: u64,
    ends_at: LocalTime,
}

impl MergeCooldown {
    /// Starts to measure an exchange whose summary arrived at `now`.
    pub fn start_measurement(&mut self, now: LocalTime) {
        self.last_response_at = now;
        self.import_us = 0;
    }

    pub fn record_chunk(&mut self, chunk_bytes: usize, now: LocalTime) {
        let interval_us = now.saturating_micros_since(self.last_response_at);
        let max_work_us = MAX_CHUNK_OVERHEAD_US + chunk_bytes as u64 / MIN_BYTES_PER_US;
        self.import_us += interval_us.min(max_work_us);
        self.last_response_at = now;
    }

    /// Starts the cooldown for a state merge that completed at `now`.
    pub fn start(&mut self, now: LocalTime) {
        self.ends_at = now + COOLDOWN_FACTOR * self.import_us;
    }

    pub fn is_over(&self, now: LocalTime) -> bool {
        now >= self.ends_at
    }

    pub fn remaining_us(&self, now: LocalTime) -> u64 {
        self.ends_at.saturating_micros_since(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_chunks_does_not_extend_the_cooldown() {
        let [slow_us, slower_us] = [5000, 15_000].map(|interval_us| {
            let mut cooldown = MergeCooldown::default();
            let mut now = LocalTime::ZERO;
            cooldown.start_measurement(now);
            for _ in 0..1000 {
                now += interval_us;
                cooldown.record_chunk(32 << 10, now);
            }
            cooldown.start(now);
            cooldown.remaining_us(now)
        });

        assert_eq!(slow_us, slower_us);
        assert!((1_000_000..2_000_000).contains(&slow_us));
    }
}
