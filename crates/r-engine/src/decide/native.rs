//! Applying the requests of a client's native PDU, and encoding its reply.

use r_wire::{
    Amend, BlockResult, BucketBlock, Check, NativeBatch, NativeReply, NativeRequest, NativeResult,
    Operation, Record, RecordHeader, RequestId,
};

use super::check::decide_check;
use super::context::ClientContext;
use super::record::apply_record_block;
use super::resource_ref::take_request;
use super::workspace::Workspace;
use crate::amendment::apply_amendment_block;
use crate::dedup::{DedupCache, RequestSet};
use crate::lifetime::compute_request_lifetime_us;
use crate::origin::Origin;
use crate::outcome::{Outcome, Verdict};
use crate::tenant::Tenant;

/// The working memory for a native PDU. A worker reuses it, so that decisions do not allocate.
#[derive(Default)]
pub struct NativeBuffer {
    /// The IDs of the PDU's records whose original request this node has granted.
    granted_ids: Vec<RequestId>,
    /// A native PDU with only the changes that were applied, each at its request's index. Applying
    /// it again needs neither limits, quotas nor the dedup cache, so the operation log stores it.
    pub applied_pdu: Vec<u8>,
    /// The time until the last effect of `applied_pdu` expires.
    pub applied_lifetime_us: u64,
    /// The refused checks of the PDU, and its other requests that changed nothing.
    pub uncharged_requests: RequestSet,
    /// What the current request has applied.
    applied_blocks: Vec<BucketBlock>,
    results: Vec<BlockResult>,
}

impl NativeBuffer {
    /// Finds the records of `batch` whose original request `dedup` has as granted.
    ///
    /// This locks dedup shards, so the caller must not hold one.
    #[inline]
    pub fn find_granted_originals(
        &mut self,
        dedup: &DedupCache,
        tenant: &Tenant,
        batch: &NativeBatch<'_>,
    ) {
        self.granted_ids.clear();
        if !batch.has_operation(Operation::Record) {
            return;
        }

        for request in batch.iter_requests() {
            if let NativeRequest::Record(record) = request
                && let Some(datagram_id) = record.header.get_original_datagram_id()
                && let Some(index) = record.header.original_index
            {
                let key = dedup.make_key(tenant.index, tenant.compute_fingerprint(datagram_id));
                if dedup.lock_shard(key).is_charged(key, index) {
                    self.granted_ids.extend(record.header.id);
                }
            }
        }
    }

    /// Returns a peer's `batch` as a PDU in which the records that
    /// [`find_granted_originals`](Self::find_granted_originals) found are fully refunded, or `None`
    /// if it found none.
    pub fn refund_granted_originals(&mut self, batch: &NativeBatch<'_>) -> Option<&[u8]> {
        if self.granted_ids.is_empty() {
            return None;
        }

        let mut pdu = std::mem::take(&mut self.applied_pdu);
        pdu.clear();
        NativeBatch::encode(batch.dedup_ttl_ms, &mut pdu, |out| {
            for section in batch.iter_sections() {
                match NativeRequest::decode(section) {
                    NativeRequest::Record(record) if self.is_charged(&record.header) => {
                        self.applied_blocks.clear();
                        self.applied_blocks
                            .extend(record.blocks.iter().map(refund_fully));
                        Record::encode(&record.header, &self.applied_blocks, out);
                    }
                    _ => out.extend_from_slice(section),
                }
            }
        });
        self.applied_pdu = pdu;
        Some(&self.applied_pdu)
    }

