//! Digests: checksums that let two nodes detect that they have received different requests.

use std::collections::BTreeMap;

use crate::time::LocalTime;

/// The length of a generation.
const GENERATION_MS: u64 = 256;
/// A generation is *settled* once no request has been added to it for this long. By then a client
/// with the default policy has sent all retransmissions, so a mismatch means a missed request.
const SETTLE_DELAY_US: u64 = 150_000;

/// A checksum of the requests that a node has received in one generation.
///
/// A *generation* is a 256 ms range of request timestamps, so every node assigns a datagram to the
/// same one. `T` is [`LocalTime`] for this node's digests and [`PeerTime`](crate::PeerTime) for a
/// peer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest<T> {
    /// The requests' timestamp divided by the length of a generation.
    pub generation: u64,
    /// The wrapping sum of the requests' fingerprints.
    pub sum: u64,
    /// When the node received the first of the requests.
    pub first_seen_at: T,
}

/// This node's recent digests, for a peer to compare with its own.
///
/// A generation is *settled* once no request has been added to it for 150 ms. Only settled
/// generations are compared.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    /// The digests of the generations that settled after the requested time.
    pub settled: Vec<Digest<LocalTime>>,
    /// Every request in `settled` was received at or before this time.
    pub settled_until: LocalTime,
    /// Every request in an unsettled generation was received at or after this time.
    pub unsettled_since: LocalTime,
}

impl Digests {
    /// How long a generation's digest stays available after it has settled.
    pub const RETENTION_US: u64 = 8_000_000;

    /// Selects the digests in `totals` that settled after `since`.
    pub(crate) fn from_totals(
        totals: impl Iterator<Item = TimedDigest>,
        since: LocalTime,
        now: LocalTime,
    ) -> Self {
        let mut digests = Self {
            settled: Vec::new(),
            settled_until: now - SETTLE_DELAY_US,
            unsettled_since: now,
        };
        for TimedDigest { digest, updated_at } in totals {
            if updated_at > digests.settled_until {
                digests.unsettled_since = digests.unsettled_since.min(digest.first_seen_at);
            } else if updated_at + SETTLE_DELAY_US > since {
                digests.settled.push(digest);
            }
        }
        digests
    }
}

/// A digest and the time of its last update.
#[derive(Clone, Copy, Default)]
pub struct TimedDigest {
    pub digest: Digest<LocalTime>,
    /// [`LocalTime::ZERO`] in an unused slot of a [`DigestRing`].
    updated_at: LocalTime,
}

impl TimedDigest {
    #[inline]
    fn is_unused(&self) -> bool {
        self.updated_at == LocalTime::ZERO
    }
}

/// One worker's digests, in a ring buffer that is indexed by generation.
pub struct DigestRing(Box<[TimedDigest]>);

impl DigestRing {
    /// Creates a ring that can hold the generations of any timestamp range of length `span_ms`.
    pub fn new(span_ms: u64) -> Self {
        let slot_count = (span_ms / GENERATION_MS + 2).next_power_of_two();
        Self(vec![TimedDigest::default(); slot_count as usize].into())
    }

    /// Adds a request to its generation's digest, overwriting any other generation in that slot.
    #[inline]
    pub fn add_request(&mut self, timestamp_ms: u64, fingerprint: u64, now: LocalTime) {
        let generation = timestamp_ms / GENERATION_MS;
        let slot = &mut self.0[generation as usize & (self.0.len() - 1)];
        if slot.digest.generation != generation || slot.is_unused() {
            slot.digest = Digest {
                generation,
                sum: 0,
                first_seen_at: now,
            };
        }

        slot.digest.sum = slot.digest.sum.wrapping_add(fingerprint);
        slot.updated_at = now;
    }

    /// Returns the oldest generation that had not settled by `since`, or `u64::MAX` if there is
    /// none.
    pub fn find_oldest_unsettled_generation(&self, since: LocalTime) -> u64 {
        self.0
            .iter()
            .filter(|slot| slot.updated_at > since.saturating_sub(SETTLE_DELAY_US))
            .map(|slot| slot.digest.generation)
            .min()
            .unwrap_or(u64::MAX)
    }

    /// Adds the digests of `oldest_generation` and all later generations to `totals`.
    pub fn add_to(&self, totals: &mut BTreeMap<u64, TimedDigest>, oldest_generation: u64) {
        for slot in &self.0 {
            let digest = slot.digest;
            if digest.generation < oldest_generation || slot.is_unused() {
                continue;
            }

            totals
                .entry(digest.generation)
                .and_modify(|total| {
                    total.digest.sum = total.digest.sum.wrapping_add(digest.sum);
                    total.digest.first_seen_at =
                        total.digest.first_seen_at.min(digest.first_seen_at);
                    total.updated_at = total.updated_at.max(slot.updated_at);
                })
                .or_insert(*slot);
        }
    }
}
