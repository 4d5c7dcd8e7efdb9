//! Checking and charging one bucket of a request.

use r_wire::{BlockResult, BucketBlock, BucketKind, Quotas, Reason};

use super::context::RequestContext;
use super::resource_ref::ResourceRef;
use super::workspace::BlockOutcome;
use crate::bucket::{Bucket, WindowEntry};
use crate::lifetime::{choose_entry_granularity_us, compute_lifetime_us};
use crate::outcome::Verdict;
use crate::store::{BucketScratch, StoreKey, StoreShard};
use crate::time::LocalTime;
use crate::usage::Usage;

/// The total that a request charges to one bucket, which several of its blocks may refer to.
#[derive(Clone, Copy)]
pub(super) struct BucketCharge<'a> {
    context: &'a RequestContext<'a>,
    /// The blocks that refer to the bucket. There is at least one.
    pub blocks: &'a [ResourceRef],
    /// The sum of the blocks' costs. A charge of 0 tokens only reads the bucket.
    pub tokens: u64,
}

/// Yields one charge for each distinct bucket in `resources`, which must be sorted by key.
#[inline]
pub(super) fn group_by_bucket<'a>(
    context: &'a RequestContext<'a>,
    resources: &'a [ResourceRef],
) -> impl Iterator<Item = BucketCharge<'a>> {
    resources
        .chunk_by(|left, right| left.key == right.key)
        .map(move |blocks| BucketCharge {
            context,
            blocks,
            tokens: blocks
                .iter()
                .map(|block| block.tokens)
                .fold(0, u64::saturating_add),
        })
}

