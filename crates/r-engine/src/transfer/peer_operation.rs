//! Applying an operation from a peer's log exactly once.
//!
//! The dedup cache identifies the operations of the last few seconds that this node already has, and
//! its own log identifies older ones. For that, the log must have every operation that the buckets
//! include, also if its tokens came from a state merge.

use r_wire::{Message, NativeRequest, RequestId};

use crate::amendment::{apply_amendment, has_credit, has_larger_credit, needs_state_merge};
use crate::corrupt_chunk::CorruptChunk;
use crate::decide::{NativeBuffer, ResourceRef, apply_past_batch, apply_past_request};
use crate::dedup::{DedupEntry, DedupResult, ReplyHandle, RequestSet};
use crate::engine::Engine;
use crate::operation_log::{HistoryLookup, HistorySource, Operation, Source};
use crate::origin::Origin;
use crate::report::apply_report;
use crate::settings::MIN_DUPLICATE_MARGIN_MS;
use crate::tenant::Tenant;
use crate::time::{LocalTime, Now};

pub enum ApplyResult {
    /// This node had missed the operation, and has now applied it.
    Applied {
        /// Whether equal digests do not imply equal counts afterwards: it was too old to be added to
        /// them, or has a credit.
        needs_resync: bool,
    },
    /// This node has already processed the operation, or the operation has expired.
    Duplicate,
    /// The operation cannot be applied safely, so only a merge of the peer's buckets can recover
    /// it.
    NeedsMerge,
    /// The operation was not applied, but was logged because the merge that follows adds its effect.
    LoggedForMerge { uncharged_requests: RequestSet },
}

/// An operation from a peer, with its tenant index and its time converted to this node's.
pub struct PeerOperation<'a> {
    pub tenant: &'a Tenant,
    pub operation: Operation<'a>,
    pub fingerprint: u64,
    /// Whether the peer's buckets, which include the operation, follow it in the stream.
    pub precedes_merge: bool,
}

