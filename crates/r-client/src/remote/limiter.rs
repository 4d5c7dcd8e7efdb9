//! The state that all operations on the fleet share, and the operations that charge nothing.

use std::sync::Arc;
use std::time::Duration;

use r_wire::{AmendmentAction, RequestId, ServerId};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::bucket::Bucket;
use crate::clock::Clock;
use crate::codec::Codec;
use crate::delivery::{NativeSupport, Stats};
use crate::driver::DriverHandle;
use crate::error::{Error, InvalidRequest, NoDecision};
use crate::lease::LeaseRegistry;
use crate::names::NameTable;
use crate::request::{AsRequest, RequestRef};
use crate::tracker::Tracker;
use crate::usage::UsageCache;
use crate::write_back::{GrantKind, WriteBackQueue};

const PROBE_BUCKET_NAME: &str = "r-client probe";

/// How often a flush checks whether discovery has found a server.
const DISCOVERY_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The delay between two queries for native support, during which slower servers' replies arrive.
const SUPPORT_QUERY_INTERVAL: Duration = Duration::from_millis(2);

/// How long calls fail for an old server before it is queried again.
const OLD_SERVER_QUERY_INTERVAL: Duration = Duration::from_millis(100);

struct SupportQuery {
    /// Calls that started before this time share the error.
    valid_until: Instant,
    error: Error,
}

/// The fleet as one rate limiter, with no fallback and no waiting for a grant.
#[derive(Clone)]
pub(crate) struct RemoteLimiter {
    pub(super) codec: Codec,
    pub(super) driver: Arc<DriverHandle>,
    pub clock: Clock,
    pub leases: Arc<LeaseRegistry>,
    /// Held during a query for native support. Has the latest one that failed.
    support_query: Arc<Mutex<Option<SupportQuery>>>,
    /// Updated by every reply and receipt.
    pub usage_cache: Arc<UsageCache>,
    pub write_backs: Arc<WriteBackQueue>,
    pub names: Arc<NameTable>,
}

impl RemoteLimiter {
    pub fn new(codec: Codec, driver: Arc<DriverHandle>, clock: Clock, reports_keys: bool) -> Self {
        Self {
            codec,
            driver,
            leases: Arc::new(LeaseRegistry::new(clock.clone())),
            names: Arc::new(NameTable::new(codec, clock.clone(), reports_keys)),
            clock,
            support_query: Arc::default(),
            usage_cache: Arc::new(UsageCache::new()),
            write_backs: Arc::new(WriteBackQueue::new(codec)),
        }
    }

    /// Queues the cost of `bucket` for write-back under `id`. Returns false if the queue is full.
    pub fn queue_write_back(&self, bucket: &Bucket, id: RequestId, kind: GrantKind) -> bool {
        let usage_key = self.usage_cache.compute_key(bucket);
        self.write_backs.add_grant(bucket, usage_key, id, kind)
    }

    /// Returns the codec for a call that is submitted now.
    #[inline]
    pub(super) fn select_codec(&self) -> Codec {
        self.codec
            .with_native_support(self.driver.is_native_supported())
    }

    pub fn get_native_support(&self) -> NativeSupport {
        self.driver.get_native_support()
    }

    /// Succeeds if a native request may be sent, and first queries the servers if that is unknown.
    /// `validate` runs before a query, so that an invalid request gets its own error in an outage.
    pub(super) async fn prepare_native_request(
        &self,
        validate: impl FnOnce() -> Result<(), InvalidRequest>,
    ) -> Result<(), Error> {
        if self.driver.is_native_supported() || self.get_native_support().allows_calls() {
            return Ok(());
        }
        validate()?;
        // Boxed, so that its state does not enlarge the future of every native call.
        Box::pin(self.share_support_query()).await
    }

    /// Queries the servers for native support, one caller at a time.
    async fn share_support_query(&self) -> Result<(), Error> {
        let started_at = Instant::now();
        let mut failed_query = self.support_query.lock().await;
        if let Some(query) = &*failed_query
            && started_at < query.valid_until
        {
            return Err(query.error.clone());
        }

        let result = self.query_native_support().await;
        *failed_query = result.clone().err().map(|error| SupportQuery {
            valid_until: match error {
                Error::Invalid(_) => Instant::now() + OLD_SERVER_QUERY_INTERVAL,
                Error::NoDecision(_) => Instant::now(),
            },
            error,
        });
        result
    }

