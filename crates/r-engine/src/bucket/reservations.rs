//! A bucket's reservations and leases, indexed by grant ID and by expiry time.

use std::collections::VecDeque;

use r_wire::RequestId;

use super::reservation::Reservation;
use super::reservation_map::ReservationMap;
use super::window::WindowEntry;
use crate::time::LocalTime;

/// The cap on the reported total, so that adding a bucket's window entries cannot overflow.
const MAX_TOTAL_TOKENS: u128 = 1 << 62;

/// The unexpired tokens of one reservation that expire at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ReservedTokens {
    expires_at: LocalTime,
    grant_id: RequestId,
    tokens: u64,
}

/// The reservations of one bucket.
#[derive(Clone, Debug, Default)]
pub struct Reservations {
    by_id: ReservationMap,
    /// Ordered by expiry time and then by ID. No item has zero tokens.
    by_expiry: VecDeque<ReservedTokens>,
    total_tokens: u128,
    finished_count: usize,
    lease_count: usize,
    /// Tokens that expire at or before this time are not in `by_expiry`.
    expired_until: LocalTime,
}

impl PartialEq for Reservations {
    fn eq(&self, other: &Self) -> bool {
        self.by_id == other.by_id && self.by_expiry == other.by_expiry
    }
}

impl Reservations {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn finished_count(&self) -> usize {
        self.finished_count
    }

    /// Returns the number of live leases.
    pub fn lease_count(&self) -> usize {
        self.lease_count
    }

    pub fn total_tokens(&self) -> u64 {
        self.total_tokens.min(MAX_TOTAL_TOKENS) as u64
    }

    pub fn expired_until(&self) -> LocalTime {
        self.expired_until
    }

    pub fn heap_bytes(&self) -> usize {
        self.by_id.heap_bytes() + self.by_expiry.capacity() * size_of::<ReservedTokens>()
    }

    pub fn get(&self, grant_id: RequestId) -> Option<&Reservation> {
        self.by_id.get(grant_id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Reservation)> {
        self.by_id.iter()
    }

    /// Yields the used tokens in order of expiry.
    pub fn window_entries(&self) -> impl DoubleEndedIterator<Item = WindowEntry> {
        self.by_expiry.iter().map(|item| WindowEntry {
            expires_at: item.expires_at,
            tokens: item.tokens,
        })
    }

    /// Yields each reservation that has used tokens which expire by `max_expiry`, newest first.
    pub fn iter_newest(
        &self,
        max_expiry: LocalTime,
    ) -> impl Iterator<Item = (RequestId, &Reservation)> {
        let end = self
            .by_expiry
            .partition_point(|item| item.expires_at <= max_expiry);
        self.by_expiry
            .range(..end)
            .rev()
            .filter_map(|item| Some((item.grant_id, self.get(item.grant_id)?)))
    }

    /// Removes the tokens and the live leases that have expired by `now`. Other records stay.
    #[inline]
    pub fn expire_until(&mut self, now: LocalTime) {
        self.expired_until = self.expired_until.max(now);
        while let Some(expired) = self.by_expiry.pop_front_if(|item| item.expires_at <= now) {
            self.total_tokens -= u128::from(expired.tokens);
            if self.lease_count > 0
                && self
                    .get(expired.grant_id)
                    .is_some_and(Reservation::is_live_lease)
            {
                self.by_id.remove(expired.grant_id);
                self.lease_count -= 1;
                self.shrink_capacity();
            }
        }
    }

    /// Inserts `reservation`, or combines it with the existing one for `grant_id`. Returns the
    /// result.
    pub fn merge(&mut self, grant_id: RequestId, reservation: Reservation) -> Reservation {
        // `expire_until` finds a live lease only through its tokens.
        let is_expired_lease = reservation.is_live_lease()
            && (reservation.expires_at <= self.expired_until || reservation.granted_tokens == 0);
        if is_expired_lease {
            return reservation;
        }

        let (previous, merged) = self.by_id.merge(grant_id, reservation);
        self.finished_count += usize::from(merged.is_finished());
        self.lease_count += usize::from(merged.is_live_lease());
        if let Some(previous) = previous {
            self.finished_count -= usize::from(previous.is_finished());
            self.lease_count -= usize::from(previous.is_live_lease());
        }

        // Adding first lets a changed amount be updated in place.
        for entry in merged.to_window_entries() {
            self.add_tokens(grant_id, entry);
        }
        for entry in previous
            .into_iter()
            .flat_map(Reservation::to_window_entries)
        {
            self.remove_tokens(grant_id, entry);
        }
        merged
    }

    /// Removes the reservations for which `should_remove` returns `true`, with their tokens.
    pub fn remove_if(&mut self, mut should_remove: impl FnMut(&Reservation) -> bool) {
        let previous_len = self.len();
        self.by_id.retain(|reservation| {
            let is_removed = should_remove(reservation);
            self.finished_count -= usize::from(is_removed && reservation.is_finished());
            self.lease_count -= usize::from(is_removed && reservation.is_live_lease());
            !is_removed
        });
        if self.len() == previous_len {
            return;
        }

        self.by_expiry.retain(|item| {
            let is_kept = self.by_id.get(item.grant_id).is_some();
            if !is_kept {
                self.total_tokens -= u128::from(item.tokens);
            }
            is_kept
        });
        self.shrink_capacity();
    }

    fn shrink_capacity(&mut self) {
        if self.by_id.len() < self.by_expiry.capacity() / 4 {
            self.by_expiry.shrink_to(self.by_id.len() * 2);
        }
    }

    fn add_tokens(&mut self, grant_id: RequestId, entry: WindowEntry) {
        let WindowEntry { expires_at, tokens } = entry;
        if tokens == 0 || expires_at <= self.expired_until {
            return;
        }

        self.total_tokens += u128::from(tokens);
        match self.find_index(grant_id, expires_at) {
            Ok(index) => self.by_expiry[index].tokens += tokens,
            Err(index) => {
                let item = ReservedTokens {
                    expires_at,
                    grant_id,
                    tokens,
                };
                if self.by_expiry.is_empty() {
                    // A settlement above the grant needs the second item. Most buckets need no more.
                    self.by_expiry.reserve_exact(2);
                }
                self.by_expiry.insert(index, item);
            }
        }
    }

    fn remove_tokens(&mut self, grant_id: RequestId, entry: WindowEntry) {
        if entry.tokens > 0
            && let Ok(index) = self.find_index(grant_id, entry.expires_at)
        {
            self.total_tokens -= u128::from(entry.tokens);
            self.by_expiry[index].tokens -= entry.tokens;
            if self.by_expiry[index].tokens == 0 {
                self.by_expiry.remove(index);
            }
        }
    }

    fn find_index(&self, grant_id: RequestId, expires_at: LocalTime) -> Result<usize, usize> {
        let get_key = |item: &ReservedTokens| (item.expires_at, item.grant_id);
        let key = (expires_at, grant_id);
        // A new grant belongs at the end, and a search would miss the cache at every step.
        if self.by_expiry.back().is_none_or(|last| get_key(last) < key) {
            return Err(self.by_expiry.len());
        }
        self.by_expiry.binary_search_by_key(&key, get_key)
    }
}
