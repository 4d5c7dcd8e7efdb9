//! Lockouts. Each is an ordinary bucket that holds one token from its owner's first refusal, so it
//! is stored, repaired and reset like any other.

use r_wire::{BucketBlock, BucketBlocks, Lockout, Reason, RecordHeader};
use smallvec::SmallVec;

use super::context::ClientContext;
use super::record::apply_record_block;
use super::workspace::Workspace;
use crate::origin::Origin;
use crate::outcome::Verdict;
use crate::store::BucketScratch;

/// More than the number of blocks with a lockout that fit in a datagram.
const MAX_LOCKOUTS: usize = 32;

struct LockoutState {
    block_index: usize,
    lockout: Lockout,
    /// 0 unless the lockout is in effect.
    remaining_ms: u64,
    /// A request that only reads its bucket starts no lockout.
    has_cost: bool,
}

/// The state of a request's lockouts before the request is decided.
pub(super) struct Lockouts(SmallVec<LockoutState, MAX_LOCKOUTS>);

impl Lockouts {
    pub fn compute_verdict(&self) -> Verdict {
        let is_too_long = |state: &LockoutState| {
            !(1..=BucketBlock::MAX_WINDOW_MS).contains(&state.lockout.duration_ms)
        };
        if self.0.iter().any(is_too_long) {
            Verdict::NeverFits
        } else if self.0.iter().any(|state| state.remaining_ms > 0) {
            Verdict::OverLimit
        } else {
            Verdict::Granted
        }
    }
}

pub(super) fn read_lockouts(
    client: &ClientContext<'_>,
    blocks: BucketBlocks<'_>,
    scratch: &mut BucketScratch,
) -> Lockouts {
    let states = blocks
        .iter()
        .enumerate()
        .filter_map(|(block_index, block)| {
            let lockout = block.lockout?;
            Some(LockoutState {
                block_index,
                lockout,
                remaining_ms: read_remaining_ms(client, lockout, scratch),
                has_cost: block.tokens > 0,
            })
        });
    Lockouts(states.collect())
}

/// Starts the lockout of each block that was over its limit, and appends its charge to `started`.
/// Adds every lockout that is in effect to its block's result.
pub(super) fn apply_lockouts(
    client: &ClientContext<'_>,
    lockouts: &Lockouts,
    workspace: &mut Workspace,
    started: &mut Vec<BucketBlock>,
) {
    for state in &lockouts.0 {
        let result = &mut workspace.outcomes[state.block_index].result;
        if !(1..=BucketBlock::MAX_WINDOW_MS).contains(&state.lockout.duration_ms) {
            result.reason = Some(Reason::NeverFits);
            continue;
        }

        let mut remaining_ms = state.remaining_ms;
        if remaining_ms == 0 && state.has_cost && result.reason == Some(Reason::OverLimit) {
            remaining_ms = start_lockout(client, state.lockout, started);
        }
        if remaining_ms > 0 && result.reason != Some(Reason::NeverFits) {
            result.reason = Some(Reason::LockedOut);
            result.wait_ms = result.wait_ms.max(remaining_ms);
        }
    }
}

fn read_remaining_ms(
    client: &ClientContext<'_>,
    lockout: Lockout,
    scratch: &mut BucketScratch,
) -> u64 {
    let tenant = &client.key.tenant;
    let key = client.store.make_key(tenant.index, lockout.id.0);
    let mut shard = client.store.lock_shard(key.shard_index);
    let now = shard.advance_clock(client.now);
    let ends_at = shard
        .buckets
        .maybe_update(&key, now, scratch, |bucket| (bucket.empty_at(), false));
    scratch.commit_usage(tenant);
    ends_at.map_or(0, |time| time.saturating_micros_since(now).div_ceil(1000))
}

/// Returns the lockout's remaining time. It is 0 if the tenant has no quota for another bucket.
fn start_lockout(
    client: &ClientContext<'_>,
    lockout: Lockout,
    started: &mut Vec<BucketBlock>,
) -> u64 {
    // The key's window quota limits buckets, and must not silently disable a longer lockout.
    let mut quotas = client.key.quotas;
    quotas.window_ms = None;

    let (result, applied_block) = apply_record_block(
        client.store,
        &client.key.tenant,
        client.request_id,
        &RecordHeader::default(),
        &BucketBlock::new(lockout.id, lockout.duration_ms, 1, 1),
        Origin::Client { quotas: &quotas },
        client.now,
    );
    started.extend(applied_block);
    result.empty_after_ms
}