    /// Applies a client's `batch`, which has waited for `queued_ms`, and appends the reply PDU to
    /// `out`. Calls `count_check` with each check and its verdict, and expects whether the client
    /// is told that it was granted. [`find_granted_originals`](Self::find_granted_originals) must
    /// have been called for `batch`.
    #[inline]
    pub fn decide_batch(
        &mut self,
        client: &ClientContext<'_>,
        batch: &NativeBatch<'_>,
        queued_ms: u64,
        workspace: &mut Workspace,
        mut count_check: impl FnMut(&Check<'_>, Verdict) -> bool,
        out: &mut Vec<u8>,
    ) -> Outcome {
        let mut applied_pdu = std::mem::take(&mut self.applied_pdu);
        applied_pdu.clear();
        self.uncharged_requests = RequestSet::EMPTY;
        let mut resources = client.resources;
        let mut lookahead = client.lookahead;
        let mut lifetime_us = 0;
        let mut has_grant = false;
        let mut has_other_change = false;

        let write_sections = |applied: &mut Vec<u8>, out: &mut Vec<u8>| {
            for (section, index) in batch.iter_sections().zip(0..=u8::MAX) {
                let (request, request_resources) = take_request(section, index, &mut resources);
                lookahead.advance(client.store, request_resources.len());
                let client = &ClientContext {
                    request_id: client.request_id.with_index(index),
                    resources: request_resources,
                    ..*client
                };

                self.applied_blocks.clear();
                match request {
                    NativeRequest::Check(check) => {
                        let lockouts = &mut self.applied_blocks;
                        let verdict = decide_check(client, &check, workspace, lockouts, out);
                        if count_check(&check, verdict) {
                            has_grant = true;
                            let blocks = client.resources.iter();
                            lifetime_us = lifetime_us.max(compute_request_lifetime_us(
                                blocks.map(|block| (block.kind, block.window_ms)),
                                check.is_refundable,
                            ));
                            applied.extend_from_slice(section);
                            continue;
                        }
                        if !lockouts.is_empty() {
                            self.uncharged_requests.insert(index);
                            Record::encode(&make_lockout_header(index), lockouts, applied);
                        }
                    }
                    NativeRequest::Record(record) => {
                        self.apply_record(client, &record, queued_ms, applied, out);
                    }
                    NativeRequest::Amend(amend) => self.apply_amend(client, &amend, applied, out),
                    NativeRequest::Unsupported => NativeResult::encode_unsupported(out),
                }

                if self.applied_blocks.is_empty() {
                    self.uncharged_requests.insert(index);
                    NativeRequest::encode_placeholder(applied);
                } else {
                    has_other_change = true;
                    let blocks = self.applied_blocks.iter();
                    lifetime_us = lifetime_us.max(compute_request_lifetime_us(
                        blocks.map(|block| (block.kind, block.window_ms)),
                        false,
                    ));
                }
            }
        };
        NativeBatch::encode(batch.dedup_ttl_ms, &mut applied_pdu, |applied| {
            let mut write_sections = write_sections;
            NativeReply::encode(out, |out| write_sections(applied, out));
        });
        self.applied_pdu = applied_pdu;
        self.applied_lifetime_us = lifetime_us;

        match (has_grant, has_other_change) {
            (true, _) => Outcome::Granted,
            (false, true) => Outcome::Amended,
            (false, false) => Outcome::Refused,
        }
    }

    /// Appends the result to `out`, and a section to `applied` if any block was applied.
    fn apply_record(
        &mut self,
        client: &ClientContext<'_>,
        record: &Record<'_>,
        queued_ms: u64,
        applied: &mut Vec<u8>,
        out: &mut Vec<u8>,
    ) {
        let is_charged = self.is_charged(&record.header);
        let header = RecordHeader {
            age_ms: record.header.age_ms.saturating_add(queued_ms),
            // In the log, an index without an ID would mark the request as uncharged.
            original_index: record.header.id.and(record.header.original_index),
            ..record.header
        };

        self.results.clear();
        for mut block in record.blocks.iter() {
            if is_charged {
                block = refund_fully(block);
            }
            let (result, applied_block) = apply_record_block(
                client.store,
                &client.key.tenant,
                client.request_id,
                &header,
                &block,
                get_origin(client),
                client.now,
            );
            self.results.push(result);
            self.applied_blocks.extend(applied_block);
        }

        self.encode_results(Operation::Record, out);
        if !self.applied_blocks.is_empty() {
            Record::encode(&header, &self.applied_blocks, applied);
        }
    }

    /// Appends the result to `out`, and a section to `applied` if any block was applied.
    fn apply_amend(
        &mut self,
        client: &ClientContext<'_>,
        amend: &Amend<'_>,
        applied: &mut Vec<u8>,
        out: &mut Vec<u8>,
    ) {
        self.results.clear();
        for block in amend.blocks.iter() {
            let (result, applied_block) = apply_amendment_block(
                client.store,
                &client.key.tenant,
                client.request_id,
                amend.action,
                &block,
                get_origin(client),
                client.now,
            );
            self.results.push(result);
            self.applied_blocks.extend(applied_block);
        }

        self.encode_results(Operation::Amend, out);
        if !self.applied_blocks.is_empty() {
            Amend::encode(amend.action, &self.applied_blocks, applied);
        }
    }

    fn encode_results(&self, operation: Operation, out: &mut Vec<u8>) {
        let results = self.results.iter().copied();
        NativeResult::encode(operation, std::iter::empty(), results, out);
    }

    fn is_charged(&self, header: &RecordHeader) -> bool {
        header.id.is_some_and(|id| self.granted_ids.contains(&id))
    }
}

/// Returns the header of the record that logs the lockouts which the refused check at `index` has
/// started. An index without an ID distinguishes it from a client's record.
fn make_lockout_header(index: u8) -> RecordHeader {
    RecordHeader {
        original_index: Some(index),
        ..RecordHeader::default()
    }
}

/// A fully refunded record charges nothing, and outlives the dedup entry of its original.
fn refund_fully(block: BucketBlock) -> BucketBlock {
    BucketBlock {
        refunded_tokens: u64::MAX,
        ..block
    }
}

fn get_origin<'a>(client: &ClientContext<'a>) -> Origin<'a> {
    Origin::Client {
        quotas: &client.key.quotas,
    }
}
