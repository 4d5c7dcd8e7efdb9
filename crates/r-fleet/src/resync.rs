//! Schedules the resync that follows a state merge.
//!
//! A state merge changes a node's counts but not its digests. Afterwards two nodes can apply the
//! same operations to different counts, so equal digests no longer imply equal counts. A *resync*
//! removes the difference: each node merges the buckets that recently changed on the other.
//!
//! A link learns of merges from both nodes' [`MergeCounters`](crate::message::MergeCounters), and
//! debounces them. All times are those of the peer's summaries.

use r_engine::{Digests, PeerTime};

/// A resync is due when neither node has merged for this long. The delay lets both nodes first
/// fetch the operations that they lack.
pub const DEBOUNCE_US: u64 = 1_500_000;

/// While merges continue, a resync is due at this interval.
const MAX_DELAY_US: u64 = 5_000_000;

/// A resync that is scheduled and has not run yet.
#[derive(Clone, Copy)]
pub struct PendingResync {
    /// The resync fetches the peer's buckets that changed since this time. The other buckets have
    /// no higher counts on the peer than on this node.
    pub changed_since: PeerTime,
    /// Whether a gap merge, and not only an earlier resync, made this resync necessary.
    pub follows_gap_merge: bool,
    /// The start of the `MAX_DELAY_US` timer.
    scheduled_at: PeerTime,
    /// The start of the `DEBOUNCE_US` timer.
    last_merge_at: PeerTime,
}

impl PendingResync {
    /// Schedules a resync with a peer whose operations this node has up to `complete_until`.
    pub fn new(complete_until: PeerTime, now: PeerTime) -> Self {
        Self {
            // A merge imports dedup entries, which can have made this node skip operations up to
            // `RETENTION_US` old as duplicates.
            changed_since: complete_until.saturating_sub(Digests::RETENTION_US),
            follows_gap_merge: false,
            scheduled_at: now,
            last_merge_at: now,
        }
    }

    /// Restarts the debounce timer, because either node has merged since the previous summary.
    pub fn record_merge(&mut self, is_gap_merge: bool, now: PeerTime) {
        self.last_merge_at = now;
        self.follows_gap_merge |= is_gap_merge;
    }

    /// Restarts both timers, after an interval in which the link could not fetch operations.
    pub fn restart_timers(&mut self, now: PeerTime) {
        self.scheduled_at = now;
        self.last_merge_at = now;
    }

    /// Whether either timer has expired.
    pub fn is_due(&self, now: PeerTime) -> bool {
        self.is_debounced(now) || now.saturating_micros_since(self.scheduled_at) >= MAX_DELAY_US
    }

    /// Returns the resync that remains pending if this one runs at `now`. There is one only if
    /// this one runs before merges have stopped.
    pub fn schedule_next(&self, complete_until: PeerTime, now: PeerTime) -> Option<Self> {
        (!self.is_debounced(now)).then(|| Self {
            follows_gap_merge: self.follows_gap_merge,
            ..Self::new(complete_until, now)
        })
    }

    fn is_debounced(&self, now: PeerTime) -> bool {
        now.saturating_micros_since(self.last_merge_at) >= DEBOUNCE_US
    }
}
