//! Applying amendments to buckets: refunds, settles, credits, resets, renewals and releases.

use r_wire::{
    Amendment, AmendmentAction, AmendmentItem, BlockResult, BucketBlock, BucketKind, Message,
    NativeRequest, Operation, Reason, RequestId,
};

use crate::bucket::{
    Bucket, Credit, CreditAmount, Reservation, ResetMarker, WindowEntry, choose_granularity_us,
};
use crate::lifetime::{MAX_PERIOD_GRACE_MS, check_block, compute_lifetime_us};
use crate::origin::Origin;
use crate::store::{BucketScratch, Store};
use crate::tenant::Tenant;
use crate::time::LocalTime;
use crate::usage::Usage;

/// Allows for a peer that applied the grants before a credit slightly later than this node did.
const CREDIT_SKEW_US: u64 = 1_000_000;

/// Applies `amendment` to each of its buckets in order. Calls `on_applied` with each item of the
/// receipt, in which `tokens` is the number of tokens freed.
pub fn apply_amendment(
    store: &Store,
    tenant: &Tenant,
    request_id: RequestId,
    amendment: &Amendment<'_>,
    origin: Origin<'_>,
    now: LocalTime,
    mut on_applied: impl FnMut(AmendmentItem),
) {
    for item in amendment.items.iter() {
        let block = convert_item(item);
        let action = amendment.action;
        let (result, _) =
            apply_amendment_block(store, tenant, request_id, action, &block, origin, now);
        on_applied(AmendmentItem {
            tokens: result.freed_tokens.try_into().unwrap_or(u32::MAX),
            ..item
        });
    }
}

/// Applies `action` to the bucket of `block`. Returns its result, and the block to log if a peer or
/// a replay needs it.
///
/// In the logged block of a credit, `tokens` is what it freed, `limit` is the part of that from open
/// reservations, and `refunded_tokens` is what it did not use. That of a renewal has the lease's slots.
pub fn apply_amendment_block(
    store: &Store,
    tenant: &Tenant,
    request_id: RequestId,
    action: AmendmentAction,
    block: &BucketBlock,
    origin: Origin<'_>,
    now: LocalTime,
) -> (BlockResult, Option<BucketBlock>) {
    let key = store.make_key(tenant.index, block.id.0);
    let mut shard = store.lock_shard(key.shard_index);
    let now = shard.advance_clock(now);

    let applied_at = origin.effective_time(now);
    let mut update = BucketUpdate {
        tenant,
        origin,
        block,
        logged_block: *block,
        request_id,
        applied_at,
        expires_at: applied_at + compute_lifetime_us(block.kind, block.window_ms),
        now,
        acquired: Usage::default(),
    };
    let mut scratch = BucketScratch::default();
    let result = shard.buckets.update(&key, now, &mut scratch, |bucket| {
        let used_before = bucket.used_tokens();
        let reason = update.apply_action(bucket, action).err();
        bucket.expire(now);
        BlockResult {
            reason,
            used_tokens: bucket.used_tokens(),
            freed_tokens: used_before.saturating_sub(bucket.used_tokens()),
            ..BlockResult::default()
        }
    });
    scratch.usage_change -= update.acquired;
    scratch.commit_usage(tenant);

    // A peer may have the grant that a settle lacks here.
    let is_logged = matches!(
        (action, result.reason),
        (_, None) | (AmendmentAction::Settle(_), Some(Reason::NotFound))
    );
    (result, is_logged.then_some(update.logged_block))
}

