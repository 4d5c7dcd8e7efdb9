//! Requests a decision from the fleet.

use std::time::Duration;

use r_wire::{AmendmentAction, RequestId};
use tokio::time::timeout;

use super::limiter::RemoteLimiter;
use crate::bucket::{Bucket, select_leases, select_periods, takes_lease};
use crate::decision::{Decision, Source, Status};
use crate::delivery::NativeSupport;
use crate::error::Error;
use crate::request::RequestRef;
use crate::ticket::Ticket;
use crate::write_back::{
    GrantKind, PendingUsage, add_pending_tokens, is_refused_only_by_pending_tokens,
};

/// The leases of a request that has no reply. Dropping this queues their release, because a server
/// may have granted them.
struct UnconfirmedLeases<'a> {
    remote: &'a RemoteLimiter,
    buckets: &'a [Bucket],
    request_id: Option<RequestId>,
}

impl RemoteLimiter {
    /// Sends `request` to the fleet and returns its decision. An empty request is granted without
    /// being sent.
    pub async fn request_decision(&self, request: RequestRef<'_>) -> Result<Decision, Error> {
        self.request_tracked_decision(&request, |_| ()).await
    }

    /// Like [`request_decision`](Self::request_decision), but calls `on_submit` with the ID of each
    /// request that it submits. The result belongs to the last one.
    // `request` is borrowed, so that the future does not store another copy of it.
    pub async fn request_tracked_decision(
        &self,
        request: &RequestRef<'_>,
        on_submit: impl FnMut(RequestId),
    ) -> Result<Decision, Error> {
        if request.is_empty() {
            return Ok(Decision::new(Status::new(Source::EmptyRequest), None));
        }
        if self.write_backs.has_records() || self.codec.needs_native(*request) {
            // Boxed, so that its state does not enlarge the future of the usual call.
            return Box::pin(self.request_general_decision(*request, on_submit)).await;
        }

        let encode_pdu = |pdu: &mut _| self.select_codec().encode_check(*request, |_| 0, pdu);
        let reply = self
            .driver
            .send_tracked_request(encode_pdu, on_submit)
            .await?;
        let status = self
            .codec
            .decode_check(*request, Source::Server(reply.server), reply.pdu())
            .ok_or_else(|| self.build_old_server_error(reply.server))?;
        self.usage_cache
            .record_reply(request.buckets, status.buckets());
        self.names.track_request(*request, &status);
        let refundable_id = request.refundable.then_some(reply.request_id);
        if let Some(id) = refundable_id {
            self.usage_cache
                .record_reservations(id, request.buckets, status.buckets());
        }
        Ok(Decision::new(status, Ticket::new(refundable_id, None)))
    }

    /// Requests a decision in either form, and also counts the local grants that await write-back.
    ///
    /// A refused request is repeated, at most once for each cause:
    ///
    /// - A calendar period that refused it has ended meanwhile.
    /// - Only pending tokens refused it, and they have been written back. The fleet may already
    ///   have counted a record that it has not acknowledged.
    async fn request_general_decision(
        &self,
        request: RequestRef<'_>,
        mut on_submit: impl FnMut(RequestId),
    ) -> Result<Decision, Error> {
        if self.codec.needs_native(request) {
            self.prepare_native_request(|| self.validate_request(request))
                .await?;
        }

        let mut may_change_period = true;
        let mut may_await_write_back = true;
        loop {
            let unix_ms = self.clock.unix_ms();
            let buckets = &*select_periods(request.buckets, unix_ms, unix_ms);
            let pending_usages = self.list_pending_usages(buckets);

            // Tokens that are counted twice must not start a lockout.
            let may_lock_out = buckets
                .iter()
                .zip(&pending_usages)
                .any(|(bucket, usage)| usage.tokens > 0 && bucket.block_duration().is_some());
            if may_lock_out && std::mem::take(&mut may_await_write_back) {
                self.wait_for_write_back(buckets).await;
                continue;
            }

            let sent_at = self.clock.now();
            let request = RequestRef { buckets, ..request };
            let (mut status, request_id) = self
                .send_check(request, &pending_usages, &mut on_submit)
                .await?;

            if self.is_refused_by_ended_period(buckets, &status, unix_ms)
                && std::mem::take(&mut may_change_period)
            {
                continue;
            }
            if !pending_usages.is_empty()
                && std::mem::take(&mut may_await_write_back)
                && is_refused_only_by_pending_tokens(&status, buckets, &pending_usages)
                && self.wait_for_write_back(buckets).await
            {
                continue;
            }

            add_pending_tokens(&mut status, buckets, &pending_usages);
            let ticket = Ticket::for_remote_grant(request_id).with_grant_time(buckets, unix_ms);
            return Ok(Decision::new(status, request.refundable.then_some(ticket))
                .with_lease(|| self.leases.create_guard(buckets, ticket, sent_at)));
        }
    }

