//! One strict sliding window: which tokens are used, and when each expires.

mod credits;
mod record_age;
mod records;
mod reservation;
mod reservation_map;
mod reservations;
mod reset;
#[cfg(test)]
mod tests;
mod window;

use r_wire::{BucketBlock, RequestId};

pub use credits::{Credit, CreditAmount};
pub use record_age::{FINISHED_RETENTION_US, OPEN_RETENTION_US, RecordAge, RecordState};
pub use records::Records;
pub use reservation::Reservation;
use reservations::Reservations;
pub use reset::ResetMarker;
use window::WindowEntries;
pub use window::{
    ENTRIES_AT_MEMORY_LIMIT, MAX_ENTRY_TOKENS, MAX_WINDOW_ENTRIES, PackedWindowEntry,
    SINGLE_ENTRY_GRANULARITY_US, WindowEntry, choose_granularity_at_memory_limit_us,
    choose_granularity_us,
};

use crate::time::LocalTime;
use crate::usage::Usage;

/// The used tokens of one bucket. The limit and the window length are not stored, because every
/// request specifies them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bucket {
    entries: WindowEntries,
    /// Boxed, because few buckets have records.
    records: Option<Box<Records>>,
}

impl From<WindowEntry> for Bucket {
    #[inline]
    fn from(entry: WindowEntry) -> Self {
        let mut bucket = Self::default();
        bucket.set_single_entry(entry);
        bucket
    }
}

impl Bucket {
    /// Replaces the contents with `entry`, which may have no tokens. The bucket must have no
    /// records.
    #[inline]
    pub fn set_single_entry(&mut self, entry: WindowEntry) {
        debug_assert!(!self.has_amendment_records());
        self.entries.set_single(entry);
    }

    /// Replaces the contents with `entries`. The bucket must have no records.
    #[inline]
    pub fn set_entries(&mut self, entries: &[PackedWindowEntry]) {
        debug_assert!(!self.has_amendment_records());
        self.entries.set_all(entries);
    }

    /// Returns a copy for long-term storage. The records are moved to the copy, and `self` keeps
    /// its entry buffer, which may be much larger than the copy needs.
    pub fn detach_copy(&mut self) -> Self {
        Self {
            entries: self.entries.clone(),
            records: self.records.take(),
        }
    }

    /// Returns whether the bucket has a reservation, a lease, a credit or a reset marker.
    #[inline]
    pub fn has_amendment_records(&self) -> bool {
        self.records.is_some()
    }

    #[inline]
    pub fn used_tokens(&self) -> u64 {
        self.entries.total_tokens() + self.reservations().map_or(0, Reservations::total_tokens)
    }

    #[inline]
    pub fn entries(&self) -> &[WindowEntry] {
        self.entries.as_slice()
    }

    /// Returns whether the bucket has no records and all its entries fit in the arena.
    #[inline]
    pub fn is_packable(&self) -> bool {
        self.records.is_none() && self.entries.is_packable()
    }

    #[inline]
    pub fn records(&self) -> Option<&Records> {
        self.records.as_deref()
    }

    /// Returns the records for a direct change, which does not affect the window entries.
    #[inline]
    pub fn get_or_insert_records(&mut self) -> &mut Records {
        self.records.get_or_insert_default()
    }

    #[inline]
    fn reservations(&self) -> Option<&Reservations> {
        self.records.as_ref().map(|records| &records.reservations)
    }

    #[inline]
    pub fn last_reset(&self) -> Option<ResetMarker> {
        self.records.as_ref()?.reset
    }

    #[inline]
    pub fn get_reservation(&self, grant_id: RequestId) -> Option<&Reservation> {
        self.reservations()?.get(grant_id)
    }

    /// Returns the bucket as one window entry, if it has no records and at most one entry, which is
    /// packable. An empty bucket yields [`WindowEntry::EMPTY`].
    #[inline]
    pub fn as_single_entry(&self) -> Option<WindowEntry> {
        match (self.entries(), &self.records) {
            ([], None) => Some(WindowEntry::EMPTY),
            ([entry], None) if entry.is_packable() => Some(*entry),
            _ => None,
        }
    }

