//! Adds the decisions that the sampler selects to the tenant's heavy hitters.

use r_wire::{BlockResult, BucketBlock, Check, Guard, INSPECTION_LABEL, Request};
use smallvec::SmallVec;

use super::context::ClientContext;
use super::workspace::Workspace;
use crate::outcome::Verdict;
use crate::top::{BucketDetails, GuardDetails, Key, Label, Weights};

/// More than the number of blocks that fit in a datagram.
const MAX_BLOCKS: usize = 64;

/// Counts `request`, whose results are in `workspace`, if it is selected.
#[inline]
pub(super) fn sample_request(
    client: &ClientContext<'_>,
    request: &Request<'_>,
    verdict: Verdict,
    workspace: &mut Workspace,
) {
    if let Some(weights) = select_decision(client, verdict, workspace) {
        let list_blocks = || {
            request.resources.iter().map(|resource| {
                let window_ms = u64::from(resource.window) * request.dialect.window_unit_ms();
                BucketBlock::new(
                    resource.id,
                    window_ms,
                    resource.limit.into(),
                    resource.tokens.into(),
                )
            })
        };
        add_sample(client, weights, request.label, list_blocks, workspace);
    }
}

/// Counts `check`, whose results are in `workspace`, if it is selected.
#[inline]
pub(super) fn sample_check(
    client: &ClientContext<'_>,
    check: &Check<'_>,
    verdict: Verdict,
    workspace: &mut Workspace,
) {
    if let Some(weights) = select_decision(client, verdict, workspace) {
        add_sample(
            client,
            weights,
            check.label,
            || check.blocks.iter(),
            workspace,
        );
    }
}

#[inline]
fn select_decision(
    client: &ClientContext<'_>,
    verdict: Verdict,
    workspace: &mut Workspace,
) -> Option<Weights> {
    let is_refused = verdict != Verdict::Granted;
    workspace
        .sampler
        .select_decision(client.key.tenant.index, is_refused, client.now)
}

/// `list_blocks` yields the request's buckets in wire order.
#[cold]
#[inline(never)]
fn add_sample<I: Iterator<Item = BucketBlock>>(
    client: &ClientContext<'_>,
    weights: Weights,
    label: Option<&[u8]>,
    list_blocks: impl Fn() -> I,
    workspace: &Workspace,
) {
    // A request whose buckets all have a cost of zero is a peek, and an empty one is a probe.
    let has_cost = client.resources.iter().any(|resource| resource.tokens > 0);
    let has_only_guards = client.resources.is_empty() && !workspace.guards.is_empty();
    if !has_cost && (!has_only_guards || label == Some(INSPECTION_LABEL.as_bytes())) {
        return;
    }

    let tenant = &client.key.tenant;
    let label = Label::new(label.unwrap_or_default());
    let make_key = |id| Key {
        id,
        hash: client.store.make_key(tenant.index, id).hash,
    };

    tenant
        .top
        .update_or_create(client.now, |tables, growth_limit| {
            tables.add_totals(weights);

            let mut previous_ids = SmallVec::<_, MAX_BLOCKS>::new();
            for (block, outcome) in list_blocks().zip(&workspace.outcomes) {
                // A large cost is split over several blocks of one bucket.
                if previous_ids.contains(&block.id) {
                    continue;
                }
                previous_ids.push(block.id);

                let key = make_key(block.id.0);
                let details = BucketDetails::new(&block, label, client.now);
                if weights.checks > 0 {
                    tables
                        .busiest
                        .add_count(key, weights.checks, details, growth_limit);
                }
                if weights.refusals > 0 && has_bucket_refused(client, &block, &outcome.result) {
                    tables
                        .refused
                        .add_count(key, weights.refusals, details, growth_limit);
                }
            }

            for (index, &guard) in workspace.guards.iter().enumerate() {
                let shares_tracker = |other: &&Guard| other.tracker.id == guard.tracker.id;
                if workspace.guards[..index]
                    .iter()
                    .any(|other| shares_tracker(&other))
                {
                    continue;
                }

                let key = make_key(guard.tracker.id.0);
                let details = GuardDetails { guard, label };
                if weights.checks > 0 {
                    tables
                        .guard_checks
                        .add_count(key, weights.checks, details, growth_limit);
                }
                let mut tracker_guards = workspace.guards[index..].iter().filter(shares_tracker);
                if weights.refusals > 0
                    && tracker_guards.any(|guard| has_guard_failed(client, guard))
                {
                    tables
                        .guard_refusals
                        .add_count(key, weights.refusals, details, growth_limit);
                }
            }
        });
}

fn has_bucket_refused(
    client: &ClientContext<'_>,
    block: &BucketBlock,
    result: &BlockResult,
) -> bool {
    if !client.key.grants_all {
        return result.reason.is_some();
    }
    // The result is that of a grant. The bucket was charged past its limit, or could not be charged.
    !(block.tokens..=block.limit).contains(&result.used_tokens)
}

fn has_guard_failed(client: &ClientContext<'_>, guard: &Guard) -> bool {
    if !client.key.grants_all {
        return !guard.passes();
    }
    // The result has a latency that passes, so the tracker is read again.
    let tenant_index = client.key.tenant.index;
    client
        .store
        .read_latency_ms(tenant_index, &guard.tracker, client.now)
        >= guard.threshold_ms
}