/// Returns whether `message`, which a peer applied at `applied_at`, has a reset that only a bucket
/// merge can apply here. That is the case if a local window entry may combine tokens from before
/// and after the reset, as does a period that has more tokens than the reset freed on the peer.
pub fn needs_state_merge(
    store: &Store,
    tenant: &Tenant,
    datagram_id: RequestId,
    message: &Message<'_>,
    applied_at: LocalTime,
    now: LocalTime,
) -> bool {
    let has_entry_spanning = |request_id, block: BucketBlock| {
        let lifetime_us = compute_lifetime_us(block.kind, block.window_ms);
        let reset = ResetMarker::new(request_id, applied_at, lifetime_us);
        inspect_bucket(store, tenant, &block, now, |bucket| {
            if block.kind == BucketKind::Period {
                bucket.used_tokens() > block.tokens
            } else {
                bucket.has_entry_spanning(reset)
            }
        })
    };

    match message {
        Message::Amendment(amendment) if amendment.action == AmendmentAction::Reset => amendment
            .items
            .iter()
            .any(|item| has_entry_spanning(datagram_id, convert_item(item))),
        Message::Native(batch) => {
            let mut requests = batch.iter_requests().zip(0..=u8::MAX);
            requests.any(|(request, index)| match request {
                NativeRequest::Amend(amend) if amend.action == AmendmentAction::Reset => amend
                    .blocks
                    .iter()
                    .any(|block| has_entry_spanning(datagram_id.with_index(index), block)),
                _ => false,
            })
        }
        _ => false,
    }
}

/// Returns whether `message` has a credit. What a credit frees depends on the order of operations,
/// so nodes that apply one at different times must merge their buckets to agree.
pub fn has_credit(message: &Message<'_>) -> bool {
    has_matching_credit(message, |_, _| true)
}

/// Returns whether a logged `message` has a credit that freed more than the version that this node
/// applied could free.
pub fn has_larger_credit(
    store: &Store,
    tenant: &Tenant,
    datagram_id: RequestId,
    message: &Message<'_>,
    now: LocalTime,
) -> bool {
    has_matching_credit(message, |index, block| {
        inspect_bucket(store, tenant, block, now, |bucket| {
            bucket
                .records()
                .and_then(|records| records.credits.get(datagram_id.with_index(index)))
                .is_some_and(|credit| credit.requested_tokens < block.tokens)
        })
    })
}

/// Returns whether `predicate` accepts the request index and the block of any credit in `message`.
fn has_matching_credit(
    message: &Message<'_>,
    predicate: impl Fn(u8, &BucketBlock) -> bool,
) -> bool {
    let Message::Native(batch) = message else {
        return false;
    };
    let mut requests = batch.iter_requests().zip(0..=u8::MAX);
    batch.has_operation(Operation::Amend)
        && requests.any(|(request, index)| match request {
            NativeRequest::Amend(amend) => amend
                .blocks
                .iter()
                .any(|block| is_credit(amend.action, &block) && predicate(index, &block)),
            _ => false,
        })
}

/// Returns the result of `predicate` for the bucket of `block`.
fn inspect_bucket(
    store: &Store,
    tenant: &Tenant,
    block: &BucketBlock,
    now: LocalTime,
    predicate: impl Fn(&Bucket) -> bool,
) -> bool {
    let key = store.make_key(tenant.index, block.id.0);
    let mut scratch = BucketScratch::default();
    let result =
        store
            .lock_shard(key.shard_index)
            .buckets
            .maybe_update(&key, now, &mut scratch, |bucket| (predicate(bucket), false));
    scratch.commit_usage(tenant);
    result
}

fn convert_item(item: AmendmentItem) -> BucketBlock {
    BucketBlock::new(item.id, item.window_ms, u64::MAX, item.tokens.into())
}

/// A [`ResetMarker`] orders grants by their expiry, and the tokens of a period expire together. So
/// the reset of a period is a credit of all its tokens.
fn is_credit(action: AmendmentAction, block: &BucketBlock) -> bool {
    action == AmendmentAction::Credit
        || (action == AmendmentAction::Reset && block.kind == BucketKind::Period)
}

/// The application of an amendment to one bucket.
struct BucketUpdate<'a> {
    tenant: &'a Tenant,
    origin: Origin<'a>,
    block: &'a BucketBlock,
    logged_block: BucketBlock,
    request_id: RequestId,
    applied_at: LocalTime,
    /// When a token would expire that was granted at `applied_at`.
    expires_at: LocalTime,
    now: LocalTime,
    /// The quota that has been acquired for the update.
    acquired: Usage,
}