    /// Returns what the bucket counts against its tenant's quotas when it is stored as a `Bucket`
    /// rather than in a more compact form.
    #[inline]
    pub fn usage(&self) -> Usage {
        let mut usage = Usage {
            buckets: (self.used_tokens() > 0).into(),
            extra_bytes: (size_of::<Self>() + self.entries.heap_bytes()) as i64,
            ..Usage::default()
        };
        if let Some(records) = self.records() {
            let heap_bytes = records.reservations.heap_bytes() + records.credits.heap_bytes();
            usage.extra_bytes += (size_of::<Records>() + heap_bytes) as i64;
            usage.leases = records.reservations.lease_count() as i32;
            usage.records = records.count() as i32 - usage.leases;
            usage.finished_records = records.finished_count() as i32;
            usage.reset_markers = records.reset.is_some().into();
        }
        usage
    }

    /// Returns when the last used token expires, or `None` if no token is used.
    #[inline]
    pub fn empty_at(&self) -> Option<LocalTime> {
        let last_reserved = self
            .reservations()
            .and_then(|reservations| reservations.window_entries().next_back());
        self.entries()
            .last()
            .map(|entry| entry.expires_at)
            .max(last_reserved.map(|entry| entry.expires_at))
    }

    /// Returns when the bucket next needs a sweep: when it becomes empty or a record expires.
    #[inline]
    pub fn sweep_at(&self) -> Option<LocalTime> {
        let Some(records) = self.records() else {
            return self.empty_at();
        };
        let first_reserved = records.reservations.window_entries().next();
        let reservation_expiry = first_reserved.map(|entry| entry.expires_at);
        let reset_expiry = records.reset.map(|reset| reset.cutoff);
        [
            self.empty_at(),
            reservation_expiry,
            reset_expiry,
            Some(records.scan_at()),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Returns the earliest time by which at least `tokens` of the used tokens have expired, or
    /// `None` if fewer are used.
    pub fn find_expiry_time(&self, tokens: u64) -> Option<LocalTime> {
        let mut entries = self.entries().iter().copied().peekable();
        let mut reserved = self
            .reservations()
            .into_iter()
            .flat_map(Reservations::window_entries)
            .peekable();

        // Walk both sorted lists in order of expiry.
        let mut freed_tokens = 0_u64;
        loop {
            let next_reserved_expiry = reserved
                .peek()
                .map_or(LocalTime::MAX, |entry| entry.expires_at);
            let next = entries
                .next_if(|entry| entry.expires_at <= next_reserved_expiry)
                .or_else(|| reserved.next())?;

            freed_tokens = freed_tokens.saturating_add(next.tokens);
            if freed_tokens >= tokens {
                return Some(next.expires_at);
            }
        }
    }

    /// Removes the tokens, leases and reset marker that have expired by `now`.
    #[inline]
    pub fn expire(&mut self, now: LocalTime) {
        self.entries.expire_until(now);
        if let Some(records) = &mut self.records {
            records.reservations.expire_until(now);
            records.reset.take_if(|reset| reset.cutoff <= now);
            self.drop_empty_records();
        }
    }

    /// Frees the memory for records if there are none, so that the bucket can be stored compactly.
    #[inline]
    pub fn drop_empty_records(&mut self) {
        self.records.take_if(|records| records.is_empty());
    }

    /// Adds `entry`, to which no credit applies.
    #[inline]
    pub fn add_entry(&mut self, entry: WindowEntry, granularity_us: u64) {
        self.entries.add(entry, granularity_us);
    }

    /// Charges the tokens of a non-refundable grant, less what credits after `granted_at` have not
    /// used.
    #[inline]
    pub fn add_grant(
        &mut self,
        mut entry: WindowEntry,
        granularity_us: u64,
        granted_at: LocalTime,
    ) {
        if let Some(records) = &mut self.records {
            entry.tokens -= records
                .credits
                .apply_to_late_grant(entry.tokens, granted_at);
        }
        self.add_entry(entry, granularity_us);
    }

    /// Charges the tokens of a refundable grant, which may be 0. It counts once for `grant_id`, and
    /// any amendment that arrived first applies. `granularity_us` is used when it is forgotten.
    #[inline]
    pub fn add_reservation(
        &mut self,
        grant_id: RequestId,
        entry: WindowEntry,
        granularity_us: u64,
        granted_at: LocalTime,
    ) {
        self.merge_grant(
            grant_id,
            Reservation::for_grant(entry, granted_at),
            granularity_us,
            granted_at,
        );
    }

    /// Like [`add_reservation`](Self::add_reservation), for a `reservation` that may have a refund.
    #[inline]
    pub fn merge_grant(
        &mut self,
        grant_id: RequestId,
        mut reservation: Reservation,
        granularity_us: u64,
        granted_at: LocalTime,
    ) {
        let records = self.get_or_insert_records();
        records.granularity_us = granularity_us;
        if records.credits.len() > 0
            && records
                .reservations
                .get(grant_id)
                .is_none_or(|known| !known.has_grant)
        {
            let [entry, _] = reservation.to_window_entries();
            reservation.moved_tokens = records
                .credits
                .apply_to_late_grant(entry.tokens, granted_at);
        }
        records.merge_reservation(grant_id, reservation);
    }

    /// Charges `entry` as the lease `grant_id`, or extends that lease, unless it was released.
    #[inline]
    pub fn add_lease(&mut self, grant_id: RequestId, entry: WindowEntry, granted_at: LocalTime) {
        self.get_or_insert_records()
            .merge_reservation(grant_id, Reservation::for_lease(entry, granted_at));
    }

    /// Refunds all of the reservation for `grant_id`, if there is one.
    #[inline]
    pub fn cancel_reservation(&mut self, grant_id: RequestId) {
        if let Some(&reservation) = self.get_reservation(grant_id) {
            let refunded = Reservation {
                refunded_tokens: BucketBlock::MAX_AMOUNT,
                ..reservation
            };
            self.get_or_insert_records()
                .merge_reservation(grant_id, refunded);
        }
    }

    /// Releases the leases that were last granted or renewed by `time`.
    pub fn release_leases_until(&mut self, time: LocalTime) {
        let reservations = self.reservations().into_iter().flat_map(Reservations::iter);
        let lease_ids: Vec<_> = reservations
            .filter(|(_, lease)| lease.is_live_lease() && lease.changed_at <= time)
            .map(|(id, _)| id)
            .collect();
        for id in lease_ids {
            self.cancel_reservation(id);
        }
    }

    /// Removes up to `credit.requested_tokens`, once for `request_id`, and at most `max_amount`.
    /// Returns what it removed. The credit is then stored if `is_stored` is set.
    pub fn apply_credit(
        &mut self,
        request_id: RequestId,
        mut credit: Credit,
        mut max_amount: CreditAmount,
        is_stored: bool,
    ) -> CreditAmount {
        let records = self.records.get_or_insert_default();
        credit.freed_tokens = records
            .credits
            .get(request_id)
            .map_or(0, |known| known.freed_tokens);
        let total_tokens = credit.requested_tokens.min(max_amount.tokens);
        max_amount.tokens = total_tokens.saturating_sub(credit.freed_tokens);
        let freed = records.remove_tokens(&mut self.entries, max_amount, credit.max_expiry);
        credit.freed_tokens += freed.tokens;
        if is_stored {
            records.merge_credit(request_id, credit);
        }
        freed
    }

    /// Forgets the reservations and credits for which `should_forget` returns `true`. Their tokens
    /// stay charged.
    pub fn forget_records(&mut self, now: LocalTime, should_forget: impl FnMut(RecordAge) -> bool) {
        if let Some(records) = &mut self.records {
            records.forget_if(&mut self.entries, now, should_forget);
            self.drop_empty_records();
        }
    }

    /// Returns whether tokens that expire at `expires_at` count at `now`: they have not expired,
    /// and were not granted before the last reset.
    pub fn is_expiry_live(&self, expires_at: LocalTime, now: LocalTime) -> bool {
        expires_at > now
            && self
                .last_reset()
                .is_none_or(|reset| reset.cutoff <= expires_at)
    }

    /// Removes the tokens granted before `reset`, unless it or a later reset was already applied.
    ///
    /// An entry that [spans](Self::has_entry_spanning) the reset is removed entirely. Such a reset
    /// must therefore come from a merge, in which the other bucket supplies the tokens granted
    /// since.
    pub fn apply_reset(&mut self, reset: ResetMarker) {
        if let Some(expires_at) = self.find_last_spanning_expiry(reset) {
            self.entries.expire_until(expires_at);
        }
        if self.is_new_reset(reset) {
            self.entries.expire_until(reset.cutoff);
            self.get_or_insert_records().remove_before_reset(reset);
        }
        self.records.get_or_insert_default().reset = self.last_reset().max(Some(reset));
    }

    /// Returns whether `reset` is new to this bucket and a window entry may combine tokens from
    /// before and after it.
    pub fn has_entry_spanning(&self, reset: ResetMarker) -> bool {
        self.find_last_spanning_expiry(reset).is_some()
    }

    /// Applies the later of the two buckets' resets to both.
    #[inline]
    pub fn synchronize_reset(&mut self, other: &mut Self) {
        if let Some(reset) = self.last_reset().max(other.last_reset()) {
            self.apply_reset(reset);
            other.apply_reset(reset);
        }
    }

    /// Merges a bucket from a snapshot or a peer. The operation is commutative and idempotent.
    ///
    /// The later reset is first applied to both buckets, and records are merged by request ID. The
    /// window entries then give the larger of the two counts at every future time.
    #[inline]
    pub fn merge(&mut self, mut other: Self) {
        if self.records.is_some() || other.records.is_some() {
            self.synchronize_reset(&mut other);
            self.merge_records(&mut other);
        }
        self.entries.merge(&other.entries);
    }

    /// Adds the records of `other`, and aligns the entries of both buckets with the result.
    fn merge_records(&mut self, other: &mut Self) {
        let mut own_records = self.records.take().unwrap_or_default();
        let mut other_records = other.records.take().unwrap_or_default();
        let [own_excess, other_excess] = own_records
            .credits
            .equalize_until_reset(&mut other_records.credits);
        let mut merged = own_records.clone();
        merged.merge_all(&other_records);

        own_records.align_entries(&mut self.entries, &merged);
        other_records.align_entries(&mut other.entries, &merged);
        let all_times = LocalTime::ZERO..=LocalTime::MAX;
        self.entries.subtract_newest(own_excess, all_times.clone());
        other.entries.subtract_newest(other_excess, all_times);

        // An old credit that is missing may have been applied and forgotten. Records are forgotten
        // oldest first, so it is applied only by the bucket that lacks the later credit.
        let own_latest = own_records.find_latest_missing_credit(&merged);
        let other_latest = other_records.find_latest_missing_credit(&merged);
        own_records.align_credits(&mut self.entries, &merged, own_latest > other_latest);
        other_records.align_credits(&mut other.entries, &merged, other_latest > own_latest);
        self.records = Some(merged);
    }

    /// Returns the expiry time of the last entry that [spans](Self::has_entry_spanning) `reset`.
    fn find_last_spanning_expiry(&self, reset: ResetMarker) -> Option<LocalTime> {
        let uncertain_expiries = reset.cutoff + 1..=reset.cutoff + (1 << reset.uncertainty_log2);
        self.entries()
            .iter()
            // An entry with one token cannot be the result of coalescing.
            .filter(|entry| entry.tokens > 1)
            .map(|entry| entry.expires_at)
            .rfind(|expires_at| uncertain_expiries.contains(expires_at))
            .filter(|_| self.is_new_reset(reset))
    }

    /// Returns whether `reset` has yet to be applied. Nodes compute slightly different cutoffs for
    /// the same reset, so the request IDs are compared too.
    fn is_new_reset(&self, reset: ResetMarker) -> bool {
        self.last_reset()
            .is_none_or(|last| last < reset && last.request_id != reset.request_id)
    }
}
