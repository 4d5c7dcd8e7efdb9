//! The async client: the public calls, each of which delegates to one component.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use r_wire::ServerId;
use tokio::runtime::Handle;
use tokio::sync::RwLock;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::Instant;

use crate::bucket::{Bucket, select_leases};
use crate::decision::{BucketStatus, Decision, Status};
use crate::delivery::{Policy, Stats};
use crate::error::{Error, InvalidRequest, NoDecision};
use crate::fallback::{self, FallbackLimiter};
use crate::lease::{HeldLeases, LeaseOwner};
use crate::names::NameFormatter;
use crate::pacing::{self, WaitQueues};
use crate::remote::RemoteLimiter;
use crate::request::{AsRequest, RequestRef};
use crate::ticket::Ticket;
use crate::timing;
use crate::top::{BucketRow, Top};
use crate::tracker::{Guard, Tracker};

/// Requests admission decisions from a fleet of servers.
///
/// Build one client and clone it: clones share their sockets, and their requests are batched
/// together.
///
/// # Cancellation
///
/// Dropping a call's future is safe and releases the call's resources, but a request that has
/// already been sent is still charged. Any leases that it took are released.
#[derive(Clone)]
pub struct Client {
    pub(crate) inner: Arc<ClientInner>,
}

/// The components that all clones of a [`Client`] share.
pub(crate) struct ClientInner {
    pub remote: RemoteLimiter,
    pub fallback: Arc<FallbackLimiter>,
    pub wait_queues: WaitQueues,
    pub policy: Policy,
    pub runtime: Handle,
    /// Read-locked by each release that a guard has started, so that a flush can wait for them.
    pub releases_in_progress: Arc<RwLock<()>>,
    /// The outage monitor, the write-back task, the lease renewer, the name reporter and the DNS
    /// refresh loop. Dropping the set aborts them.
    pub _background_tasks: JoinSet<()>,
}

// `Client::from_env` and `Client::builder` are defined next to `Builder`.
impl Client {
    /// Requests a decision, and charges the request's tokens if it is granted.
    ///
    /// See also [`admit`](Self::admit), which decides even if the fleet does not reply, and
    /// [`acquire`](Self::acquire), which waits for a grant.
    ///
    /// # Errors
    ///
    /// - [`Error::NoDecision`] if no server's reply arrived. The request may still be charged.
    /// - [`Error::Invalid`] if the request cannot be encoded, or a server is too old for it.
    pub async fn check(&self, request: impl AsRequest) -> Result<Decision, Error> {
        self.inner
            .remote
            .request_tracked_decision(&request.as_request(), |_| ())
            .await
    }

    /// Like [`check`](Self::check), but always returns a decision.
    ///
    /// If the fleet gives no decision, or the tenant has no capacity for a bucket, the bucket's
    /// [`on_outage`](Bucket::on_outage) setting applies, and [`Status::source`] reports the cause.
    ///
    /// While every server is unresponsive, this returns immediately, and the client probes the
    /// fleet in the background until a server replies. It then writes the grants of
    /// [`DecideLocally`](crate::OnOutage::DecideLocally) buckets back, so that the fleet counts
    /// each of them once.
    ///
    /// # Errors
    ///
    /// Fails only if the request cannot be encoded, or a server is too old for it.
    pub fn admit(
        &self,
        request: impl AsRequest,
    ) -> impl Future<Output = Result<Decision, InvalidRequest>> {
        // Not an `async fn`: a second async frame would store the arguments again in every future.
        fallback::admit_request(&self.inner.fallback, request)
    }

    /// Waits for a grant, for at most `timeout` plus the duration of the request that is in flight
    /// when `timeout` expires.
    ///
    /// Callers of this client with the same buckets and guards share one wait queue, and are served
    /// in order of arrival. The result is an immediate refusal if the cost can never fit, or if the
    /// wait that the server reports ends after `timeout`. During an outage the call keeps retrying.
    /// When `timeout` expires, the result is the wait queue's most recent refusal or error.
    ///
    /// It waits for a [lockout](Bucket::block_for) to end, but never starts one.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check), and also:
    ///
    /// - [`NoDecision::Overloaded`] if [`Policy::max_waiters`] callers are already waiting.
    /// - [`NoDecision::StillQueued`] if `timeout` expires before the queue has a refusal or error.
    pub fn acquire(
        &self,
        request: impl AsRequest,
        timeout: Duration,
    ) -> impl Future<Output = Result<Decision, Error>> {
        // Not an `async fn`, for the same reason as `admit`.
        pacing::acquire_grant(
            &self.inner.remote,
            &self.inner.wait_queues,
            request,
            timeout,
        )
    }

