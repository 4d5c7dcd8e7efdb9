//! Sends amendments and records, which change counts without requesting a decision.

use r_wire::{AmendmentAction, BlockResult, NativeReply, RecordHeader, RequestId, ServerId};
use smallvec::SmallVec;

use super::limiter::RemoteLimiter;
use crate::bucket::Bucket;
use crate::codec::{AmendRequest, build_status, decode_single_result};
use crate::decision::{Source, Status};
use crate::error::{Error, InvalidRequest};
use crate::write_back::PendingRecord;

/// The fleet's reply to an amendment.
pub(crate) struct AmendmentReply {
    server: ServerId,
    /// One for each bucket of the call.
    pub results: SmallVec<BlockResult, 2>,
}

impl AmendmentReply {
    pub fn sum_freed_tokens(&self) -> u64 {
        self.results.iter().map(|result| result.freed_tokens).sum()
    }

    /// Returns the status of `buckets`. The amendment must have been a native one.
    pub fn to_status(&self, buckets: &[Bucket]) -> Status {
        let source = Source::Server(self.server);
        let mut status = build_status(buckets, source, self.results.iter().copied());
        for (bucket, bucket_status) in buckets.iter().zip(&mut status.buckets) {
            bucket_status
                .empty_after
                .take_if(|_| bucket.period().is_none());
        }
        status
    }
}

impl RemoteLimiter {
    /// Sends an amendment of `buckets` to the fleet, and updates the usage cache with its reply.
    pub async fn amend_buckets(
        &self,
        action: AmendmentAction,
        buckets: &[Bucket],
    ) -> Result<AmendmentReply, Error> {
        let request = self.select_codec().build_amendment(action, buckets)?;
        let reply = self.send_amendment(&request).await?;

        for (bucket, result) in buckets.iter().zip(&reply.results) {
            if result.freed_tokens > 0 && self.usage_cache.has_reports() {
                self.usage_cache.record_refund(bucket, result.freed_tokens);
            }
            if let AmendmentAction::Refund(id) | AmendmentAction::Settle(id) = action {
                self.usage_cache
                    .update_reservation(id, bucket, |tokens| match action {
                        AmendmentAction::Settle(_) => bucket.tokens,
                        _ => tokens.saturating_sub(result.freed_tokens),
                    });
            }
        }
        // Only these actions can raise a count or extend its lifetime.
        if let AmendmentAction::Settle(_) | AmendmentAction::Renew { .. } = action {
            let status = reply.to_status(buckets);
            self.usage_cache.record_reply(buckets, status.buckets());
        }
        Ok(reply)
    }

    pub(super) async fn send_amendment(
        &self,
        request: &AmendRequest,
    ) -> Result<AmendmentReply, Error> {
        let encode_pdu = |pdu: &mut _| self.codec.encode_amendment(request, pdu);
        if request.is_native {
            self.prepare_native_request(|| self.codec.encode_amendment(request, &mut Vec::new()))
                .await?;
        }

        let reply = self.driver.send_request(encode_pdu).await?;
        let results = request
            .decode_results(reply.pdu())
            .ok_or_else(|| self.build_old_server_error(reply.server))?;
        Ok(AmendmentReply {
            server: reply.server,
            results,
        })
    }

    /// Returns the encoding error that [`amend_buckets`](Self::amend_buckets) would, if any.
    pub fn validate_amendment(
        &self,
        action: AmendmentAction,
        buckets: &[Bucket],
    ) -> Result<(), InvalidRequest> {
        let request = self.codec.build_amendment(action, buckets)?;
        self.codec.encode_amendment(&request, &mut Vec::new())
    }

    /// Charges `buckets` even past their limits, and calls `on_submit` with the request's ID.
    pub async fn record_usage(
        &self,
        buckets: &[Bucket],
        on_submit: impl FnMut(RequestId),
    ) -> Result<Status, Error> {
        self.prepare_native_request(|| self.validate_record(buckets))
            .await?;
        let reply = self
            .driver
            .send_tracked_request(|pdu| self.encode_record(buckets, pdu), on_submit)
            .await?;

        let result = decode_single_result(reply.pdu())
            .ok_or_else(|| self.build_old_server_error(reply.server))?;
        let status = build_status(buckets, Source::Server(reply.server), result.blocks.iter());
        self.usage_cache.record_reply(buckets, status.buckets());
        Ok(status)
    }

    /// Returns the encoding error that [`record_usage`](Self::record_usage) would, if any.
    pub fn validate_record(&self, buckets: &[Bucket]) -> Result<(), InvalidRequest> {
        self.encode_record(buckets, &mut Vec::new())
    }

    /// Sends `records` in one native PDU. Returns the result of each, which is `None` if the server
    /// does not support the request.
    pub async fn send_records(
        &self,
        records: &[PendingRecord],
    ) -> Result<Vec<Option<BlockResult>>, Error> {
        let write_sections = |out: &mut Vec<u8>| {
            records.iter().for_each(|record| record.encode_section(out));
            Ok(())
        };
        let reply = self
            .driver
            .send_request(|pdu| self.codec.encode_native_pdu(pdu, write_sections))
            .await?;

        let reply = NativeReply::decode(reply.pdu()).expect("the reply was validated on receipt");
        let results = reply.iter_results();
        Ok(results.map(|result| result?.blocks.iter().next()).collect())
    }

    fn encode_record(&self, buckets: &[Bucket], pdu: &mut Vec<u8>) -> Result<(), InvalidRequest> {
        self.codec.encode_native_pdu(pdu, |out| {
            self.codec
                .encode_record_section(&RecordHeader::default(), buckets, out)
        })
    }
}
