//! The dispatcher's state, its queries, and the transitions that several events share.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use r_wire::{ApiKey, Dialect, NonceSequence, RequestId, Sample};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::delivery::backlog_detector::BacklogDetector;
use crate::delivery::delay_limit::DelayLimit;
use crate::delivery::distance_detector::DistanceDetector;
use crate::delivery::grant_hold::GrantHold;
use crate::delivery::in_flight_limit::InFlightLimit;
use crate::delivery::native_support::NativeSupport;
use crate::delivery::outcome::{Outcome, ServerReply};
use crate::delivery::outgoing::OutgoingBatch;
use crate::delivery::overload_detector::OverloadDetector;
use crate::delivery::pending::{PendingRequest, PendingRequests};
use crate::delivery::policy::Policy;
use crate::delivery::query_state::Queries;
use crate::delivery::send_queue::SendQueue;
use crate::delivery::server_list::ServerList;
use crate::delivery::stats::Stats;
use crate::error::{ConfigError, NoDecision};
use crate::server::Server;

/// Request IDs in ascending order of an associated time.
pub(super) type TimedQueue = VecDeque<(Duration, RequestId)>;

/// Sends requests to a fleet according to a [`Policy`], and selects one reply for each.
// The queues of request IDs use lazy deletion: an ID that is no longer in `pending` is skipped.
pub struct Dispatcher {
    pub(super) policy: Policy,
    pub(super) dialect: Dialect,
    pub(super) rng: StdRng,
    pub(super) servers: ServerList,
    pub(super) pending: PendingRequests,
    pub(super) send_queue: SendQueue,
    pub(super) backlog_detector: BacklogDetector,
    pub(super) phases: Vec<Phase>,
    /// Decided requests that may still need a completion retransmission.
    pub(super) completion_queue: VecDeque<RequestId>,
    /// The number of calls that are sent and undecided.
    pub(super) in_flight_count: usize,
    pub(super) in_flight_limit: InFlightLimit,
    pub(super) delay_limit: DelayLimit,
    pub(super) distance_detector: DistanceDetector,
    pub(super) grant_hold: GrantHold,
    /// The time of the latest `poll_transmit`, before which all received datagrams were handled.
    pub(super) last_poll_at: Duration,
    pub(super) overload_detector: OverloadDetector,
    /// When `in_flight_limit` and the retransmission budgets are next updated.
    pub(super) backoff_interval_end: Duration,
    /// The latency samples that have not been sent yet, each with the time at which it was queued.
    pub(super) sample_queue: Vec<(Duration, Sample)>,
    pub(super) queries: Queries,
    pub(super) outgoing: OutgoingBatch,
    pub(super) outcomes: VecDeque<Outcome>,
    /// Working memory for packing calls into a PDU, and for splitting its reply.
    pub(super) pdu_buffer: Vec<u8>,
    /// Set when a request expires and no valid reply to any request arrived while it was pending.
    /// The next valid reply clears it.
    pub(super) is_outage_suspected: bool,
    pub(super) is_port_change_requested: bool,
    /// Until this time, further requests to change the source port are ignored.
    pub(super) keep_port_until: Duration,
    pub(super) stats: Stats,
}

/// One round, or the final listening period.
pub(super) struct Phase {
    duration: Duration,
    /// The requests in this phase, by deadline. All stay for the same `duration`, so appending
    /// keeps the queue sorted.
    pub deadlines: TimedQueue,
}

impl Phase {
    fn new(duration: Duration) -> Self {
        Self {
            duration,
            deadlines: TimedQueue::new(),
        }
    }

    /// Starts this phase for request `id`.
    pub fn add_request(&mut self, now: Duration, id: RequestId) {
        self.deadlines.push_back((now + self.duration, id));
    }
}

impl Dispatcher {
    /// Creates a dispatcher with no servers.
    ///
    /// Request IDs and nonces are derived from `seed`. Outside a simulation, `seed` must be secret
    /// and must never be reused.
    ///
    /// # Errors
    ///
    /// Fails if `policy` is invalid, or if its horizon exceeds the dedup TTL quota of `key`.
    pub fn new(key: &ApiKey, policy: Policy, seed: [u8; 32]) -> Result<Self, ConfigError> {
        policy.validate(key.quotas().dedup_ttl_ms)?;

        let mut rng = StdRng::from_seed(seed);
        let nonces = NonceSequence::starting_at(rng.random());
        Ok(Self {
            policy,
            dialect: key.format().dialect(),
            rng,
            servers: ServerList::new(&policy),
            pending: PendingRequests::default(),
            send_queue: SendQueue::default(),
            backlog_detector: BacklogDetector::new(&policy),
            phases: policy.iter_phase_durations().map(Phase::new).collect(),
            completion_queue: VecDeque::new(),
            in_flight_count: 0,
            in_flight_limit: InFlightLimit::new(policy.max_on_wire),
            delay_limit: DelayLimit::new(&policy),
            distance_detector: DistanceDetector::default(),
            grant_hold: GrantHold::new(&policy),
            last_poll_at: Duration::ZERO,
            overload_detector: OverloadDetector::default(),
            backoff_interval_end: Duration::ZERO,
            sample_queue: Vec::new(),
            queries: Queries::default(),
            outgoing: OutgoingBatch::new(key, nonces),
            outcomes: VecDeque::new(),
            pdu_buffer: Vec::new(),
            is_outage_suspected: false,
            is_port_change_requested: false,
            keep_port_until: Duration::ZERO,
            stats: Stats::default(),
        })
    }

