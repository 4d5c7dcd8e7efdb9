//! How long the tokens of each kind of bucket count.

use r_wire::{BucketBlock, BucketKind, Reason};

use crate::bucket::{
    Bucket, OPEN_RETENTION_US, SINGLE_ENTRY_GRANULARITY_US, choose_granularity_at_memory_limit_us,
    choose_granularity_us,
};
use crate::origin::Origin;
use crate::tenant::Tenant;

/// A calendar period's tokens outlast it by this fraction of its remaining time, within the bounds
/// below, so that a client whose clock is behind still finds them.
const PERIOD_GRACE_DIVISOR: u64 = 16;
/// Two clients' clocks can differ by twice the default timestamp tolerance.
const MIN_PERIOD_GRACE_MS: u64 = 15_000;
pub const MAX_PERIOD_GRACE_MS: u64 = 3_600_000;

/// Returns the time from a grant until its tokens expire.
#[inline]
pub fn compute_lifetime_us(kind: BucketKind, window_ms: u64) -> u64 {
    let window_ms = window_ms.min(BucketBlock::MAX_WINDOW_MS);
    let grace_ms = match kind {
        BucketKind::Sliding | BucketKind::Lease => 0,
        BucketKind::Period => {
            (window_ms / PERIOD_GRACE_DIVISOR).clamp(MIN_PERIOD_GRACE_MS, MAX_PERIOD_GRACE_MS)
        }
    };
    (window_ms + grace_ms) * 1000
}

/// Returns the time until the last effect of a native request expires. `blocks` yields the kind and
/// the window in milliseconds of each of its blocks.
#[inline]
pub fn compute_request_lifetime_us(
    blocks: impl Iterator<Item = (BucketKind, u64)>,
    is_refundable: bool,
) -> u64 {
    blocks
        .map(|(kind, window_ms)| compute_lifetime_us(kind, window_ms))
        .fold(u64::from(is_refundable) * OPEN_RETENTION_US, u64::max)
}

/// Returns the granularity with which to add tokens that count for `lifetime_us` to `bucket`.
#[inline]
pub fn choose_entry_granularity_us(
    bucket: &Bucket,
    tenant: &Tenant,
    kind: BucketKind,
    lifetime_us: u64,
    limit: u64,
) -> u64 {
    if kind == BucketKind::Period {
        SINGLE_ENTRY_GRANULARITY_US
    } else if tenant.is_at_memory_limit() {
        choose_granularity_at_memory_limit_us(lifetime_us, bucket.entries().len())
    } else {
        choose_granularity_us(lifetime_us, limit)
    }
}

/// Fails with [`Reason::NeverFits`] unless the window and the tokens of `block` may be charged.
pub fn check_block(block: &BucketBlock, origin: Origin<'_>) -> Result<(), Reason> {
    let window_quota_ms = match origin {
        Origin::Client { quotas } => quotas.get_max_window_ms(),
        Origin::Peer { .. } | Origin::Replay { .. } => u64::MAX,
    };
    let max_window_ms = window_quota_ms.min(BucketBlock::MAX_WINDOW_MS);
    ((1..=max_window_ms).contains(&block.window_ms) && block.tokens <= BucketBlock::MAX_AMOUNT)
        .ok_or(Reason::NeverFits)
}
