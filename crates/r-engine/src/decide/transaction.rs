//! The atomic update of all buckets of a request, using two-phase locking.

use parking_lot::MutexGuard;
use r_wire::{Blocks, Guard, Quotas};
use smallvec::SmallVec;

use super::charge::group_by_bucket;
use super::context::{ClientContext, RequestContext};
use super::workspace::{BlockOutcome, Workspace};
use crate::outcome::Verdict;
use crate::store::{BucketScratch, StoreShard};
use crate::time::LocalTime;
use crate::usage::Usage;

/// More than the number of blocks that fit in a datagram, so [`LockedShards`] never
/// allocates.
const MAX_LOCKED_SHARDS: usize = 64;

/// One locked shard for each item of [`RequestContext::resources_by_shard`], in the same order.
type LockedShards<'a> = SmallVec<MutexGuard<'a, StoreShard>, MAX_LOCKED_SHARDS>;

/// Checks `guards` and every bucket, and returns the combination of their verdicts with
/// `prior_verdict`. Charges the buckets if that is a grant. The results are left in `workspace`.
///
/// If the key has `grants_all`, the results are always those of a grant, but the returned verdict
/// is still that of the checks.
#[inline]
pub(super) fn decide_atomically(
    client: &ClientContext<'_>,
    context: &RequestContext<'_>,
    guards: Blocks<'_, Guard>,
    prior_verdict: Verdict,
    workspace: &mut Workspace,
) -> Verdict {
    let ClientContext { key, now, .. } = *client;

    workspace.guards.clear();
    let mut verdict = prior_verdict;
    for guard in guards.iter() {
        let mut guard = context.evaluate_guard(guard, now);
        if !guard.passes() {
            verdict = verdict.max(Verdict::Guard);
            if key.grants_all {
                // Clients compare each latency with its threshold.
                guard.latency_ms = guard.threshold_ms.saturating_sub(1);
            }
        }
        workspace.guards.push(guard);
    }

    // The transaction overwrites every outcome.
    workspace
        .outcomes
        .resize(context.resources.len(), BlockOutcome::default());
    if let [resource] = context.resources {
        let context = &RequestContext {
            resources: std::slice::from_ref(resource),
            ..*context
        };
        Transaction::<true>::new(client, context, workspace).execute(verdict, key.grants_all)
    } else {
        Transaction::<false>::new(client, context, workspace).execute(verdict, key.grants_all)
    }
}

/// Charges either all of a request's buckets or none. Every shard stays locked from its first check
/// until the last charge.
///
/// `HAS_ONE_BLOCK` only gives the most common request its own copy of the code, from which the
/// compiler removes the loops.
struct Transaction<'a, const HAS_ONE_BLOCK: bool> {
    context: &'a RequestContext<'a>,
    quotas: &'a Quotas,
    now: LocalTime,
    /// One result per resource block, in the order of the request.
    results: &'a mut [BlockOutcome],
    scratch: &'a mut BucketScratch,
}

impl<'a, const HAS_ONE_BLOCK: bool> Transaction<'a, HAS_ONE_BLOCK> {
    #[inline(always)]
    fn new(
        client: &ClientContext<'a>,
        context: &'a RequestContext<'a>,
        workspace: &'a mut Workspace,
    ) -> Self {
        Self {
            context,
            quotas: &client.key.quotas,
            now: client.now,
            results: &mut workspace.outcomes,
            scratch: &mut workspace.scratch,
        }
    }

    /// Checks every bucket and returns the combination of their verdicts with `guard_verdict`. The
    /// buckets are charged if that is a grant, or if `grants_all` is set.
    #[inline(always)]
    fn execute(&mut self, guard_verdict: Verdict, grants_all: bool) -> Verdict {
        loop {
            let mut shards = LockedShards::new();
            let verdict = self.lock_and_check(guard_verdict, &mut shards);
            match verdict {
                Some(Verdict::Granted) if self.context.resources.len() > 1 => {
                    self.charge_remaining(&mut shards);
                }
                Some(Verdict::Granted) | None => {}
                Some(_) if grants_all => self.force_grant(&mut shards),
                Some(_) => {}
            }

            shards.clear();
            self.scratch.commit_usage(self.context.tenant);
            if let Some(verdict) = verdict {
                return verdict;
            }
        }
    }

    /// Locks each shard and checks its buckets. The verdict is final once the last bucket has been
    /// checked, so a grant is charged to that bucket immediately, which saves a second lookup.
    ///
    /// Returns `None` if the request must be retried: the tenant was at a quota, but the check
    /// itself freed quota by removing expired state.
    #[inline(always)]
    fn lock_and_check(
        &mut self,
        mut verdict: Verdict,
        shards: &mut LockedShards<'a>,
    ) -> Option<Verdict> {
        let Self {
            context,
            quotas,
            results,
            scratch,
            ..
        } = self;
        debug_assert!(context.resources.is_sorted_by_key(|block| block.key));

        let mut acquired = Usage::default();
        let mut remaining_blocks = context.resources.len();
        for resources in context.resources_by_shard() {
            let mut shard = context.store.lock_shard(resources[0].key.shard_index);
            let now = shard.advance_clock(self.now);

            for charge in group_by_bucket(context, resources) {
                remaining_blocks -= charge.blocks.len();
                let buckets = &mut shard.buckets;
                buckets.maybe_update(charge.key(), now, scratch, |bucket| {
                    let bucket_verdict =
                        charge.check_limits(bucket, quotas, now, &mut acquired, results);
                    verdict = verdict.max(bucket_verdict);

                    let is_charged = remaining_blocks == 0
                        && verdict == Verdict::Granted
                        && charge.changes_bucket();
                    if is_charged {
                        charge.apply_to(bucket, now);
                        charge.write_results(bucket, now, results);
                    }
                    ((), is_charged)
                });
            }
            shards.push(shard);
        }

        let has_freed_quota = scratch.usage_change.buckets < 0;
        // The acquired quota is already part of the tenant's usage, and a charge counts it again.
        // Subtracting it here cancels the double count, or releases it if nothing is charged.
        scratch.usage_change -= acquired;

        let must_retry = verdict == Verdict::NoRoom && has_freed_quota;
        (!must_retry).then_some(verdict)
    }

    /// Charges every bucket but the last, which [`lock_and_check`](Self::lock_and_check) has
    /// charged.
    #[inline(always)]
    fn charge_remaining(&mut self, shards: &mut LockedShards<'a>) {
        let Self {
            context,
            results,
            scratch,
            ..
        } = self;

        let mut remaining_blocks = context.resources.len();
        for (resources, shard) in context.resources_by_shard().zip(shards) {
            let now = shard.advance_clock(self.now);
            for charge in group_by_bucket(context, resources) {
                remaining_blocks -= charge.blocks.len();
                if remaining_blocks > 0 && charge.changes_bucket() {
                    shard.buckets.update(charge.key(), now, scratch, |bucket| {
                        charge.apply_to(bucket, now);
                        charge.write_results(bucket, now, results);
                    });
                }
            }
        }
    }

    /// Grants a request that failed its checks, for a tenant with `grant_all`.
    #[inline(always)]
    fn force_grant(&mut self, shards: &mut LockedShards<'a>) {
        for (resources, shard) in self.context.resources_by_shard().zip(shards) {
            for charge in group_by_bucket(self.context, resources) {
                charge.force_grant(shard, self.quotas, self.now, self.scratch, self.results);
            }
        }
    }
}