    /// Returns the dedup TTL to encode in each request, which is the policy's horizon.
    pub fn dedup_ttl_ms(&self) -> u32 {
        self.policy.dedup_ttl_ms()
    }

    /// Replaces the server list. A request that has already been sent continues with those of its
    /// original servers that remain.
    pub fn set_servers(&mut self, servers: &[Server]) {
        let remap = self.servers.replace_servers(servers);
        self.pending.remap_servers(&remap);
        self.outgoing.remap_servers(&remap);
    }

    /// Returns the outcome of the next request that has finished, if any.
    pub fn poll_outcome(&mut self) -> Option<Outcome> {
        self.outcomes.pop_front()
    }

    /// Returns whether a server has requested a new source port since the last call. This is true
    /// at most once per horizon. The caller must keep reading the old port for one horizon.
    pub fn poll_port_change(&mut self) -> bool {
        std::mem::take(&mut self.is_port_change_requested)
    }

    /// Returns the next server address whose socket should be replaced by one with a new source
    /// port, because nothing arrives on it. An address is returned at most once a second and once
    /// per horizon. The caller must keep reading the old socket for one horizon.
    pub fn poll_socket_replacement(&mut self) -> Option<SocketAddr> {
        self.servers.pop_timed_out_address()
    }

    /// Returns whether a request has expired with no reply from any server, and no server is
    /// responsive. Any valid reply makes this false.
    pub fn is_fleet_unresponsive(&self) -> bool {
        self.is_outage_suspected && !self.servers.has_responsive_server()
    }

    /// Returns whether a native PDU may be submitted. Servers say so only in replies to requests
    /// that have the `native` option.
    pub fn get_native_support(&self) -> NativeSupport {
        self.servers.get_native_support()
    }

    /// Returns the error of a request that gets no reply.
    pub(crate) fn get_timeout_cause(&self) -> NoDecision {
        self.distance_detector.get_timeout_cause()
    }

    /// Returns a snapshot of the delivery statistics.
    pub fn stats(&self) -> Stats {
        Stats {
            servers: self.servers.collect_stats(),
            in_flight_limit: self.in_flight_limit.get(),
            ..self.stats.clone()
        }
    }

    /// Returns whether some requests are waiting to be sent while others are in flight.
    pub(crate) fn is_busy(&self) -> bool {
        !self.send_queue.is_empty() && self.in_flight_count > 0
    }

    pub(crate) fn has_servers(&self) -> bool {
        !self.servers.is_empty()
    }

    pub(crate) fn is_server_address(&self, address: SocketAddr) -> bool {
        self.servers.contains_address(address)
    }

    /// Decides request `id` with its best reply. Does nothing if it has no reply or is already
    /// decided.
    pub(super) fn complete_with_best_reply(&mut self, id: RequestId) {
        let Some(request) = self.pending.get_mut(id) else {
            return;
        };
        let Some(reply) = request.best_reply.take() else {
            return;
        };

        request.is_decided = true;
        request.needs_completion = self.policy.completion_delivery || request.is_amendment;
        if request.needs_completion && request.awaited_servers != 0 {
            self.completion_queue.push_back(id);
        }

        let call_count = request.calls.len();
        self.in_flight_count -= call_count;
        self.overload_detector.record_decision();
        self.servers
            .record_decisions(reply.server, call_count as u64);

        let push_outcome = |tag, index, pdu| {
            self.stats.pending -= 1;
            let result = Ok(ServerReply {
                server: reply.server,
                request_id: id.with_index(index),
                pdu,
            });
            self.outcomes.push_back(Outcome { tag, result });
        };
        request
            .calls
            .split_reply(reply.pdu, &mut self.pdu_buffer, push_outcome);
    }

    /// Fails each call of `request` that has not been cancelled. Returns the number of all calls.
    pub(super) fn fail_calls(&mut self, mut request: PendingRequest, cause: NoDecision) -> u64 {
        for tag in request.calls.take_tags() {
            self.stats.pending -= 1;
            let result = Err(cause);
            self.outcomes.push_back(Outcome { tag, result });
        }
        request.calls.len() as u64
    }

    /// Returns the error for a request that cannot enter the send queue or has expired in it.
    pub(super) fn get_unsent_cause(&self) -> NoDecision {
        if self.has_servers() {
            NoDecision::Overloaded(self.policy.max_queued)
        } else {
            NoDecision::NoServers
        }
    }
}
