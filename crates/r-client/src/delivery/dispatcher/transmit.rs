//! The send path: queues requests and samples, and turns them into datagrams.

use std::net::SocketAddr;
use std::time::Duration;

use r_wire::{Report, RequestId, Sample};
use rand::RngExt;

use super::backoff::BudgetMode;
use super::state::Dispatcher;
use crate::delivery::in_flight_limit::MINIMUM_DIVISOR;
use crate::delivery::packing::{MAX_CALLS_PER_DATAGRAM, Submission};
use crate::delivery::pending::{MAX_QUEUED_CALLS, get_request_index};
use crate::delivery::server_list::ServerSet;
use crate::error::NoDecision;

/// The maximum number of latency samples that wait to be sent. Further samples are dropped.
const MAX_QUEUED_SAMPLES: usize = 1 << 14;

/// A call joins only a datagram that has been queued for less than this, because all of a
/// datagram's calls expire in the queue together.
const MAX_PACKING_AGE: Duration = Duration::from_millis(1);

impl Dispatcher {
    /// Adds a request or amendment PDU, which must fit in one datagram, to the send queue.
    /// Returns the request's own ID, also if it shares a datagram.
    ///
    /// Unless this fails or the request is cancelled, exactly one
    /// [`Outcome`](crate::delivery::Outcome) will carry `tag`.
    ///
    /// # Errors
    ///
    /// Fails if the send queue is full, or if no server is known and an earlier request has already
    /// expired while waiting for one. While the fleet is overloaded, the queue accepts only
    /// `max_on_wire` requests, but still accepts amendments.
    pub fn submit_request(
        &mut self,
        now: Duration,
        tag: u64,
        pdu: &[u8],
    ) -> Result<RequestId, NoDecision> {
        self.backlog_detector
            .record_arrival(now, || self.send_queue.get_oldest_call_time());

        let has_discovery_timed_out = self.is_outage_suspected && !self.has_servers();
        let max_queued = self.policy.max_queued.min(MAX_QUEUED_CALLS);
        if has_discovery_timed_out || self.send_queue.len() >= max_queued {
            self.stats.unsent += 1;
            return Err(self.get_unsent_cause());
        }

        self.update_backoff(now);
        let submission = Submission::new(pdu);
        let is_amendment = submission.is_amendment;
        if self.in_flight_limit.is_backing_off()
            && self.send_queue.len() >= self.policy.max_on_wire
            && !is_amendment
        {
            self.stats.unsent += 1;
            self.stats.throttled += 1;
            return Err(NoDecision::FleetOverloaded);
        }

        self.stats.pending += 1;
        if let Some(id) = self.try_pack_call(now, tag, &submission) {
            return Ok(id);
        }
        let random_id = self.generate_request_id();
        let id = self.pending.insert(random_id, tag, &submission);
        self.send_queue.push_call(now, id, is_amendment);
        Ok(id)
    }

    /// Adds a call to the newest unsent datagram, if both can be packed. Returns the call's ID.
    #[inline]
    fn try_pack_call(
        &mut self,
        now: Duration,
        tag: u64,
        submission: &Submission<'_>,
    ) -> Option<RequestId> {
        let section = submission.section?;
        let max_call_count = MAX_CALLS_PER_DATAGRAM.min(self.policy.max_on_wire / MINIMUM_DIVISOR);
        let max_pdu_bytes = self.outgoing.credential().max_pdu_bytes();
        let cutoff = now.saturating_sub(MAX_PACKING_AGE);

        self.send_queue
            .try_extend_newest(submission.is_amendment, cutoff, |datagram_id| {
                let request = self.pending.get_mut(datagram_id)?;
                let pdu = &mut request.pdu;
                request
                    .calls
                    .try_append(tag, section, pdu, max_call_count, max_pdu_bytes)
                    .map(|index| datagram_id.with_index(index))
            })
    }

    /// Cancels a request that has no outcome yet, so that it produces none.
    ///
    /// A request that has already been sent is still retransmitted as usual, so that all servers
    /// count it. An amendment is sent in any case, so that a release survives a shutdown.
    pub fn cancel_request(&mut self, id: RequestId) {
        let index = get_request_index(id);
        let datagram_id = id.with_index(index);
        let Some(request) = self.pending.get_mut(datagram_id) else {
            return;
        };

        self.stats.pending -= usize::from(request.calls.cancel(index));
        if !request.is_sent() && !request.is_amendment && request.calls.is_every_call_cancelled() {
            self.pending.remove(datagram_id);
        }
    }

    /// Queues a latency sample. Samples that are queued together share datagrams.
    pub fn queue_sample(&mut self, now: Duration, sample: Sample) {
        if self.sample_queue.len() < MAX_QUEUED_SAMPLES {
            self.sample_queue.push((now, sample));
        } else {
            self.stats.dropped_samples += 1;
        }
    }