impl PeerOperation<'_> {
    /// Applies the operation unless this node has already processed it. `resources` is working
    /// memory that the caller can reuse.
    pub fn apply(
        &self,
        engine: &Engine,
        resources: &mut Vec<ResourceRef>,
        now: Now,
    ) -> Result<ApplyResult, CorruptChunk> {
        let message = Message::decode(self.operation.pdu).map_err(|_| CorruptChunk)?;
        let result = self.apply_if_new(engine, message, resources, now)?;

        // Nodes that ordered a credit differently log different amounts for it. A mixture of their
        // logs can free too little, and only a merge can correct an operation that was applied.
        let request_id = self.operation.request_id;
        let needs_merge = matches!(result, ApplyResult::Duplicate)
            && !self.precedes_merge
            && has_larger_credit(
                &engine.store,
                self.tenant,
                request_id,
                &message,
                now.monotonic,
            );
        Ok(if needs_merge {
            ApplyResult::NeedsMerge
        } else {
            result
        })
    }

    fn apply_if_new(
        &self,
        engine: &Engine,
        message: Message<'_>,
        resources: &mut Vec<ResourceRef>,
        now: Now,
    ) -> Result<ApplyResult, CorruptChunk> {
        let Self {
            tenant, operation, ..
        } = self;
        let Operation {
            request_id,
            timestamp_ms,
            applied_at,
            ..
        } = *operation;

        // The peer may have counted the record of a request that only this node has granted. The
        // refunded form is also logged, so that a replay does not depend on the dedup cache.
        let mut native_buffer = NativeBuffer::default();
        let mut pdu = operation.pdu;
        let mut message = message;
        if let Message::Native(batch) = &message {
            native_buffer.find_granted_originals(&engine.dedup, tenant, batch);
            if let Some(refunded_pdu) = native_buffer.refund_granted_originals(batch) {
                pdu = refunded_pdu;
                message = Message::decode(pdu).map_err(|_| CorruptChunk)?;
            }
        }
        let operation = &Operation { pdu, ..*operation };

        let expires_at = operation.compute_expiry(&message);
        let dedup_key = engine.dedup.make_key(tenant.index, self.fingerprint);
        let is_recent = engine.can_deduplicate(timestamp_ms, applied_at, now);
        let dedup_expires_at = engine.accept_operation(tenant, timestamp_ms, applied_at, now);
        let now = now.monotonic;

        // 1. Find out whether this node has the operation. `merge_result` is set if it must not be
        // applied, but must be logged because the merge may add its tokens.
        let mut shard = engine.dedup.lock_shard(dedup_key);
        let (needs_history, mut merge_result) = match shard.look_up(dedup_key, dedup_expires_at) {
            // This node refused the request, or imported only its fingerprint.
            DedupResult::Duplicate(_) if self.precedes_merge && !shard.is_logged(dedup_key) => {
                (false, Some(ApplyResult::Duplicate))
            }
            DedupResult::Duplicate(_) => {
                // The merge adds the tokens of any request that only the peer granted.
                if self.precedes_merge && matches!(message, Message::Native(_)) {
                    shard.mark_logged(dedup_key, &find_uncharged_requests(&message), now);
                }
                return Ok(ApplyResult::Duplicate);
            }
            DedupResult::New => (!is_recent, None),
            DedupResult::Evicted => (true, None),
        };
        drop(shard);

        let uncharged_requests = find_uncharged_requests(&message);

        // The lock keeps another import from applying the same operation meanwhile.
        let mut history = needs_history.then(|| engine.history.lock());
        if let Some(history) = &mut history {
            if !engine.log.is_unexpired(expires_at, now) {
                return Ok(ApplyResult::Duplicate);
            }
            let source = HistorySource {
                log: &engine.log,
                store: &engine.store,
                pool: &engine.transfer_memory.history,
                seal_log: &|| _ = engine.seal_log(now),
            };
            match history.look_up(&source, operation, self.get_margin_ms(&message), now) {
                HistoryLookup::Absent => {}
                HistoryLookup::Present => return Ok(ApplyResult::Duplicate),
                HistoryLookup::AbsentFromLog if self.precedes_merge => {
                    merge_result = Some(ApplyResult::LoggedForMerge { uncharged_requests });
                }
                HistoryLookup::AbsentFromLog | HistoryLookup::Unknown => {
                    return Ok(ApplyResult::NeedsMerge);
                }
            }
        }

        // 2. Apply it. A worker may have received it since the first lookup.
        let mut state = engine.get_import_worker_state().lock();
        let mut shard = engine.dedup.lock_shard(dedup_key);
        let lookup = shard.look_up(dedup_key, dedup_expires_at);
        if let DedupResult::Duplicate(_) = lookup {
            if !self.precedes_merge || shard.is_logged(dedup_key) {
                return Ok(ApplyResult::Duplicate);
            }
            shard.mark_logged(dedup_key, &uncharged_requests, now);
            merge_result = Some(ApplyResult::Duplicate);
        }

        let (source, result) = match (merge_result, &message) {
            (Some(result), _) => (Source::Merge, result),
            (None, _) if matches!(lookup, DedupResult::Evicted) && !needs_history => {
                return Ok(ApplyResult::NeedsMerge);
            }
            (None, _)
                if needs_state_merge(
                    &engine.store,
                    tenant,
                    request_id,
                    &message,
                    applied_at,
                    now,
                ) =>
            {
                if !self.precedes_merge {
                    return Ok(ApplyResult::NeedsMerge);
                }
                // A reset can be applied again, but the other requests of its datagram cannot.
                (
                    Source::Merge,
                    ApplyResult::LoggedForMerge { uncharged_requests },
                )
            }
            (None, _) => {
                let origin = Origin::Peer { applied_at };
                apply_message(engine, tenant, request_id, &message, origin, resources, now);
                if matches!(lookup, DedupResult::New) && dedup_expires_at > now {
                    let entry = DedupEntry::new(dedup_key, ReplyHandle::NONE, dedup_expires_at);
                    shard.insert(entry, Some(&uncharged_requests), now);
                }
                let needs_resync = !is_recent || has_credit(&message);
                (Source::Peer, ApplyResult::Applied { needs_resync })
            }
        };
        drop(shard);

        // 3. Log it, also for any peer that can reach this node but not the operation's source.
        if let Some(history) = &mut history {
            history.insert(&engine.store, operation);
        }
        if let Some(writer) = &mut state.log_writer {
            if is_recent && source == Source::Peer {
                writer.add_to_digest(timestamp_ms, self.fingerprint, now);
            }
            writer.append_operation(operation, source, expires_at, now);
        }
        engine.unlock_worker_state(state, now);
        Ok(result)
    }

    /// Returns by how much the timestamp of a retransmission of `message` can differ.
    fn get_margin_ms(&self, message: &Message<'_>) -> u64 {
        message
            .dedup_ttl_ms()
            .clamp(MIN_DUPLICATE_MARGIN_MS, self.tenant.duplicate_margin_ms())
            .into()
    }
}

/// Returns the requests of a logged `message` that charged nothing: its placeholders, and the refused
/// checks that started a lockout.
pub fn find_uncharged_requests(message: &Message<'_>) -> RequestSet {
    let mut requests = RequestSet::EMPTY;
    if let Message::Native(batch) = message {
        for (request, index) in batch.iter_requests().zip(0..=u8::MAX) {
            match request {
                NativeRequest::Unsupported => requests.insert(index),
                NativeRequest::Record(record)
                    if record.header.id.is_none() && record.header.original_index.is_some() =>
                {
                    requests.insert(index);
                }
                _ => {}
            }
        }
    }
    requests
}

/// Applies a message that a node has already accepted, so that no limit or quota applies.
pub fn apply_message(
    engine: &Engine,
    tenant: &Tenant,
    request_id: RequestId,
    message: &Message<'_>,
    origin: Origin<'_>,
    resources: &mut Vec<ResourceRef>,
    now: LocalTime,
) {
    let store = &engine.store;
    match message {
        Message::Request(request) => {
            apply_past_request(store, tenant, request_id, request, origin, resources, now);
        }
        Message::Report(report) => {
            apply_report(store, tenant, report, origin, now);
        }
        Message::Native(batch) => {
            apply_past_batch(store, tenant, request_id, batch, origin, resources, now);
        }
        Message::Amendment(amendment) => {
            apply_amendment(store, tenant, request_id, amendment, origin, now, |_| ());
        }
    }
}
