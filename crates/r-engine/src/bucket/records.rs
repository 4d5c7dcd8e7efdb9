//! The part of a bucket that is identified by request IDs, and its interaction with the window
//! entries.
//!
//! A token is either in a window entry or in a reservation, never in both. *Forgetting* a
//! reservation moves its tokens to the entries, so it changes no count.

use r_wire::RequestId;

use super::credits::{Credit, CreditAmount, Credits};
use super::record_age::{FINISHED_RETENTION_US, RecordAge};
use super::reservation::Reservation;
use super::reservations::Reservations;
use super::reset::ResetMarker;
use super::window::{WindowEntries, WindowEntry};
use crate::time::LocalTime;

/// A scan visits every record of the bucket, so the sweep starts one at most this often.
const MIN_SCAN_INTERVAL_US: u64 = 30_000_000;
/// How much two nodes' expiry times for one grant can differ. A node may decide a datagram as late
/// as the default clock tolerance allows.
const MAX_EXPIRY_SKEW_US: u64 = 5_000_000;

/// A bucket's reservations, leases, credits and reset marker.
#[derive(Clone, Debug)]
pub struct Records {
    pub reservations: Reservations,
    pub credits: Credits,
    pub reset: Option<ResetMarker>,
    /// The granularity with which reserved tokens are moved to the window entries.
    pub granularity_us: u64,
    /// When the sweep should next look for obsolete records.
    scan_at: LocalTime,
}

impl Default for Records {
    fn default() -> Self {
        Self {
            reservations: Reservations::default(),
            credits: Credits::default(),
            reset: None,
            granularity_us: 1,
            scan_at: LocalTime::MAX,
        }
    }
}

impl PartialEq for Records {
    fn eq(&self, other: &Self) -> bool {
        self.reservations == other.reservations
            && self.credits == other.credits
            && self.reset == other.reset
    }
}

impl Records {
    /// Returns the number of reservations, leases and credits.
    #[inline]
    pub fn count(&self) -> usize {
        self.reservations.len() + self.credits.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count() == 0 && self.reset.is_none()
    }

    #[inline]
    pub fn finished_count(&self) -> usize {
        self.reservations.finished_count() + self.credits.len()
    }

    #[inline]
    pub fn scan_at(&self) -> LocalTime {
        self.scan_at
    }

    /// Stores a grant, an amendment, or a peer's version of either. The entries do not change.
    #[inline]
    pub fn merge_reservation(&mut self, grant_id: RequestId, reservation: Reservation) {
        let merged = self.reservations.merge(grant_id, reservation);
        if let Some(age) = RecordAge::of_reservation(&merged, LocalTime::ZERO) {
            self.schedule_scan(age);
        }
    }

    /// Stores a credit that has been applied to the entries.
    pub fn merge_credit(&mut self, request_id: RequestId, credit: Credit) {
        self.credits.merge(request_id, credit);
        self.schedule_scan(RecordAge::of_credit(&credit));
    }

    /// Stores every reservation and credit of `other`. The entries do not change.
    pub fn merge_all(&mut self, other: &Self) {
        self.granularity_us = self.granularity_us.max(other.granularity_us);
        self.reservations
            .expire_until(other.reservations.expired_until());
        for (grant_id, reservation) in other.reservations.iter() {
            self.merge_reservation(grant_id, *reservation);
        }
        for (request_id, credit) in other.credits.iter() {
            self.merge_credit(request_id, *credit);
        }
    }

    /// Removes up to `max_amount` of the tokens that expire by `max_expiry`, and returns what it
    /// removed. It takes the newest first, but those of open reservations last, since their usage is
    /// not final.
    pub fn remove_tokens(
        &mut self,
        entries: &mut WindowEntries,
        max_amount: CreditAmount,
        max_expiry: LocalTime,
    ) -> CreditAmount {
        let expiry_range = LocalTime::ZERO..=max_expiry;
        if self.reservations.finished_count() > 0 {
            self.move_newest_tokens(entries, max_amount.tokens, max_expiry, true);
        }
        let final_tokens = entries.subtract_newest(max_amount.tokens, expiry_range.clone());

        let max_open_tokens = max_amount.open_tokens.min(max_amount.tokens - final_tokens);
        self.move_newest_tokens(entries, max_open_tokens, max_expiry, false);
        let open_tokens = entries.subtract_newest(max_open_tokens, expiry_range);
        CreditAmount {
            tokens: final_tokens + open_tokens,
            open_tokens,
        }
    }

    /// Converts `entries`, which belong with these records, to what they would be with `merged`, a
    /// superset of them. Two buckets' entries can be compared only after that.
    ///
    /// A reservation that is missing here may never have arrived, or may have been forgotten. This
    /// assumes the latter, so the entries can only become too low, which the merge corrects with the
    /// other bucket's entries.
    pub fn align_entries(&self, entries: &mut WindowEntries, merged: &Self) {
        let expired_until = merged.reservations.expired_until();
        let mut forgotten_entries = Vec::new();
        for (grant_id, reservation) in merged.reservations.iter() {
            match self.reservations.get(grant_id).filter(|own| own.has_grant) {
                _ if reservation.is_live_lease() => {}
                Some(own) => merged.add_moved_tokens(entries, reservation, own.moved_tokens),
                None => forgotten_entries.extend(
                    reservation
                        .to_window_entries()
                        .into_iter()
                        .filter(|entry| entry.tokens > 0 && entry.expires_at > expired_until),
                ),
            }
        }

        // The order must not depend on which bucket is the local one.
        forgotten_entries.sort_unstable_by_key(|entry| (entry.expires_at, entry.tokens));
        let max_distance_us = merged.granularity_us.saturating_add(MAX_EXPIRY_SKEW_US);
        for entry in forgotten_entries {
            entries.subtract_near(entry, max_distance_us);
        }
    }

