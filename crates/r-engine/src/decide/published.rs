//! Deciding a published request, and encoding its reply.

use r_wire::{Details, Dialect, Reply, Request, Resource, ResourceResult};

use super::context::{ClientContext, RequestContext, RequestOptions};
use super::sample::sample_request;
use super::transaction::decide_atomically;
use super::workspace::{BlockOutcome, Workspace};
use crate::outcome::Verdict;

/// Decides `request`, charges its buckets if it is granted, and appends the reply PDU to `out`.
/// See [`decide_atomically`] for the verdict.
#[inline]
pub fn decide_request(
    client: &ClientContext<'_>,
    request: &Request<'_>,
    workspace: &mut Workspace,
    out: &mut Vec<u8>,
) -> Verdict {
    let mut lookahead = client.lookahead;
    lookahead.advance(client.store, client.resources.len());

    let context = RequestContext {
        store: client.store,
        tenant: &client.key.tenant,
        request_id: client.request_id,
        options: RequestOptions::for_published(request),
        resources: client.resources,
    };
    let verdict = decide_atomically(
        client,
        &context,
        request.guards,
        Verdict::Granted,
        workspace,
    );
    sample_request(client, request, verdict, workspace);

    let results = &mut workspace.published_results;
    results.clear();
    for (resource, outcome) in request.resources.iter().zip(&workspace.outcomes) {
        results.push(build_result(request, &resource, outcome));
    }
    Reply::encode(
        request.dialect,
        &workspace.guards,
        results,
        request.options,
        out,
    );
    verdict
}

#[inline]
fn build_result(
    request: &Request<'_>,
    resource: &Resource,
    outcome: &BlockOutcome,
) -> ResourceResult {
    let result = &outcome.result;
    ResourceResult {
        id: resource.id,
        window: resource.window,
        used: result.used_tokens.try_into().unwrap_or(u32::MAX),
        deficit: outcome.deficit.try_into().unwrap_or(u16::MAX),
        details: request.options.details.then(|| Details {
            wait: to_window_units(request.dialect, result.wait_ms),
            empty_after: to_window_units(request.dialect, result.empty_after_ms),
            reason: result.reason,
        }),
    }
}

#[inline]
fn to_window_units(dialect: Dialect, duration_ms: u64) -> u32 {
    let window_units = dialect.ms_to_window_units(duration_ms);
    window_units.try_into().unwrap_or(u32::MAX)
}