    /// Makes the next [`poll_transmit`](Self::poll_transmit) send every pending completion
    /// retransmission, for example before a shutdown.
    ///
    /// These are exempt from the retransmission budgets: their round has not ended, so the missing
    /// replies are usually in transit and do not indicate loss or overload.
    pub fn flush_completions(&mut self) {
        while let Some(id) = self.completion_queue.pop_front() {
            self.queue_completion(id, BudgetMode::Exempt);
        }
    }

    /// Calls `send` with every datagram that is due, grouped by server, oldest server first.
    ///
    /// A request's first round starts here, not at submission. `unix_ms` is the wall clock, which
    /// becomes the timestamp of new datagrams.
    pub fn poll_transmit(
        &mut self,
        now: Duration,
        unix_ms: u64,
        send: impl FnMut(SocketAddr, &[u8]),
    ) {
        self.last_poll_at = now;
        if self.has_servers() {
            self.encode_queued_samples(now, unix_ms);
            self.transmit_queries(unix_ms);

            self.update_backoff(now);
            let primed_servers = match self.servers.select_warm_servers(now) {
                0 => self.servers.select_cold_servers(),
                _ => 0,
            };
            let previous_request_count = self.stats.requests;
            let previous_datagram_count = self.stats.datagrams;
            let in_flight_limit = self.compute_in_flight_limit(now);
            while self.in_flight_count < in_flight_limit
                && let Some(id) = self.pop_next_call(now)
            {
                self.start_first_round(id, primed_servers, now, unix_ms);
            }
            let sent_count = self.stats.requests - previous_request_count;
            self.backlog_detector.record_transmissions(sent_count);
            for budget in self.servers.iter_budgets() {
                budget.deposit_requests(self.stats.datagrams - previous_datagram_count);
            }
        }

        self.outgoing.drain_datagrams(&self.servers, send);
    }

    fn pop_next_call(&mut self, now: Duration) -> Option<RequestId> {
        if self.backlog_detector.has_backlog(now) {
            self.send_queue.pop_amendment_or_newest_request()
        } else {
            self.send_queue.pop_oldest_call()
        }
    }

    /// Sends request `id` to every server, and twice to the cold `primed_servers`.
    fn start_first_round(
        &mut self,
        id: RequestId,
        primed_servers: ServerSet,
        now: Duration,
        unix_ms: u64,
    ) {
        let Some(request) = self.pending.get_mut(id) else {
            return;
        };
        let dedup_ttl_ms = self.policy.dedup_ttl_ms();
        request
            .calls
            .close(&mut request.pdu, dedup_ttl_ms, &mut self.pdu_buffer);
        if request.must_follow_completions() {
            // Completions go first: one that arrived after a reset would charge the bucket again.
            self.flush_completions();
        }
        let Some(request) = self.pending.get_mut(id) else {
            return;
        };

        self.stats.requests += request.calls.len() as u64;
        self.stats.datagrams += 1;
        self.in_flight_count += request.calls.len();

        request.sequence_number = self.stats.datagrams;
        request.sent_at = now;
        request.timestamp_ms = unix_ms;
        request.reply_count_at_send = self.stats.replies;
        request.awaited_servers = self.servers.to_full_set();
        if primed_servers != 0 && !request.is_amendment {
            request.queue_primer(primed_servers, dedup_ttl_ms, &mut self.outgoing);
        }
        request.queue_transmission(request.awaited_servers, &mut self.outgoing);
        self.phases[0].add_request(now, id);
    }

    /// Moves the queued samples into report datagrams for every server. Samples that have waited
    /// longer than `max_queue_time` are dropped.
    fn encode_queued_samples(&mut self, now: Duration, unix_ms: u64) {
        if self.sample_queue.is_empty() {
            return;
        }

        let queued_count = self.sample_queue.len();
        let samples: Vec<Sample> = self
            .sample_queue
            .drain(..)
            .filter(|&(queued_at, _)| now.saturating_sub(queued_at) <= self.policy.max_queue_time)
            .map(|(_, sample)| sample)
            .collect();
        self.stats.samples += samples.len() as u64;
        self.stats.dropped_samples += (queued_count - samples.len()) as u64;

        let max_pdu_bytes = self.outgoing.credential().max_pdu_bytes();
        let samples_per_datagram = Report::capacity(self.dialect, max_pdu_bytes);
        let mut pdu = Vec::new();
        for chunk in samples.chunks(samples_per_datagram) {
            pdu.clear();
            Report::encode(self.dialect, chunk, &mut pdu);
            let id = self.generate_request_id();
            self.outgoing
                .push_pdu(self.servers.to_full_set(), id, unix_ms, &pdu);
        }
    }

    /// Generates a version 4 UUID.
    pub(super) fn generate_request_id(&mut self) -> RequestId {
        let mut bytes = self.rng.random::<u128>().to_le_bytes();
        bytes[6] = (bytes[6] & 0x0F) | 0x40;
        bytes[8] = (bytes[8] & 0x3F) | 0x80;
        RequestId(bytes)
    }
}
