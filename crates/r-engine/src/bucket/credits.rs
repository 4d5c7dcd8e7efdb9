//! The records that credits leave in a bucket.

use indexmap::IndexMap;
use r_wire::{BucketBlock, RequestId};

use crate::time::LocalTime;

/// A tombstone for the tokens that a credit removed. It prevents a merge with a peer that missed
/// the credit from restoring them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credit {
    pub applied_at: LocalTime,
    /// A reset with this cutoff or a later one supersedes the credit.
    pub cutoff: LocalTime,
    /// The latest expiry time of a window entry that may include such tokens.
    pub max_expiry: LocalTime,
    pub requested_tokens: u64,
    /// At most `requested_tokens`. The difference applies to earlier grants that arrive late.
    pub freed_tokens: u64,
}

impl Credit {
    /// Returns whether this is the reset of a calendar period, as a client sent it.
    fn is_period_reset(&self) -> bool {
        self.cutoff == LocalTime::ZERO && self.requested_tokens == BucketBlock::MAX_AMOUNT
    }
}

/// The tokens that one application of a credit removes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CreditAmount {
    pub tokens: u64,
    /// How many of `tokens` belong to open reservations.
    pub open_tokens: u64,
}

impl CreditAmount {
    pub const UNLIMITED: Self = Self {
        tokens: u64::MAX,
        open_tokens: u64::MAX,
    };
}

/// The credits of one bucket, by request ID.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Credits {
    by_id: IndexMap<RequestId, Credit>,
    /// No credit was applied later.
    max_applied_at: LocalTime,
}

impl Credits {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn heap_bytes(&self) -> usize {
        self.by_id.capacity() * size_of::<(RequestId, Credit, [usize; 3])>()
    }

    pub fn get(&self, request_id: RequestId) -> Option<&Credit> {
        self.by_id.get(&request_id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Credit)> {
        self.by_id.iter().map(|(id, credit)| (*id, credit))
    }

    /// Inserts `credit`, or combines it with the existing one for `request_id`.
    pub fn merge(&mut self, request_id: RequestId, credit: Credit) {
        self.max_applied_at = self.max_applied_at.max(credit.applied_at);
        let stored = self.by_id.entry(request_id).or_insert(credit);
        *stored = Credit {
            applied_at: stored.applied_at.max(credit.applied_at),
            cutoff: stored.cutoff.max(credit.cutoff),
            max_expiry: stored.max_expiry.max(credit.max_expiry),
            requested_tokens: stored.requested_tokens.max(credit.requested_tokens),
            freed_tokens: stored.freed_tokens.max(credit.freed_tokens),
        };
    }

    /// Gives `self` and `other` the same amounts for their common credits, up to the last reset of a
    /// period among those. Returns the tokens that each bucket must then free.
    ///
    /// A reset frees whatever the credits before it have left, so nodes that ordered those differently
    /// have different amounts with the same total. The larger amount of each credit would exceed that
    /// total and free later grants, so both take the amounts of the one with the larger total.
    pub fn equalize_until_reset(&mut self, other: &mut Self) -> [u64; 2] {
        let iter_common = || {
            self.iter()
                .filter_map(|(id, own)| Some((id, [*own, *other.get(id)?])))
        };
        let get_time = |[own, other]: &[Credit; 2]| own.applied_at.max(other.applied_at);
        let Some(reset_at) = iter_common()
            .filter(|(_, versions)| versions.iter().any(Credit::is_period_reset))
            .map(|(_, versions)| get_time(&versions))
            .max()
        else {
            return [0; 2];
        };

        // The order breaks a tie, and must not depend on which bucket is the local one.
        let mut common: Vec<_> = iter_common()
            .filter(|(_, versions)| get_time(versions) <= reset_at)
            .collect();
        common.sort_unstable_by_key(|&(id, _)| id);
        let sides = [0, 1].map(|side| {
            let amounts: Vec<_> = common
                .iter()
                .map(|(_, versions)| versions[side].freed_tokens)
                .collect();
            (
                amounts.iter().copied().map(u128::from).sum::<u128>(),
                amounts,
            )
        });
        let (max_total, amounts) = Ord::max(&sides[0], &sides[1]);

        for ((id, _), &freed_tokens) in common.iter().zip(amounts) {
            self.by_id[id].freed_tokens = freed_tokens;
            other.by_id[id].freed_tokens = freed_tokens;
        }
        sides
            .each_ref()
            .map(|(total, _)| (max_total - total).try_into().unwrap_or(u64::MAX))
    }

    /// Applies the unused part of each credit after `granted_at` to a grant of `granted_tokens`.
    /// Returns the tokens that this frees.
    #[inline]
    pub fn apply_to_late_grant(&mut self, granted_tokens: u64, granted_at: LocalTime) -> u64 {
        if granted_at >= self.max_applied_at {
            return 0;
        }

        let mut freed_tokens = 0;
        for credit in self.by_id.values_mut() {
            if granted_at < credit.applied_at {
                let unused_tokens = credit.requested_tokens - credit.freed_tokens;
                let tokens = unused_tokens.min(granted_tokens - freed_tokens);
                credit.freed_tokens += tokens;
                freed_tokens += tokens;
            }
        }
        freed_tokens
    }

    pub fn remove_if(&mut self, mut should_remove: impl FnMut(&Credit) -> bool) {
        self.by_id.retain(|_, credit| !should_remove(credit));
        let times = self.by_id.values().map(|credit| credit.applied_at);
        self.max_applied_at = times.max().unwrap_or_default();
        if self.by_id.len() <= self.by_id.capacity() / 4 {
            self.by_id.shrink_to(self.by_id.len() * 2);
        }
    }
}