    /// Sends published requests until each server has replied or is unresponsive, which takes one
    /// first round. A server that lacked support may since have stopped or been upgraded, so it
    /// causes an error only if it replies again.
    async fn query_native_support(&self) -> Result<(), Error> {
        let count_replies = |id| {
            let servers = self.driver.collect_stats().servers;
            let server = servers.iter().find(|server| server.id == Some(id));
            server.map(|server| server.replies)
        };

        let mut old_server = None;
        loop {
            match self.get_native_support() {
                NativeSupport::Supported | NativeSupport::Partial => return Ok(()),
                NativeSupport::Unknown => {}
                NativeSupport::Unsupported(id) => match old_server.replace((id, count_replies(id)))
                {
                    Some(previous) if Some(previous) != old_server && previous.0 == id => {
                        return Err(self.build_old_server_error(id));
                    }
                    _ => {}
                },
            }

            self.send_zero_cost_request().await?;
            if !self.get_native_support().allows_calls() {
                sleep(SUPPORT_QUERY_INTERVAL).await;
            }
        }
    }

    /// Returns the error for a server that does not support a native request.
    pub(super) fn build_old_server_error(&self, id: ServerId) -> Error {
        let servers = self.driver.collect_stats().servers;
        match servers.iter().find(|server| server.id == Some(id)) {
            Some(server) => InvalidRequest::OldServer {
                id,
                address: server.addresses[0],
            }
            .into(),
            // Discovery has removed the server since it replied.
            None => NoDecision::NoServers.into(),
        }
    }

    /// Tests whether the fleet replies, without changing its state. Returns the ID of the server
    /// whose reply was selected.
    pub async fn send_probe(&self) -> Result<ServerId, NoDecision> {
        // Neither the servers nor the dispatcher drop a refund under overload, and one with no
        // buckets creates no record.
        let action = AmendmentAction::Refund(RequestId([0; 16]));
        let encode_pdu = |pdu: &mut _| {
            let request = self.codec.build_amendment(action, &[])?;
            self.codec.encode_amendment(&request, pdu)
        };
        let result = self.driver.send_request(encode_pdu).await;
        match result {
            Ok(receipt) => Ok(receipt.server),
            // Extensions are disabled, or the servers may not implement refunds.
            Err(Error::Invalid(_) | Error::NoDecision(NoDecision::Timeout)) => {
                self.send_zero_cost_request().await
            }
            Err(Error::NoDecision(cause)) => Err(cause),
        }
    }

    /// Probes the fleet with the published protocol only.
    pub async fn send_zero_cost_request(&self) -> Result<ServerId, NoDecision> {
        // A cost of zero creates no bucket, and no key has a window quota below the minimum window.
        let bucket = Bucket::new(PROBE_BUCKET_NAME, 1, self.codec.min_window()).tokens(0);

        let result = self
            .driver
            .send_request(|pdu| self.codec.encode_request(bucket.as_request(), pdu))
            .await;
        match result {
            Ok(reply) => Ok(reply.server),
            Err(Error::NoDecision(cause)) => Err(cause),
            Err(Error::Invalid(error)) => unreachable!("the probe is valid for every key: {error}"),
        }
    }

    /// Queues one latency sample for the driver to send.
    pub fn report_latency(
        &self,
        tracker: &Tracker,
        latency: Duration,
    ) -> Result<(), InvalidRequest> {
        let sample = self.codec.build_sample(tracker, latency)?;
        self.driver.queue_sample(sample);
        Ok(())
    }

    /// Returns the encoding error that sending `request` would, if any.
    pub fn validate_request(&self, request: RequestRef) -> Result<(), InvalidRequest> {
        self.codec.encode_check(request, |_| 0, &mut Vec::new())
    }

    /// Waits up to `discovery_timeout` for a server to be known, then sends the queued samples and
    /// the pending completion retransmissions.
    pub async fn flush_pending(&self, discovery_timeout: Duration) -> Result<(), NoDecision> {
        self.wait_for_servers(discovery_timeout).await?;
        self.driver.flush_pending().await;
        Ok(())
    }

    /// Waits up to `discovery_timeout` for a server to be known.
    pub async fn wait_for_servers(&self, discovery_timeout: Duration) -> Result<(), NoDecision> {
        let started_at = Instant::now();
        while !self.driver.has_servers() {
            if started_at.elapsed() >= discovery_timeout {
                return Err(NoDecision::NoServers);
            }
            sleep(DISCOVERY_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// If every server is unresponsive, returns the error that a request would be expected to get.
    pub fn get_outage_cause(&self) -> Option<NoDecision> {
        self.driver.get_outage_cause()
    }

    pub fn collect_stats(&self) -> Stats {
        self.write_backs.add_to_stats(Stats {
            held_leases: self.leases.guard_count(),
            ..self.driver.collect_stats()
        })
    }

    /// Makes the driver task flush and exit. Later requests fail with [`NoDecision::Closed`].
    pub fn stop_driver(&self) {
        self.driver.close();
    }
}
