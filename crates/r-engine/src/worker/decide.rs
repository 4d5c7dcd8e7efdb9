//! Step 3 of the packet path: apply a new message to the store, encode its reply and log it.

use r_wire::{AmendmentItem, Check, Dialect, INSPECTION_LABEL, Message, Receipt};

use super::open::OpenedDatagram;
use crate::amendment::apply_amendment;
use crate::decide::{
    ClientContext, Lookahead, NativeBuffer, ResourceRef, Workspace, decide_request,
};
use crate::dedup::RequestSet;
use crate::engine::{Engine, WorkerState};
use crate::keyring::KeyEntry;
use crate::operation_log::{Operation, Source};
use crate::origin::Origin;
use crate::outcome::{Outcome, Verdict};
use crate::report::apply_report;
use crate::stats::WorkerStats;
use crate::time::Now;

/// Applies messages by type, and owns the buffers in which their replies are built.
#[derive(Default)]
pub struct Decider {
    workspace: Workspace,
    receipt_items: Vec<AmendmentItem>,
    pub native_buffer: NativeBuffer,
    /// Whether the current group's window entries are prefetched.
    pub prefetches_arena: bool,
}

impl Decider {
    /// Applies the message in `datagram` and appends its reply PDU to `out`. A report has no reply.
    /// `group_resources` are the resources of the datagram's whole group.
    #[inline]
    pub fn decide_message(
        &mut self,
        engine: &Engine,
        stats: &mut WorkerStats,
        datagram: &OpenedDatagram<'_, '_>,
        group_resources: &[ResourceRef],
        now: Now,
        out: &mut Vec<u8>,
    ) -> Outcome {
        let now = now.monotonic;
        let store = &engine.store;
        let key = datagram.key;
        let tenant = &key.tenant;
        let request_id = datagram.header.request_id;
        let origin = Origin::Client {
            quotas: &key.quotas,
        };

        let client = &ClientContext {
            store,
            key,
            request_id,
            resources: &group_resources[datagram.resource_range.clone()],
            lookahead: Lookahead::new(
                group_resources,
                datagram.resource_range.start,
                self.prefetches_arena,
            ),
            now,
        };

        match &datagram.message {
            Message::Request(request) => {
                let verdict = decide_request(client, request, &mut self.workspace, out);
                let has_cost = || request.resources.iter().any(|resource| resource.tokens > 0);
                if count_verdict(
                    stats,
                    key,
                    request.dialect,
                    request.label,
                    has_cost,
                    verdict,
                ) {
                    Outcome::Granted
                } else {
                    Outcome::Refused
                }
            }
            Message::Report(report) => {
                let dropped_count = apply_report(store, tenant, report, origin, now);
                stats.count_dropped_samples(key, dropped_count);
                Outcome::Reported
            }
            Message::Amendment(amendment) => {
                self.receipt_items.clear();
                apply_amendment(store, tenant, request_id, amendment, origin, now, |item| {
                    self.receipt_items.push(item);
                });
                Receipt::encode(&self.receipt_items, out);
                Outcome::Amended
            }
            Message::Native(batch) => {
                let queued_ms = now.saturating_micros_since(datagram.arrived_at) / 1000;
                let count_check = |check: &Check<'_>, verdict| {
                    let has_cost = || check.blocks.iter().any(|block| block.tokens > 0);
                    count_verdict(stats, key, key.dialect, check.label, has_cost, verdict)
                };
                let workspace = &mut self.workspace;
                self.native_buffer.decide_batch(
                    client,
                    batch,
                    queued_ms,
                    workspace,
                    count_check,
                    out,
                )
            }
        }
    }

    /// Returns the requests of `datagram`, which has just been decided, that charged nothing, or
    /// `None` if it changed no state.
    #[inline]
    pub fn get_uncharged_requests(
        &self,
        datagram: &OpenedDatagram<'_, '_>,
        outcome: Outcome,
    ) -> Option<&RequestSet> {
        match (outcome, &datagram.message) {
            (Outcome::Refused, _) => None,
            (_, Message::Native(_)) => Some(&self.native_buffer.uncharged_requests),
            _ => Some(&RequestSet::EMPTY),
        }
    }

    /// Adds `datagram`, which has just been decided, to the worker's digests. Unless it was refused,
    /// it changed state and its effect is also appended to the operation log.
    #[inline]
    pub fn record_in_log(
        &self,
        state: &mut WorkerState,
        datagram: &OpenedDatagram<'_, '_>,
        outcome: Outcome,
        now: Now,
    ) {
        let Some(writer) = &mut state.log_writer else {
            return;
        };
        let now = now.monotonic;
        let timestamp_ms = datagram.header.timestamp_ms;
        writer.add_to_digest(timestamp_ms, datagram.fingerprint, now);
        if outcome == Outcome::Refused {
            return;
        }

        let mut operation = Operation {
            tenant_index: datagram.key.tenant.index,
            request_id: datagram.header.request_id,
            timestamp_ms,
            applied_at: now,
            pdu: datagram.pdu,
        };
        let expires_at = if let Message::Native(_) = datagram.message {
            operation.pdu = &self.native_buffer.applied_pdu;
            now + self.native_buffer.applied_lifetime_us
        } else {
            operation.compute_expiry(&datagram.message)
        };
        writer.append_operation(&operation, Source::Client, expires_at, now);
    }

    /// Returns the number of buckets that requests have loaded from the arena since the last call.
    #[inline]
    pub fn take_arena_load_count(&mut self) -> usize {
        std::mem::take(&mut self.workspace.scratch.arena_load_count)
    }
}

/// Counts one decision, unless it is an operator's peek. Returns whether the client is told that the
/// request was granted.
#[inline]
fn count_verdict(
    stats: &mut WorkerStats,
    key: &KeyEntry,
    dialect: Dialect,
    label: Option<&[u8]>,
    has_cost: impl FnOnce() -> bool,
    mut verdict: Verdict,
) -> bool {
    if label == Some(INSPECTION_LABEL.as_bytes()) && !has_cost() {
        return verdict == Verdict::Granted || key.grants_all;
    }
    if verdict != Verdict::Granted && key.grants_all {
        stats.count_waived_refusal(key);
        verdict = Verdict::Granted;
    }
    stats.count_decision(key, dialect, verdict, label);
    verdict == Verdict::Granted
}