    /// Reads the state of buckets and guards without charging any tokens.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check).
    pub async fn peek(&self, request: impl AsRequest) -> Result<Status, Error> {
        let request = request.as_request();
        let zero_cost_buckets = request.to_zero_cost_buckets();
        let request = RequestRef {
            buckets: &zero_cost_buckets,
            refundable: false,
            ..request
        };

        let decision = self.inner.remote.request_decision(request).await?;
        Ok(Status::clone(&decision))
    }

    /// Tests whether the fleet is reachable and accepts this client's key. Returns the ID of the
    /// server whose reply was selected.
    ///
    /// The probe charges nothing, creates no bucket, and is valid for every key format and quota,
    /// so it suits readiness checks. It is an empty refund, which an overloaded fleet does not
    /// shed. If that times out or extensions are disabled, a request with a cost of zero follows.
    pub async fn probe(&self) -> Result<ServerId, NoDecision> {
        self.inner.remote.send_probe().await
    }

    /// Checks that `request` can be encoded with this client's key, without sending it. Use it to
    /// validate configuration at startup.
    pub fn validate(&self, request: impl AsRequest) -> Result<(), InvalidRequest> {
        self.inner.remote.validate_request(request.as_request())
    }

    /// Refunds tokens of a [refundable](crate::Request::refundable) grant, and returns the number
    /// of tokens freed, summed over all buckets.
    ///
    /// Each bucket's [`tokens`](Bucket::tokens) is the cumulative total to refund. Passing the
    /// original request therefore undoes the grant, and repeating a refund frees nothing more. A
    /// refund never frees more than the grant charged, and frees nothing once the grant has expired
    /// from the window.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check). It is safe to retry after [`Error::NoDecision`].
    pub async fn refund(&self, ticket: Ticket, buckets: impl AsRequest) -> Result<u64, Error> {
        let buckets = buckets.as_request().buckets;
        let freed_tokens = fallback::refund_grant(&self.inner.fallback, ticket, buckets).await?;
        if freed_tokens > 0 {
            self.inner.wait_queues.resume_queues_for_buckets(buckets);
        }
        Ok(freed_tokens)
    }

    /// Replaces the tokens of a [refundable](crate::Request::refundable) grant by the real usage,
    /// which is each bucket's [`tokens`](Bucket::tokens). Returns the buckets' new status.
    ///
    /// Usage above the reservation is charged even past the limit, and a bucket in debt refuses
    /// until enough tokens have expired. If a grant is settled several times, the largest amount
    /// counts. A calendar bucket is settled in the period of the grant.
    ///
    /// If the fleet gives no decision, the settlement is queued for write-back, and the status has
    /// [`Source::Outage`](crate::Source::Outage).
    ///
    /// # Errors
    ///
    /// - [`Error::NoDecision`] if it can be neither sent nor queued. It is safe to retry.
    /// - [`Error::Invalid`] if the request cannot be encoded, or a server is too old for it.
    pub async fn settle(&self, ticket: Ticket, buckets: impl AsRequest) -> Result<Status, Error> {
        let buckets = buckets.as_request().buckets;
        let (status, freed_tokens) =
            fallback::settle_grant(&self.inner.fallback, ticket, buckets).await?;
        if freed_tokens > 0 {
            self.inner.wait_queues.resume_queues_for_buckets(buckets);
        }
        Ok(status)
    }

    /// Charges each bucket's [`tokens`](Bucket::tokens), even past its limit, and returns
    /// the buckets' new status. A bucket is not charged if its status has a reason, such as
    /// [`Reason::NoRoom`](crate::Reason::NoRoom).
    ///
    /// If the fleet gives no decision, the usage is queued for write-back, and the status has
    /// [`Source::Outage`](crate::Source::Outage). Do not repeat the call: each one charges again.
    ///
    /// # Errors
    ///
    /// - [`Error::NoDecision`] if the usage can be neither sent nor queued.
    /// - [`Error::Invalid`] if the request cannot be encoded, or a server is too old for it.
    pub async fn record(&self, buckets: impl AsRequest) -> Result<Status, Error> {
        fallback::record_usage(&self.inner.fallback, buckets.as_request().buckets).await
    }

