//! Records how far this node is synchronized with one incarnation of a peer.

use r_engine::PeerTime;

use crate::message::{MergeCounters, Summary};
use crate::resync::{self, PendingResync};

/// A longer interval between two processed summaries means that heartbeats were missed.
const MAX_SUMMARY_INTERVAL_US: u64 = resync::DEBOUNCE_US / 2;

/// The replication progress from one incarnation of a peer, on that peer's clock.
///
/// A link replaces its cursor only after it has fetched everything that a summary showed to be
/// missing.
#[derive(Clone, Copy)]
pub struct SyncCursor {
    /// The time of the last summary that was processed completely.
    pub last_summary_at: PeerTime,
    /// This node has every operation that the peer logged before this time.
    pub complete_until: PeerTime,
    /// A state merge has changed this node and has not completed.
    ///
    /// The peer sends its dedup cache before its buckets, so this node may have dedup entries for
    /// requests whose tokens it lacks. Fetched operations would be skipped as duplicates, so only
    /// another state merge can repair that.
    pub has_partial_merge: bool,
    /// The time of the summary that preceded the last complete state merge.
    pub merged_at: PeerTime,
    pub pending_resync: Option<PendingResync>,
    /// The peer's counters in that summary.
    peer_counters: MergeCounters,
    /// This node's counters when it received that summary.
    local_counters: MergeCounters,
}

impl SyncCursor {
    /// Returns the cursor that follows `previous` once `summary` has been processed completely.
    /// It has a pending resync if `previous` has one, or if either node has merged since.
    pub fn from_summary(
        summary: &Summary,
        local_counters: MergeCounters,
        previous: Option<Self>,
    ) -> Self {
        let now = summary.created_at;
        let mut pending_resync = previous.and_then(|cursor| cursor.pending_resync);

        let counters = [summary.merge_counters, local_counters];
        let previous_counters = previous
            .map(|cursor| [cursor.peer_counters, cursor.local_counters])
            .unwrap_or_default();
        if counters != previous_counters {
            let is_gap_merge = counters.map(|node| node.gap_merges)
                != previous_counters.map(|node| node.gap_merges);
            let complete_until = previous.map_or(now, |cursor| cursor.complete_until);
            pending_resync
                .get_or_insert(PendingResync::new(complete_until, now))
                .record_merge(is_gap_merge, now);
        }

        // The debounce delay is for fetching operations, so missed heartbeats do not count for it.
        if let Some(resync) = &mut pending_resync
            && let Some(previous) = previous
            && now.saturating_micros_since(previous.last_summary_at) > MAX_SUMMARY_INTERVAL_US
        {
            resync.restart_timers(now);
        }

        Self {
            last_summary_at: now,
            complete_until: summary.unsettled_since,
            has_partial_merge: false,
            merged_at: previous.map_or(PeerTime::ZERO, |cursor| cursor.merged_at),
            pending_resync,
            peer_counters: summary.merge_counters,
            local_counters,
        }
    }
}
