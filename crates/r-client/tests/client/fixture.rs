//! A dispatcher on virtual time. The test supplies every server reply.

use std::net::SocketAddr;
use std::time::Duration;

use r_client::delivery::{Dispatcher, Server};
use r_client::{NoDecision, Policy, ServerId};
use r_wire::{
    Amendment, AmendmentAction, ApiKey, BucketId, Dialect, Header, Options, Receipt, Request,
    RequestId, Resource,
};

use crate::support::{encode_grant, generate_default_key, seal_reply};

/// The one bucket in each of the fixture's requests.
pub const BUCKET_ID: BucketId = BucketId([7; 16]);

/// A datagram that the dispatcher transmitted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SentDatagram {
    pub sent_at_ms: u64,
    pub destination: SocketAddr,
    pub request_id: RequestId,
    pub bytes: Vec<u8>,
}

/// A dispatcher, its virtual clock, and a log of its outputs.
pub struct Fixture {
    pub key: ApiKey,
    pub dispatcher: Dispatcher,
    pub now: Duration,
    pub sent: Vec<SentDatagram>,
    /// For each finished request, the time in milliseconds and the ID of the deciding server.
    pub outcomes: Vec<(u64, Result<u64, NoDecision>)>,
}

/// Returns the address of a server: its port is its ID. Nothing is sent to these addresses.
pub fn get_server_address(server_id: u64) -> SocketAddr {
    ([127, 0, 0, 1], server_id as u16).into()
}

/// Builds a server list with known IDs, as DNS discovery would.
pub fn build_servers(server_ids: &[u64]) -> Vec<Server> {
    server_ids
        .iter()
        .map(|&id| Server {
            id: Some(ServerId(id)),
            addresses: vec![get_server_address(id)],
        })
        .collect()
}

impl Fixture {
    /// Creates a fixture with the servers 1, 2 and 3, and the default policy.
    pub fn new() -> Self {
        Self::with_policy(Policy::default())
    }

    pub fn with_policy(policy: Policy) -> Self {
        Self::from_parts(generate_default_key(), policy, &build_servers(&[3, 1, 2]))
    }

    pub fn with_servers(servers: &[Server]) -> Self {
        Self::from_parts(generate_default_key(), Policy::default(), servers)
    }

    pub fn from_parts(key: ApiKey, policy: Policy, servers: &[Server]) -> Self {
        let mut dispatcher = Dispatcher::new(&key, policy, [1; 32]).unwrap();
        dispatcher.set_servers(servers);
        Self {
            key,
            dispatcher,
            now: Duration::ZERO,
            sent: Vec::new(),
            outcomes: Vec::new(),
        }
    }

    /// Submits a request without transmitting it.
    pub fn submit_request(&mut self) -> Result<RequestId, NoDecision> {
        let resources = [Resource {
            id: BUCKET_ID,
            window: 1000,
            limit: 5,
            tokens: 1,
        }];
        let dedup_ttl_ms = self.dispatcher.dedup_ttl_ms();
        let options = Options::default();

        let mut pdu = Vec::new();
        Request::encode(
            Dialect::B,
            dedup_ttl_ms,
            &[],
            &resources,
            None,
            options,
            &mut pdu,
        );
        self.dispatcher.submit_request(self.now, 0, &pdu)
    }

    /// Submits a reset of no buckets without transmitting it.
    pub fn submit_reset(&mut self) -> RequestId {
        let mut pdu = Vec::new();
        Amendment::encode(60, AmendmentAction::Reset, &[], &mut pdu);
        self.dispatcher.submit_request(self.now, 0, &pdu).unwrap()
    }

    /// Delivers server `server_id`'s receipt for the reset `id`.
    pub fn deliver_receipt(&mut self, server_id: u64, id: RequestId) {
        let mut pdu = Vec::new();
        Receipt::encode(&[], &mut pdu);
        let datagram = seal_reply(&self.key, server_id, id, true, &pdu);
        self.deliver_datagram(get_server_address(server_id), datagram);
    }

    /// Submits a request, and transmits it if the policy allows.
    pub fn send_request(&mut self) -> RequestId {
        let id = self.submit_request().unwrap();
        self.collect_outputs();
        id
    }

    /// Seals a valid grant of request `id` from server `server_id`.
    pub fn seal_grant(&self, server_id: u64, id: RequestId, keep_port: bool) -> Vec<u8> {
        seal_reply(
            &self.key,
            server_id,
            id,
            keep_port,
            &encode_grant(&[BUCKET_ID]),
        )
    }

    /// Delivers a valid grant of request `id` from server `server_id`.
    pub fn deliver_grant(&mut self, server_id: u64, id: RequestId) {
        let datagram = self.seal_grant(server_id, id, true);
        self.deliver_datagram(get_server_address(server_id), datagram);
    }

    pub fn deliver_datagram(&mut self, source: SocketAddr, mut datagram: Vec<u8>) {
        self.dispatcher
            .handle_datagram(self.now, source, &mut datagram);
        self.collect_outputs();
    }

    /// Advances the virtual clock, and handles each timeout at its own deadline.
    pub fn advance_ms(&mut self, duration_ms: u64) {
        let end = self.now + Duration::from_millis(duration_ms);
        while let Some(deadline) = self.dispatcher.poll_timeout()
            && deadline <= end
        {
            self.now = self.now.max(deadline);
            self.dispatcher.handle_timeout(self.now);
            self.collect_outputs();
        }
        self.now = end;
    }

    /// Moves the dispatcher's due datagrams to `sent`, and its outcomes to `outcomes`.
    pub fn collect_outputs(&mut self) {
        let now_ms = self.now.as_millis() as u64;

        self.dispatcher
            .poll_transmit(self.now, now_ms, |destination, bytes| {
                self.sent.push(SentDatagram {
                    sent_at_ms: now_ms,
                    destination,
                    request_id: Header::decode(bytes).unwrap().request_id,
                    bytes: bytes.to_vec(),
                });
            });

        while let Some(outcome) = self.dispatcher.poll_outcome() {
            let result = outcome.result.map(|reply| reply.server.0);
            self.outcomes.push((now_ms, result));
        }
    }

    /// Returns the time in milliseconds and the destination port of each transmission of `id`.
    pub fn get_transmissions(&self, id: RequestId) -> Vec<(u64, u16)> {
        self.sent
            .iter()
            .filter(|datagram| datagram.request_id == id)
            .map(|datagram| (datagram.sent_at_ms, datagram.destination.port()))
            .collect()
    }

    /// Runs one request to which `server_ids` reply immediately, in that order. Returns its latency
    /// in milliseconds and the ID of the deciding server.
    pub fn run_request(&mut self, server_ids: &[u64]) -> (u64, u64) {
        let start_ms = self.now.as_millis() as u64;
        let id = self.send_request();
        for &server_id in server_ids {
            self.deliver_grant(server_id, id);
        }
        self.advance_ms(100);

        let (end_ms, result) = self.outcomes.pop().unwrap();
        (end_ms - start_ms, result.unwrap())
    }
}