    /// Returns each bucket's [`tokens`](Bucket::tokens) to it without a ticket, stopping at
    /// zero used tokens. Returns the number of tokens freed, summed over all buckets.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check). After [`Error::NoDecision`] the credit may have been applied,
    /// so a retry may free the tokens twice.
    pub async fn credit(&self, buckets: impl AsRequest) -> Result<u64, Error> {
        let buckets = buckets.as_request().buckets;
        let freed_tokens = fallback::credit_buckets(&self.inner.fallback, buckets).await?;
        if freed_tokens > 0 {
            self.inner.wait_queues.resume_queues_for_buckets(buckets);
        }
        Ok(freed_tokens)
    }

    /// Extends the [detached](crate::LeaseGuard::detach) leases of `ticket` by their TTL. Returns
    /// false if any of them has expired or been released. Other buckets in `leases` are ignored.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check). It is safe to retry after [`Error::NoDecision`].
    pub async fn renew(&self, ticket: Ticket, leases: impl AsRequest) -> Result<bool, Error> {
        let leases = select_leases(leases.as_request().buckets);
        fallback::renew_leases(&self.inner.fallback, ticket, &leases, false).await
    }

    /// Releases the [detached](crate::LeaseGuard::detach) leases of `ticket`. It is safe to repeat.
    /// Other buckets in `leases` are ignored.
    ///
    /// If the fleet gives no decision, the release is queued for write-back.
    ///
    /// # Errors
    ///
    /// - [`Error::NoDecision`] if it can be neither sent nor queued.
    /// - [`Error::Invalid`] if the request cannot be encoded, or a server is too old for it.
    pub async fn release(&self, ticket: Ticket, leases: impl AsRequest) -> Result<(), Error> {
        let leases = select_leases(leases.as_request().buckets);
        self.inner.release_leases(ticket, &leases).await
    }

    /// Resets buckets to zero used tokens, in the fleet and in the local fallback. Returns the
    /// number of tokens freed in the fleet.
    ///
    /// It also ends the lockout of a bucket that has [`block_for`](Bucket::block_for) set. For a
    /// calendar bucket it resets the current period. The guards of a lease are lost at their next
    /// renewal.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check).
    pub async fn reset(&self, buckets: impl AsRequest) -> Result<u64, Error> {
        let buckets = buckets.as_request().buckets;
        let freed_tokens = fallback::reset_buckets(&self.inner.fallback, buckets).await?;
        self.inner.wait_queues.resume_queues_for_buckets(buckets);
        Ok(freed_tokens)
    }

    /// Reads the tenant's most refused and busiest buckets, and its guards, over the last minutes.
    /// They include the requests of every client of the tenant.
    ///
    /// The tables come from one server: the oldest that replies, unless another has been counting
    /// for longer. An overloaded fleet still answers.
    ///
    /// # Errors
    ///
    /// - [`Error::NoDecision`] if no server replies.
    /// - [`InvalidRequest::OldServer`] if the servers that reply are too old to have the tables.
    pub async fn top(&self) -> Result<Top, Error> {
        self.inner
            .remote
            .read_top(self.inner.policy.max_queue_time)
            .await
    }

    /// Resets the bucket of a row of [`top`](Self::top) in the fleet, and ends its lockout. It needs
    /// no name. Returns the number of tokens freed.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check).
    pub async fn reset_row(&self, row: &BucketRow) -> Result<u64, Error> {
        self.inner.remote.reset_row(row).await
    }

    /// Queues one latency sample for `tracker`, and returns without waiting for it to be sent.
    /// [`time`](Self::time) both measures and reports.
    ///
    /// # Errors
    ///
    /// [`InvalidRequest::Duration`] if the tracker's TTL cannot be encoded.
    pub fn report(&self, tracker: &Tracker, latency: Duration) -> Result<(), InvalidRequest> {
        self.inner.remote.report_latency(tracker, latency)
    }

    /// Runs `work`, and reports its latency to the guard's tracker at most once.
    ///
    /// Work that is still running at the guard's threshold is reported at that moment. Below the
    /// threshold only `Ok` is reported, so neither a fast `Err` nor dropping the future makes a
    /// slow backend look fast.
    ///
    /// # Errors
    ///
    /// Returns the error of `work`, unchanged.
    pub async fn time<T, E>(
        &self,
        guard: &Guard,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.time_with(guard, work, Result::is_ok).await
    }