impl BucketCharge<'_> {
    #[inline]
    pub fn key(&self) -> &StoreKey {
        &self.blocks[0].key
    }

    /// Returns whether a grant stores anything. A reservation of no tokens can still be settled.
    #[inline]
    pub fn changes_bucket(&self) -> bool {
        self.tokens > 0 || self.is_reservation()
    }

    /// Checks whether `bucket` allows the charge, independently of the request's other buckets and
    /// guards, and writes the results of its blocks.
    ///
    /// If it does, this acquires the tenant quota that the charge will need and adds that amount to
    /// `acquired`.
    #[inline(always)]
    pub fn check_limits(
        &self,
        bucket: &Bucket,
        quotas: &Quotas,
        now: LocalTime,
        acquired: &mut Usage,
        results: &mut [BlockOutcome],
    ) -> Verdict {
        self.write_results(bucket, now, results);

        let mut quota_refusal = None;
        if self
            .blocks
            .iter()
            .all(|block| self.find_refusal(bucket, block, quotas).is_none())
        {
            let required = self.compute_required_quota(bucket);
            if self.context.tenant.try_acquire_quota(required, quotas) {
                *acquired += required;
                return Verdict::Granted;
            }
            quota_refusal = Some(Reason::NoRoom);
        }
        self.write_refusals(bucket, quotas, quota_refusal, now, results)
    }

    /// Adds the reason to the result of each block that refuses the charge, and returns the verdict.
    #[inline(never)]
    fn write_refusals(
        self,
        bucket: &Bucket,
        quotas: &Quotas,
        quota_refusal: Option<Reason>,
        now: LocalTime,
        results: &mut [BlockOutcome],
    ) -> Verdict {
        let mut verdict = Verdict::Granted;
        for block in self.blocks {
            let block_refusal = self.find_refusal(bucket, block, quotas);
            let Some(reason) = block_refusal.or(quota_refusal) else {
                continue;
            };

            // Clients recognize a refusal by a non-zero deficit, whatever its reason.
            let deficit = self.compute_deficit(bucket, block);
            let outcome = &mut results[usize::from(block.block_index)];
            outcome.deficit = deficit.max(1);
            outcome.result.reason = Some(reason);
            if reason == Reason::OverLimit && self.context.options.has_details {
                outcome.result.wait_ms = compute_ms_until(bucket.find_expiry_time(deficit), now);
            }

            verdict = verdict.max(match reason {
                Reason::OverLimit | Reason::LockedOut => Verdict::OverLimit,
                Reason::NeverFits | Reason::NotFound => Verdict::NeverFits,
                Reason::NoRoom => Verdict::NoRoom,
            });
        }
        verdict
    }

    /// Rewrites the blocks' results as granted, for a tenant with `grant_all`. The bucket is
    /// charged beyond its limit, provided that the tenant's quotas allow the bucket and its window.
    #[cold]
    pub fn force_grant(
        self,
        shard: &mut StoreShard,
        quotas: &Quotas,
        now: LocalTime,
        scratch: &mut BucketScratch,
        results: &mut [BlockOutcome],
    ) {
        let now = shard.advance_clock(now);
        let acquired = shard.buckets.update(self.key(), now, scratch, |bucket| {
            let required = self.compute_required_quota(bucket);
            let is_charged = self.changes_bucket()
                && self
                    .blocks
                    .iter()
                    .all(|block| self.is_window_allowed(block, quotas))
                && self.context.tenant.try_acquire_quota(required, quotas);
            if is_charged {
                self.apply_to(bucket, now);
            }
            self.write_results(bucket, now, results);

            if is_charged {
                required
            } else {
                Usage::default()
            }
        });
        scratch.usage_change -= acquired;
    }

    /// Charges a grant that a peer made at `granted_at`, unless it has expired or a reset has since
    /// removed it.
    pub fn apply_past_grant(&self, bucket: &mut Bucket, granted_at: LocalTime, now: LocalTime) {
        // A reservation can still be settled after its tokens have expired.
        let expired_until = if self.is_reservation() {
            LocalTime::ZERO
        } else {
            now
        };
        if bucket.is_expiry_live(granted_at + self.lifetime_us(), expired_until) {
            self.replay_grant(bucket, granted_at, now);
        }
    }

    /// Charges a grant that was made at `granted_at`, whatever the bucket's last reset.
    pub fn replay_grant(&self, bucket: &mut Bucket, granted_at: LocalTime, now: LocalTime) {
        self.add_tokens(bucket, granted_at, self.is_reservation());
        bucket.expire(now);
    }

    /// Charges a client's request without checking any limit. A refundable one is charged as a
    /// plain grant if the tenant cannot store its reservation.
    #[inline(always)]
    pub fn apply_to(&self, bucket: &mut Bucket, now: LocalTime) {
        let is_reserved = self.is_reservation()
            && (bucket.get_reservation(self.context.request_id).is_some()
                || self.context.tenant.admit_reservation());
        self.add_tokens(bucket, now, is_reserved);
    }

    #[inline(always)]
    fn add_tokens(&self, bucket: &mut Bucket, granted_at: LocalTime, is_reserved: bool) {
        let RequestContext {
            tenant, request_id, ..
        } = *self.context;
        let kind = self.blocks[0].kind;
        let lifetime_us = self.lifetime_us();
        let entry = WindowEntry {
            expires_at: granted_at + lifetime_us,
            tokens: self.tokens.min(BucketBlock::MAX_AMOUNT),
        };
        if kind == BucketKind::Lease {
            return bucket.add_lease(request_id, entry, granted_at);
        }

        let min_limit = self
            .blocks
            .iter()
            .map(|block| block.limit)
            .min()
            .unwrap_or(0);
        let granularity_us =
            choose_entry_granularity_us(bucket, tenant, kind, lifetime_us, min_limit);
        if is_reserved {
            bucket.add_reservation(request_id, entry, granularity_us, granted_at);
        } else {
            bucket.add_grant(entry, granularity_us, granted_at);
            // The client's record of this request may have arrived first.
            bucket.cancel_reservation(request_id);
        }
    }

    #[inline]
    fn is_reservation(&self) -> bool {
        self.context.options.is_refundable && self.blocks[0].kind != BucketKind::Lease
    }

    /// Writes the current state of `bucket` to the results of its blocks, with no deficit.
    #[inline]
    pub fn write_results(&self, bucket: &Bucket, now: LocalTime, results: &mut [BlockOutcome]) {
        let empty_at = self.context.options.has_details.then(|| bucket.empty_at());
        let result = BlockResult {
            used_tokens: bucket.used_tokens(),
            empty_after_ms: compute_ms_until(empty_at.flatten(), now),
            ..BlockResult::default()
        };
        for block in self.blocks {
            results[usize::from(block.block_index)] = BlockOutcome { result, deficit: 0 };
        }
    }

    /// Returns why the limit or window of `resource` refuses the charge, if it does.
    #[inline]
    fn find_refusal(
        &self,
        bucket: &Bucket,
        resource: &ResourceRef,
        quotas: &Quotas,
    ) -> Option<Reason> {
        let can_ever_fit = self.is_window_allowed(resource, quotas)
            && (self.tokens.max(1)..=BucketBlock::MAX_AMOUNT).contains(&resource.limit);
        if can_ever_fit {
            (self.compute_deficit(bucket, resource) > 0).then_some(Reason::OverLimit)
        } else {
            Some(Reason::NeverFits)
        }
    }

    /// Returns the number of tokens by which the charge would exceed the limit of `resource`.
    #[inline]
    fn compute_deficit(&self, bucket: &Bucket, resource: &ResourceRef) -> u64 {
        bucket
            .used_tokens()
            .saturating_add(self.tokens)
            .saturating_sub(resource.limit)
    }

    #[inline]
    fn is_window_allowed(&self, resource: &ResourceRef, quotas: &Quotas) -> bool {
        let max_window_ms = quotas
            .get_max_window_ms()
            .min(self.context.options.max_window_ms);
        (1..=max_window_ms).contains(&resource.window_ms)
    }

    /// Returns the tenant quota that the charge needs for a new bucket and a new lease.
    #[inline]
    fn compute_required_quota(&self, bucket: &Bucket) -> Usage {
        let uses_tokens = self.tokens > 0;
        Usage {
            buckets: (uses_tokens && bucket.used_tokens() == 0).into(),
            leases: (uses_tokens && self.blocks[0].kind == BucketKind::Lease).into(),
            ..Usage::default()
        }
    }

    /// Returns how long the tokens count, which is the longest time among the blocks.
    #[inline]
    fn lifetime_us(&self) -> u64 {
        self.blocks
            .iter()
            .map(|block| compute_lifetime_us(block.kind, block.window_ms))
            .max()
            .unwrap_or(0)
    }
}

/// Returns the duration from `now` until `time`, rounded up. It is 0 if `time` is `None` or has
/// passed.
#[inline]
fn compute_ms_until(time: Option<LocalTime>, now: LocalTime) -> u64 {
    time.map_or(0, |time| time.saturating_micros_since(now).div_ceil(1000))
}
