//! Deciding a native `check`, and encoding its result.

use r_wire::{BucketBlock, Check, NativeResult, Operation};

use super::context::{ClientContext, RequestContext, RequestOptions};
use super::lockout::{apply_lockouts, read_lockouts};
use super::sample::sample_check;
use super::transaction::decide_atomically;
use super::workspace::Workspace;
use crate::outcome::Verdict;

/// Decides `check`, whose ID and resources are in `client`, and appends its result section to
/// `out`. Appends the charge of each lockout that a refusal starts to `started_lockouts`.
#[inline]
pub(super) fn decide_check(
    client: &ClientContext<'_>,
    check: &Check<'_>,
    workspace: &mut Workspace,
    started_lockouts: &mut Vec<BucketBlock>,
    out: &mut Vec<u8>,
) -> Verdict {
    let context = RequestContext {
        store: client.store,
        tenant: &client.key.tenant,
        request_id: client.request_id,
        options: RequestOptions::for_native(check.is_refundable),
        resources: client.resources,
    };

    // A tenant with `grant_all` is never refused, so it has no lockouts.
    let has_lockout =
        client.resources.iter().any(|block| block.has_lockout) && !client.key.grants_all;
    let verdict = if has_lockout {
        let lockouts = read_lockouts(client, check.blocks, &mut workspace.scratch);
        let prior_verdict = lockouts.compute_verdict();
        let verdict = decide_atomically(client, &context, check.guards, prior_verdict, workspace);
        apply_lockouts(client, &lockouts, workspace, started_lockouts);
        verdict
    } else {
        decide_atomically(client, &context, check.guards, Verdict::Granted, workspace)
    };
    sample_check(client, check, verdict, workspace);

    NativeResult::encode(
        Operation::Check,
        workspace.guards.iter().map(|guard| guard.latency_ms),
        workspace.outcomes.iter().map(|outcome| outcome.result),
        out,
    );
    verdict
}