    /// Sends `request` once, with its limits lowered by `pending_usages`. Unless it is granted, its
    /// leases are released.
    async fn send_check(
        &self,
        request: RequestRef<'_>,
        pending_usages: &[PendingUsage],
        mut on_submit: impl FnMut(RequestId),
    ) -> Result<(Status, RequestId), Error> {
        let buckets = request.buckets;
        let mut unconfirmed = UnconfirmedLeases {
            remote: self,
            buckets,
            request_id: None,
        };
        let get_reduction =
            |index: usize| pending_usages.get(index).map_or(0, |usage| usage.tokens);
        let encode_pdu = |pdu: &mut _| {
            self.select_codec()
                .encode_check(request, get_reduction, pdu)
        };
        let result = self
            .driver
            .send_tracked_request(encode_pdu, |request_id| {
                unconfirmed.request_id = Some(request_id);
                on_submit(request_id);
            })
            .await;
        if !matches!(result, Err(Error::NoDecision(cause)) if cause.is_timeout()) {
            unconfirmed.request_id = None;
        }

        let reply = result?;
        let status = self
            .codec
            .decode_check(request, Source::Server(reply.server), reply.pdu())
            .ok_or_else(|| self.build_old_server_error(reply.server))?;
        self.usage_cache.record_reply(buckets, status.buckets());
        self.usage_cache.record_lockouts(buckets, status.buckets());
        self.names.track_request(request, &status);
        if request.refundable {
            self.usage_cache
                .record_reservations(reply.request_id, buckets, status.buckets());
        }

        if takes_lease(buckets)
            && status
                .refusing_bucket()
                .or(status.refusing_guard())
                .is_some()
        {
            // Another server may have granted the request.
            let action = AmendmentAction::Release(reply.request_id);
            let release = self
                .codec
                .build_amendment(action, &select_leases(buckets))?;
            self.driver
                .send_unawaited_amendment(|pdu| self.codec.encode_amendment(&release, pdu));
        }
        Ok((status, reply.request_id))
    }

    /// Returns whether `status` has a refusal by a period that was selected at `selected_unix_ms`
    /// and has ended since.
    fn is_refused_by_ended_period(
        &self,
        buckets: &[Bucket],
        status: &Status,
        selected_unix_ms: u64,
    ) -> bool {
        buckets
            .iter()
            .zip(status.buckets())
            .any(|(bucket, status)| {
                status.refused.is_some() && bucket.period().is_some() && {
                    let elapsed_ms = self.clock.unix_ms().saturating_sub(selected_unix_ms);
                    Duration::from_millis(elapsed_ms) >= bucket.window.get_token_lifetime()
                }
            })
    }

    /// Waits up to one horizon for the records of `buckets` to be written back, and returns whether
    /// they were. Does not wait while the tenant has no quota for records.
    pub async fn wait_for_write_back(&self, buckets: &[Bucket]) -> bool {
        if self.get_native_support() != NativeSupport::Supported {
            return false;
        }

        let write_back = async {
            while self
                .list_pending_usages(buckets)
                .iter()
                .any(|usage| usage.tokens > 0)
            {
                if self.write_backs.is_at_quota() {
                    return false;
                }
                self.write_backs.request_attempt(buckets).await;
            }
            true
        };
        timeout(self.codec.dedup_ttl(), write_back)
            .await
            .unwrap_or(false)
    }

    /// Returns the pending usage of each of `buckets`, or nothing if no record is queued.
    fn list_pending_usages(&self, buckets: &[Bucket]) -> Vec<PendingUsage> {
        if !self.write_backs.has_records() {
            return Vec::new();
        }
        buckets
            .iter()
            .map(|bucket| self.write_backs.compute_usage(bucket))
            .collect()
    }
}

impl Drop for UnconfirmedLeases<'_> {
    fn drop(&mut self) {
        let Some(request_id) = self.request_id else {
            return;
        };
        for bucket in self.buckets {
            if bucket.is_lease() && bucket.tokens > 0 {
                self.remote
                    .queue_write_back(bucket, request_id, GrantKind::Release);
            }
        }
    }
}
