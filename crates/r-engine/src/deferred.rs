//! The requests that a cold node has received once, and has not decided.
//!
//! A cold node may lack counts that its peers have, so its reply must not win. It decides a request
//! only when the client replays it, which shows that the first round had no reply. Until then the
//! request has no dedup entry and no digest entry, so repair still fetches a peer's grant of it.

use std::cmp::Ordering;
use std::sync::OnceLock;

use parking_lot::Mutex;
use r_wire::compute_min_replay_delay_ms;

use crate::time::LocalTime;

/// The table has 32,768 entries in about 800 KiB. At 100,000 requests a second, about one in ten
/// million is evicted within a 20 ms round, and its replay is then deferred too.
const SET_COUNT: usize = 1 << 12;
const ENTRIES_PER_SET: usize = 8;

/// One datagram of a request.
#[derive(Clone, Copy, Default)]
pub struct Transmission {
    pub fingerprint: u64,
    pub timestamp_ms: u64,
    pub arrived_at: LocalTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransmissionKind {
    /// The first datagram of a request, or a duplicate that is too early to be a replay.
    FirstRound,
    /// Sent after a round. The official clients' completions can be of this kind too.
    Replay,
    /// Marked by the client as a duplicate of a request that another server has decided.
    Completion,
}

/// A set-associative table that all workers share, because a replay may come from another port. It
/// is allocated at the first request.
#[derive(Default)]
pub struct DeferredRequests(OnceLock<Box<[Mutex<EntrySet>]>>);

#[derive(Default)]
struct EntrySet {
    entries: [Transmission; ENTRIES_PER_SET],
    oldest_index: usize,
}

impl DeferredRequests {
    /// Compares `transmission` with the first one of its request, or stores it as the first.
    pub fn record_transmission(
        &self,
        transmission: Transmission,
        dedup_ttl_ms: u32,
    ) -> TransmissionKind {
        let sets = self
            .0
            .get_or_init(|| (0..SET_COUNT).map(|_| Mutex::default()).collect());
        let set = &mut *sets[transmission.fingerprint as usize % SET_COUNT].lock();

        let mut entries = set.entries.iter();
        if let Some(first) = entries.find(|entry| entry.fingerprint == transmission.fingerprint) {
            return classify_duplicate(first, &transmission, dedup_ttl_ms);
        }
        set.entries[set.oldest_index] = transmission;
        set.oldest_index = (set.oldest_index + 1) % ENTRIES_PER_SET;
        TransmissionKind::FirstRound
    }
}

/// Measures the delay by the client's timestamps if they differ, and otherwise by arrival times.
fn classify_duplicate(
    first: &Transmission,
    duplicate: &Transmission,
    dedup_ttl_ms: u32,
) -> TransmissionKind {
    let delay_ms = match duplicate.timestamp_ms.cmp(&first.timestamp_ms) {
        Ordering::Less => return TransmissionKind::Completion,
        Ordering::Equal => {
            duplicate
                .arrived_at
                .saturating_micros_since(first.arrived_at)
                / 1000
        }
        Ordering::Greater => duplicate.timestamp_ms - first.timestamp_ms,
    };
    if delay_ms >= compute_min_replay_delay_ms(dedup_ttl_ms) {
        TransmissionKind::Replay
    } else {
        TransmissionKind::FirstRound
    }
}