    /// Returns the time and the ID of the latest credit of `merged` that is missing here.
    pub fn find_latest_missing_credit(&self, merged: &Self) -> Option<(LocalTime, RequestId)> {
        let credits = merged.credits.iter();
        credits
            .filter(|&(request_id, _)| self.credits.get(request_id).is_none())
            .map(|(request_id, credit)| (credit.applied_at, request_id))
            .max()
    }

    /// Removes from `entries` what the credits of `merged` have freed beyond their versions here. A
    /// credit that is missing here and past its normal retention applies only if `applies_old` is set.
    pub fn align_credits(&self, entries: &mut WindowEntries, merged: &Self, applies_old: bool) {
        let now = merged.reservations.expired_until();
        let mut missed_credits: Vec<_> = merged
            .credits
            .iter()
            .filter(|&(request_id, credit)| {
                applies_old
                    || now < credit.applied_at + FINISHED_RETENTION_US
                    || self.credits.get(request_id).is_some()
            })
            .map(|(request_id, credit)| {
                let own = self.credits.get(request_id);
                let missed_tokens = credit.freed_tokens - own.map_or(0, |own| own.freed_tokens);
                (credit.max_expiry, missed_tokens)
            })
            .collect();
        missed_credits.sort_unstable();
        for (max_expiry, missed_tokens) in missed_credits {
            entries.subtract_newest(missed_tokens, LocalTime::ZERO..=max_expiry);
        }
    }

    /// Yields the age of each record that can be forgotten.
    pub fn iter_ages(&self, now: LocalTime) -> impl Iterator<Item = RecordAge> {
        let credits = self.credits.iter();
        self.reservations
            .iter()
            .filter_map(move |(_, reservation)| RecordAge::of_reservation(reservation, now))
            .chain(credits.map(|(_, credit)| RecordAge::of_credit(credit)))
    }

    /// Forgets the records for which `should_forget` returns `true`.
    pub fn forget_if(
        &mut self,
        entries: &mut WindowEntries,
        now: LocalTime,
        mut should_forget: impl FnMut(RecordAge) -> bool,
    ) {
        let mut scan_at = LocalTime::MAX;
        let mut visit_record = |age: RecordAge| {
            let is_forgotten = should_forget(age);
            if !is_forgotten {
                scan_at = scan_at.min(age.earliest_obsolete_at());
            }
            is_forgotten
        };

        self.credits
            .remove_if(|credit| visit_record(RecordAge::of_credit(credit)));
        self.reservations.remove_if(|reservation| {
            let is_forgotten =
                RecordAge::of_reservation(reservation, now).is_some_and(&mut visit_record);
            for entry in reservation.to_window_entries() {
                if is_forgotten && entry.expires_at > now {
                    entries.add(entry, self.granularity_us);
                }
            }
            is_forgotten
        });
        self.scan_at = scan_at.max(now + MIN_SCAN_INTERVAL_US);
    }

    /// Removes the records of the operations that preceded `reset`, with their tokens.
    pub fn remove_before_reset(&mut self, reset: ResetMarker) {
        self.reservations
            .remove_if(|reservation| reservation.expires_at <= reset.cutoff);
        self.credits
            .remove_if(|credit| credit.cutoff <= reset.cutoff);
    }

    #[inline]
    fn schedule_scan(&mut self, age: RecordAge) {
        self.scan_at = self.scan_at.min(age.earliest_obsolete_at());
    }

    /// Moves up to `tokens` to `entries`, from the newest finished or open reservations.
    fn move_newest_tokens(
        &mut self,
        entries: &mut WindowEntries,
        mut tokens: u64,
        max_expiry: LocalTime,
        is_finished: bool,
    ) {
        let expired_until = self.reservations.expired_until();
        let mut search_until = max_expiry;
        while tokens > 0 {
            let Some((grant_id, &reservation)) = self
                .reservations
                .iter_newest(search_until)
                .find(|(_, other)| other.is_finished() == is_finished && !other.is_lease)
            else {
                return;
            };

            // `moved_tokens` applies to the granted tokens first, also if those have expired.
            let [granted, excess] = reservation.to_window_entries();
            let expired_tokens = granted.tokens * u64::from(granted.expires_at <= expired_until);
            let moved_tokens = tokens.min(granted.tokens + excess.tokens - expired_tokens);
            let updated = Reservation {
                moved_tokens: reservation.moved_tokens + expired_tokens + moved_tokens,
                ..reservation
            };
            self.add_moved_tokens(entries, &updated, reservation.moved_tokens);
            self.reservations.merge(grant_id, updated);
            tokens -= moved_tokens;
            search_until = search_until.min(granted.expires_at.max(excess.expires_at));
        }
    }

    /// Adds the tokens to `entries` that `reservation` has moved beyond `previous_moved_tokens`.
    fn add_moved_tokens(
        &self,
        entries: &mut WindowEntries,
        reservation: &Reservation,
        previous_moved_tokens: u64,
    ) {
        let previous = Reservation {
            moved_tokens: previous_moved_tokens,
            ..*reservation
        };
        let previous_entries = previous.to_window_entries().into_iter();
        for (before, after) in previous_entries.zip(reservation.to_window_entries()) {
            if before.expires_at > self.reservations.expired_until() {
                let tokens = before.tokens - after.tokens;
                entries.add(WindowEntry { tokens, ..before }, self.granularity_us);
            }
        }
    }
}