impl BucketUpdate<'_> {
    fn apply_action(&mut self, bucket: &mut Bucket, action: AmendmentAction) -> Result<(), Reason> {
        let tokens = self.block.tokens.min(BucketBlock::MAX_AMOUNT);
        let amendment = Reservation {
            expires_at: self.expires_at,
            changed_at: self.applied_at,
            ..Reservation::default()
        };

        match action {
            AmendmentAction::Refund(grant_id) => {
                let refund = Reservation {
                    refunded_tokens: tokens,
                    ..amendment
                };
                self.merge_amendment(bucket, grant_id, refund);
            }
            AmendmentAction::Release(grant_id) => {
                let release = Reservation {
                    refunded_tokens: BucketBlock::MAX_AMOUNT,
                    is_lease: true,
                    ..amendment
                };
                if !is_known_as(bucket, grant_id, false) {
                    self.merge_amendment(bucket, grant_id, release);
                }
            }
            AmendmentAction::Settle(grant_id) => return self.settle(bucket, grant_id, amendment),
            AmendmentAction::Renew { id, is_held } => return self.renew(bucket, id, is_held),
            AmendmentAction::Credit => self.credit(bucket, tokens),
            AmendmentAction::Reset if is_credit(action, self.block) => {
                // The compensation for a divergence is a lease, which a credit does not free.
                bucket.release_leases_until(self.applied_at);
                self.credit(bucket, BucketBlock::MAX_AMOUNT);
            }
            AmendmentAction::Reset => return self.reset(bucket),
        }
        Ok(())
    }

    /// Applies `amendment` to its grant, or stores it until the grant arrives.
    fn merge_amendment(&self, bucket: &mut Bucket, grant_id: RequestId, amendment: Reservation) {
        if bucket.get_reservation(grant_id).is_some() || self.may_add_record() {
            let records = bucket.get_or_insert_records();
            records.merge_reservation(grant_id, amendment);
        }
    }

    fn settle(
        &self,
        bucket: &mut Bucket,
        grant_id: RequestId,
        amendment: Reservation,
    ) -> Result<(), Reason> {
        check_block(self.block, self.origin)?;
        if is_known_as(bucket, grant_id, true) {
            return Err(Reason::NotFound);
        }

        // A repeat must not delay the expiry of the excess.
        let known = bucket
            .get_reservation(grant_id)
            .copied()
            .unwrap_or_default();
        if !known.is_settled || known.settled_tokens < self.block.tokens {
            let settlement = Reservation {
                is_settled: true,
                settled_tokens: self.block.tokens,
                excess_expires_at: self.expires_at,
                ..amendment
            };
            self.merge_amendment(bucket, grant_id, settlement);
        }
        known.has_grant.ok_or(Reason::NotFound)
    }

    fn renew(&mut self, bucket: &mut Bucket, id: RequestId, is_held: bool) -> Result<(), Reason> {
        check_block(self.block, self.origin)?;
        let tokens = match (bucket.get_reservation(id), self.origin) {
            (Some(lease), _) if lease.is_live_lease() => lease.granted_tokens,
            (Some(_), _) => return Err(Reason::NotFound),
            // A reset has given the slot to others. Its marker outlasts every lease that it removed.
            (None, Origin::Client { .. }) if !is_held || bucket.last_reset().is_some() => {
                return Err(Reason::NotFound);
            }
            (None, Origin::Peer { .. }) if !bucket.is_expiry_live(self.expires_at, self.now) => {
                return Err(Reason::NotFound);
            }
            // The holder, or the node that logged the renewal, knows that the lease was live.
            (None, _) => {
                self.acquire_quota(Usage {
                    buckets: (bucket.used_tokens() == 0).into(),
                    leases: 1,
                    ..Usage::default()
                })?;
                self.block.tokens.max(1)
            }
        };

        self.logged_block.tokens = tokens;
        let expires_at = self.expires_at;
        bucket.add_lease(id, WindowEntry { expires_at, tokens }, self.applied_at);
        Ok(())
    }

    /// Applies a client's credit of `tokens`, or a logged one.
    fn credit(&mut self, bucket: &mut Bucket, tokens: u64) {
        let lifetime_us = self.expires_at - self.applied_at;
        let (cutoff, mut max_expiry) = match self.block.kind {
            // Expiry times do not tell which of a period's tokens are older than the credit.
            BucketKind::Period => (
                LocalTime::ZERO,
                self.expires_at + MAX_PERIOD_GRACE_MS * 1000,
            ),
            BucketKind::Sliding | BucketKind::Lease => {
                let granularity_us = choose_granularity_us(lifetime_us, u64::MAX);
                (
                    self.expires_at,
                    self.expires_at + granularity_us + CREDIT_SKEW_US,
                )
            }
        };
        match self.origin {
            Origin::Peer { .. } if !bucket.is_expiry_live(self.expires_at, self.now) => return,
            Origin::Peer { .. } => {}
            Origin::Replay { .. } if self.expires_at <= self.now => return,
            Origin::Client { .. } | Origin::Replay { .. } => {
                max_expiry = max_expiry.max(bucket.empty_at().unwrap_or_default());
            }
        }

        // A logged credit frees no more than it did originally, because more tokens may now look
        // older than it, and those that it freed may have expired.
        let logged_amount = CreditAmount {
            tokens: self.block.tokens,
            open_tokens: self.block.limit,
        };
        let (requested_tokens, max_amount) = match self.origin {
            Origin::Client { .. } => (tokens, CreditAmount::UNLIMITED),
            Origin::Replay { .. } => (
                tokens.saturating_add(self.block.refunded_tokens),
                logged_amount,
            ),
            // A grant that arrives late may be one that `logged_amount` includes.
            Origin::Peer { .. } => (logged_amount.tokens, logged_amount),
        };

        let credit = Credit {
            applied_at: self.applied_at,
            cutoff,
            max_expiry,
            requested_tokens: requested_tokens.min(BucketBlock::MAX_AMOUNT),
            freed_tokens: 0,
        };
        let freed = bucket.apply_credit(self.request_id, credit, max_amount, self.may_add_record());
        self.logged_block = BucketBlock {
            tokens: freed.tokens,
            limit: freed.open_tokens,
            refunded_tokens: self.block.tokens.saturating_sub(freed.tokens),
            ..*self.block
        };
    }

    fn reset(&mut self, bucket: &mut Bucket) -> Result<(), Reason> {
        // A reset that frees tokens is always allowed.
        if bucket.used_tokens() == 0 && bucket.last_reset().is_none() {
            self.acquire_quota(Usage {
                reset_markers: 1,
                ..Usage::default()
            })?;
        }

        let lifetime_us = self.expires_at - self.applied_at;
        let mut reset = ResetMarker::new(self.request_id, self.applied_at, lifetime_us);
        // A client's reset must remove every token and supersede the previous reset, whatever
        // window it specifies. A peer's reset keeps the grants made here after `applied_at`.
        if let Origin::Client { .. } | Origin::Replay { .. } = self.origin {
            let after_last_reset = bucket.last_reset().map(|last| last.cutoff + 1);
            let min_cutoff = bucket.empty_at().max(after_last_reset);
            reset.cutoff = reset.cutoff.max(min_cutoff.unwrap_or(LocalTime::ZERO));
        }
        bucket.apply_reset(reset);
        Ok(())
    }

    fn may_add_record(&self) -> bool {
        !matches!(self.origin, Origin::Client { .. }) || self.tenant.may_add_record()
    }

    fn acquire_quota(&mut self, usage: Usage) -> Result<(), Reason> {
        if let Origin::Client { quotas } = self.origin {
            self.tenant
                .try_acquire_quota(usage, quotas)
                .ok_or(Reason::NoRoom)?;
            self.acquired = usage;
        }
        Ok(())
    }
}

/// Returns whether `bucket` has the grant `grant_id` as a lease, or as a reservation if `is_lease`
/// is `false`.
fn is_known_as(bucket: &Bucket, grant_id: RequestId, is_lease: bool) -> bool {
    bucket
        .get_reservation(grant_id)
        .is_some_and(|known| known.has_grant && known.is_lease == is_lease)
}
