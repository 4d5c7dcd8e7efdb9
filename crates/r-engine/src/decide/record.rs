//! The native operation `record`, which charges a bucket without checking its limit.
//!
//! A record with an ID is a reservation. Reservations merge by ID, so it counts once, however often
//! and by whichever path it reaches a node. A record without one is charged like a plain grant.

use r_wire::{BlockResult, BucketBlock, BucketKind, Reason, RecordHeader, RequestId};

use crate::bucket::{Bucket, Reservation, WindowEntry};
use crate::lifetime::{check_block, choose_entry_granularity_us, compute_lifetime_us};
use crate::origin::Origin;
use crate::store::{BucketScratch, Store};
use crate::tenant::Tenant;
use crate::time::LocalTime;
use crate::usage::Usage;

/// Applies one block of a record. Returns its result, and the block to log if the bucket changed.
pub fn apply_record_block(
    store: &Store,
    tenant: &Tenant,
    request_id: RequestId,
    header: &RecordHeader,
    block: &BucketBlock,
    origin: Origin<'_>,
    now: LocalTime,
) -> (BlockResult, Option<BucketBlock>) {
    let key = store.make_key(tenant.index, block.id.0);
    let mut shard = store.lock_shard(key.shard_index);
    let now = shard.advance_clock(now);

    let mut scratch = BucketScratch::default();
    let mut acquired = Usage::default();
    let outcome = shard
        .buckets
        .maybe_update(&key, now, &mut scratch, |bucket| {
            let charge_result =
                charge_bucket(bucket, tenant, request_id, header, block, origin, now);
            let empty_at = bucket.empty_at().unwrap_or(now);
            let result = BlockResult {
                used_tokens: bucket.used_tokens(),
                empty_after_ms: empty_at.saturating_micros_since(now).div_ceil(1000),
                reason: charge_result.err(),
                ..BlockResult::default()
            };
            let usage = charge_result.ok().flatten();
            acquired = usage.unwrap_or_default();
            ((result, usage.map(|_| *block)), usage.is_some())
        });
    scratch.usage_change -= acquired;
    scratch.commit_usage(tenant);
    outcome
}

/// Charges `block` unless it is empty, has expired or predates a reset. If it was charged, returns
/// the quota that it acquired.
fn charge_bucket(
    bucket: &mut Bucket,
    tenant: &Tenant,
    request_id: RequestId,
    header: &RecordHeader,
    block: &BucketBlock,
    origin: Origin<'_>,
    now: LocalTime,
) -> Result<Option<Usage>, Reason> {
    check_block(block, origin)?;
    if block.kind == BucketKind::Lease {
        return Err(Reason::NeverFits);
    }

    let applied_at = origin.effective_time(now);
    let lifetime_us = compute_lifetime_us(block.kind, block.window_ms);
    let entry = WindowEntry {
        expires_at: applied_at + lifetime_us.saturating_sub(header.age_ms.saturating_mul(1000)),
        tokens: block.tokens,
    };
    // Operations that are applied in their original order follow any reset, whatever its cutoff.
    let is_live = if header.age_ms == 0 && !matches!(origin, Origin::Peer { .. }) {
        entry.expires_at > now
    } else {
        bucket.is_expiry_live(entry.expires_at, now)
    };
    if entry.tokens == 0 || !is_live {
        return Ok(None);
    }

    let mut acquired = Usage::default();
    if let Origin::Client { quotas } = origin {
        let uses_tokens = header.id.is_none() || block.tokens > block.refunded_tokens;
        acquired.buckets = (uses_tokens && bucket.used_tokens() == 0).into();
        // Without its reservation, a record with an ID would be charged again if it is repeated.
        let lacks_record = header
            .id
            .is_some_and(|id| bucket.get_reservation(id).is_none() && !tenant.may_add_record());
        if lacks_record || !tenant.try_acquire_quota(acquired, quotas) {
            return if uses_tokens {
                Err(Reason::NoRoom)
            } else {
                Ok(None)
            };
        }
    }

    // A block that states no limit may belong to a bucket with any.
    let limit = if block.limit == 0 {
        u64::MAX
    } else {
        block.limit
    };
    let granularity_us =
        choose_entry_granularity_us(bucket, tenant, block.kind, lifetime_us, limit);
    let used_at = applied_at.saturating_sub(header.age_ms.saturating_mul(1000));
    if let Some(id) = header.id {
        let reservation = Reservation {
            refunded_tokens: block.refunded_tokens.min(BucketBlock::MAX_AMOUNT),
            ..Reservation::for_grant(entry, applied_at)
        };
        bucket.merge_grant(id, reservation, granularity_us, used_at);
    } else {
        bucket.add_grant(entry, granularity_us, used_at);
        // The client's write-back of this request may have arrived first.
        bucket.cancel_reservation(request_id);
    }
    Ok(Some(acquired))
}