    /// Like [`time`](Self::time), but `is_success` decides whether the output of `work` counts as a
    /// success.
    pub async fn time_with<T>(
        &self,
        guard: &Guard,
        work: impl Future<Output = T>,
        is_success: impl FnOnce(&T) -> bool,
    ) -> T {
        timing::measure_latency(&self.inner.remote, Instant::now(), guard, work, is_success).await
    }

    /// Sends the queued latency samples, the releases of dropped lease guards, and the pending
    /// [completion retransmissions](Policy::completion_delivery).
    ///
    /// Shutting down the runtime or dropping the last clone also sends them, but only `flush` waits
    /// for the first DNS response.
    ///
    /// Only `flush` waits for the local fallback's grants to be written back, so call it before
    /// exiting. It does so for up to 5 s, and stops early if the fleet does not accept them.
    /// [`Stats::pending_write_backs`] counts those that remain.
    ///
    /// # Errors
    ///
    /// [`NoDecision::NoServers`] if no server is known after [`Policy::max_queue_time`].
    pub async fn flush(&self) -> Result<(), NoDecision> {
        drop(self.inner.releases_in_progress.write().await);
        let horizon = self.inner.policy.horizon();
        fallback::flush_write_backs(&self.inner.remote.write_backs, horizon).await;

        let discovery_timeout = self.inner.policy.max_queue_time;
        self.inner.remote.flush_pending(discovery_timeout).await
    }

    /// Returns the client's counters and its view of each server.
    pub fn stats(&self) -> Stats {
        let inner = &*self.inner;
        let waiter_stats = inner.wait_queues.collect_stats();

        Stats {
            waiters: waiter_stats.current,
            refused_waiters: waiter_stats.rejected,
            fallbacks: inner.fallback.fallback_count(),
            local_buckets: inner.fallback.local.sweep_buckets(),
            ..inner.remote.collect_stats()
        }
    }
}

// For `r-rules` and `r-envoy`, which hide their buckets' names and format them themselves.
#[doc(hidden)]
impl Client {
    /// Returns whether the client was built with `report_keys`.
    pub fn reports_keys(&self) -> bool {
        self.inner.remote.names.is_enabled
    }

    /// Counts a check of `bucket` with `status`, even without `report_keys`. If the fleet lists the
    /// bucket, it gets the name from a formatter that `build_formatter` has returned.
    pub fn track_bucket_name(
        &self,
        bucket: &Bucket,
        status: &BucketStatus,
        build_formatter: impl Fn() -> NameFormatter,
    ) {
        self.inner
            .remote
            .names
            .track_bucket(bucket, status, build_formatter);
    }

    /// Counts a check of each of `guards`, even without `report_keys`.
    pub fn track_guard_names(&self, guards: &[Guard]) {
        self.inner.remote.names.track_guards(guards);
    }

    /// Discards the stored names, so that none of them is sent again.
    pub fn clear_names(&self) {
        self.inner.remote.names.clear();
    }
}

impl ClientInner {
    async fn release_leases(&self, ticket: Ticket, leases: &[Bucket]) -> Result<(), Error> {
        fallback::release_leases(&self.fallback, ticket, leases).await?;
        self.wait_queues.resume_queues_for_buckets(leases);
        Ok(())
    }
}

impl LeaseOwner for ClientInner {
    fn stop_renewal(&self, held: &Arc<HeldLeases>) {
        self.remote.leases.stop_renewal(held);
    }

    fn start_release(self: Arc<Self>, held: Arc<HeldLeases>) -> JoinHandle<Result<(), Error>> {
        let runtime = self.runtime.clone();
        let in_progress = self.releases_in_progress.clone().try_read_owned();
        let mut release = Box::pin(async move {
            let _in_progress = in_progress;
            self.release_leases(held.ticket, &held.leases).await
        });

        // The first poll submits the release, so it precedes this thread's next request, and it is
        // sent even if the runtime shuts down before the task runs.
        let context = &mut Context::from_waker(Waker::noop());
        match release.as_mut().poll(context) {
            Poll::Ready(result) => runtime.spawn(std::future::ready(result)),
            Poll::Pending => runtime.spawn(release),
        }
    }
}

impl Drop for ClientInner {
    fn drop(&mut self) {
        self.remote.stop_driver();
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Client").finish_non_exhaustive()
    }
}
