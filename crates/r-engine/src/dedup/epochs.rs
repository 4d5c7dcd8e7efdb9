//! Replay protection across wall clock steps and clock skew between peers.
//!
//! A dedup entry expires when its timestamp is stale according to the wall clock under which it was
//! created. If that clock is then set back, or belongs to a peer whose clock is ahead of this
//! node's, a duplicate has a fresh timestamp but no entry. Each wall clock setting is therefore
//! recorded as an *epoch*, and a timestamp is rejected if its entry may have expired under any
//! epoch.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use parking_lot::RwLock;

use crate::time::{LocalTime, Now};

/// Wall clock settings that differ by at most this much belong to the same epoch.
const SAME_EPOCH_TOLERANCE_MS: u64 = 100;
/// `max_timestamp_ms` is set this far ahead of an accepted timestamp, so that workers rarely have
/// to update it.
const TIMESTAMP_MARGIN_MS: u64 = 250;
/// Beyond this many epochs, the least recently updated one is dropped.
const MAX_EPOCHS: usize = 32;

/// One setting of a wall clock, local or a peer's, under which requests were accepted.
#[derive(Clone, Copy)]
pub struct ClockEpoch {
    /// That wall clock minus this node's monotonic clock.
    pub wall_offset_ms: i64,
    /// An upper bound of the timestamps that were accepted.
    pub max_timestamp_ms: u64,
}

/// The recent epochs of this node and of the nodes whose state it has imported.
pub struct ClockEpochs {
    /// Ordered from most to least recently updated.
    epochs: RwLock<VecDeque<ClockEpoch>>,
    // The atomics let the packet path avoid the lock. The first two mirror this node's current
    // epoch.
    current_wall_offset_ms: AtomicI64,
    current_max_timestamp_ms: AtomicU64,
    /// The largest `wall_offset_ms` in `epochs`.
    max_wall_offset_ms: AtomicI64,
    /// How long after its timestamp a dedup entry is guaranteed to exist.
    retention_ms: u64,
}

impl ClockEpochs {
    pub fn new(retention_ms: u64) -> Self {
        Self {
            epochs: RwLock::default(),
            current_wall_offset_ms: AtomicI64::new(0),
            current_max_timestamp_ms: AtomicU64::new(0),
            max_wall_offset_ms: AtomicI64::new(i64::MIN),
            retention_ms,
        }
    }

    /// Records that a request with `timestamp_ms` is accepted under the current wall clock
    /// setting.
    #[inline]
    pub fn record_timestamp(&self, timestamp_ms: u64, now: Now) {
        let wall_offset_ms = compute_wall_offset_ms(now.unix_ms, now.monotonic);
        if timestamp_ms > self.current_max_timestamp_ms.load(Relaxed)
            || !is_same_epoch(wall_offset_ms, self.current_wall_offset_ms.load(Relaxed))
        {
            let max_timestamp_ms = timestamp_ms + TIMESTAMP_MARGIN_MS;
            self.merge_epoch(ClockEpoch {
                wall_offset_ms,
                max_timestamp_ms,
            });
            self.current_wall_offset_ms.store(wall_offset_ms, Relaxed);
            self.current_max_timestamp_ms
                .store(max_timestamp_ms, Relaxed);
        }
    }

    /// Adds `epoch`, or extends the existing epoch that has about the same offset.
    #[cold]
    pub fn merge_epoch(&self, mut epoch: ClockEpoch) {
        let mut epochs = self.epochs.write();
        let existing = epochs
            .iter()
            .position(|other| is_same_epoch(other.wall_offset_ms, epoch.wall_offset_ms))
            .and_then(|index| epochs.remove(index));
        if let Some(existing) = existing {
            epoch.wall_offset_ms = existing.wall_offset_ms;
            epoch.max_timestamp_ms = epoch.max_timestamp_ms.max(existing.max_timestamp_ms);
        }
        epochs.push_front(epoch);
        epochs.truncate(MAX_EPOCHS);

        let max_offset_ms = epochs.iter().map(|epoch| epoch.wall_offset_ms).max();
        self.max_wall_offset_ms
            .store(max_offset_ms.unwrap_or(i64::MIN), Relaxed);
    }

    /// Returns the epochs, from most to least recently updated.
    pub fn to_vec(&self) -> Vec<ClockEpoch> {
        self.epochs.read().iter().copied().collect()
    }

    /// Returns an exclusive upper bound of the timestamps that were accepted in any epoch.
    pub fn get_end_timestamp_ms(&self) -> u64 {
        let epochs = self.epochs.read();
        let max_timestamps_ms = epochs.iter().map(|epoch| epoch.max_timestamp_ms);
        max_timestamps_ms.max().unwrap_or(0).saturating_add(1)
    }

    /// Returns whether a dedup entry for `timestamp_ms` may have expired under any epoch.
    ///
    /// An epoch that would also reject `min_exempt_timestamp_ms` is ignored. Its clock was so far
    /// ahead that its requests cannot be distinguished from new requests of clients whose clocks
    /// were set back along with it.
    #[inline]
    pub fn may_have_expired(
        &self,
        timestamp_ms: u64,
        min_exempt_timestamp_ms: u64,
        now: LocalTime,
    ) -> bool {
        timestamp_ms < min_exempt_timestamp_ms
            && timestamp_ms <= self.latest_expired_ms(self.max_wall_offset_ms.load(Relaxed), now)
            && self.epochs.read().iter().any(|epoch| {
                let latest_expired_ms = self
                    .latest_expired_ms(epoch.wall_offset_ms, now)
                    .min(epoch.max_timestamp_ms);
                (timestamp_ms..min_exempt_timestamp_ms).contains(&latest_expired_ms)
            })
    }

    /// Returns the latest timestamp whose entry may have expired under a wall clock with this
    /// offset.
    #[inline]
    fn latest_expired_ms(&self, wall_offset_ms: i64, now: LocalTime) -> u64 {
        read_wall_clock_ms(wall_offset_ms, now).saturating_sub(self.retention_ms)
    }
}

/// Returns the offset of a wall clock that reads `unix_ms` at `time`.
#[inline]
pub fn compute_wall_offset_ms(unix_ms: u64, time: LocalTime) -> i64 {
    unix_ms.wrapping_sub(time.as_micros() / 1000).cast_signed()
}

/// Returns what a wall clock with `wall_offset_ms` reads at `time`.
#[inline]
pub fn read_wall_clock_ms(wall_offset_ms: i64, time: LocalTime) -> u64 {
    (time.as_micros() / 1000).saturating_add_signed(wall_offset_ms)
}

#[inline]
fn is_same_epoch(wall_offset_ms: i64, other_offset_ms: i64) -> bool {
    wall_offset_ms.abs_diff(other_offset_ms) <= SAME_EPOCH_TOLERANCE_MS
}
