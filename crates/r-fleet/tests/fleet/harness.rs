//! Two nodes and one link, through which the local node pulls from the peer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use r_engine::{
    ClockOffset, Engine, Export, Import, ImportStats, Now, Settings, TenantKey, Worker,
};
use r_fleet::{
    Fleet, Identity, Link, PeerRequest, PeerResponse, Phase, ProtocolError, ResponseStream, TICK_US,
};
use r_wire::{
    ApiKey, AuthMethod, BucketId, Credential, Dialect, Header, KeyFormat, KeyId, NonceSequence,
    Options, Quotas, Request, RequestId, Resource, ServerId,
};

use crate::event_capture::{install_subscriber, take_events};

const HEARTBEAT_TICKS: u64 = 4;
const TICK: Duration = Duration::from_micros(TICK_US);

pub struct Node {
    pub engine: Arc<Engine>,
    pub fleet: Arc<Fleet>,
}

pub struct NodePair {
    pub local: Node,
    pub peer: Node,
    pub link: Link,
    /// The time on both nodes' clocks.
    pub uptime: Duration,
    request_count: u8,
}

impl Node {
    fn new(id: u8) -> Self {
        Self::with_incarnation(id, id.into())
    }

    pub fn with_incarnation(id: u8, incarnation: u64) -> Self {
        install_subscriber();
        let engine = Engine::new(Settings {
            has_peers: true,
            ..Settings::small(ServerId(id.into()), id.into())
        });
        let keys = [TenantKey::new(build_key(), Some("shop"))];
        engine.set_keys(&keys).unwrap();

        let identity = Identity {
            server_id: ServerId(id.into()),
            incarnation,
            addresses: vec![get_address(id)],
        };
        Self {
            engine: Arc::new(engine),
            fleet: Arc::new(Fleet::new(identity)),
        }
    }

    /// Grants one token from a new bucket. `id` is both the bucket ID and the request ID.
    pub fn grant_token(&self, id: u8, now: Now) {
        let resources = [Resource {
            id: BucketId([id; 16]),
            window: 60_000,
            limit: 10,
            tokens: 1,
        }];
        let options = Options::default();
        let mut pdu = Vec::new();
        Request::encode(Dialect::B, 60, &[], &resources, None, options, &mut pdu);

        let key = build_key();
        let header = Header {
            sender: key.id().0,
            request_id: RequestId([id; 16]),
            timestamp_ms: now.unix_ms,
            keep_port: false,
        };
        let mut datagram = Vec::new();
        Credential::new(&key).seal(&header, &pdu, &mut NonceSequence::random(), &mut datagram);

        let mut worker = Worker::new(self.engine.clone(), 0, NonceSequence::random());
        worker.handle_datagrams(now, [((), &mut datagram[..])], |(), _| ());
    }
}

impl NodePair {
    /// Returns a pair whose peer is serving, and whose local node is loading.
    pub fn new() -> Self {
        Self::with_peer_id(2)
    }

    /// Like [`new`](Self::new). The local node has the server ID 1.
    pub fn with_peer_id(peer_id: u8) -> Self {
        let local = Node::new(1);
        let link = Link::new(
            get_address(peer_id),
            local.engine.clone(),
            local.fleet.clone(),
        );
        let pair = Self {
            local,
            peer: Node::new(peer_id),
            link,
            uptime: Duration::ZERO,
            request_count: 0,
        };

        pair.peer.fleet.finish_loading(true, pair.now().monotonic);
        take_events();
        pair
    }

    /// Returns a pair in which both nodes are serving.
    pub fn start_synchronized() -> Self {
        let mut pair = Self::new();
        pair.local.fleet.finish_loading(false, pair.now().monotonic);
        pair.run_exchange();
        assert_eq!(pair.local.fleet.tick(pair.now().monotonic), Phase::Serving);

        take_events();
        pair
    }

    pub fn now(&self) -> Now {
        Now::new(
            self.uptime,
            1_800_000_000_000 + self.uptime.as_millis() as u64,
        )
    }

    pub fn get_import_stats(&self) -> ImportStats {
        self.local.fleet.get_status(self.now().monotonic).imported
    }

    pub fn grant_on_both_nodes(&mut self) {
        self.grant_on_peer();
        self.local.grant_token(self.request_count, self.now());
    }

    pub fn grant_on_peer(&mut self) {
        self.request_count += 1;
        self.peer.grant_token(self.request_count, self.now());
    }

    /// Gives the peer a bucket that is not in its log, so only a state merge can copy it.
    pub fn import_bucket_on_peer(&mut self) {
        let now = self.now();
        let source = Node::new(3);
        self.request_count += 1;
        source.grant_token(self.request_count, now);

        let mut export = Export::for_snapshot(&source.engine);
        let mut import = Import::new(ClockOffset::ZERO);
        while let Some(chunk) = export.next_chunk(&source.engine, now) {
            import.apply_chunk(&self.peer.engine, &chunk, now).unwrap();
        }
    }

    /// Advances the time by one heartbeat interval, and ticks both nodes so that neither stalls.
    pub fn advance_to_next_heartbeat(&mut self) {
        for _ in 0..HEARTBEAT_TICKS {
            self.uptime += TICK;
            self.local.fleet.tick(self.now().monotonic);
            self.peer.fleet.tick(self.now().monotonic);
        }
    }

    pub fn run_heartbeats(&mut self, count: usize) {
        for _ in 0..count {
            self.advance_to_next_heartbeat();
            self.run_exchange();
        }
    }

    /// Delivers the peer's responses until the link has no request that is due.
    pub fn run_exchange(&mut self) {
        while let Some(request) = self.poll_request() {
            let final_response = self.deliver_chunks(&request);
            self.deliver(final_response).unwrap();
        }
    }

    /// Runs the next heartbeat up to its summary, and returns the request that follows, if any.
    pub fn compare_digests(&mut self) -> Option<PeerRequest> {
        self.advance_to_next_heartbeat();
        let request = self.poll_request().expect("a heartbeat is due");
        let summary = self.deliver_chunks(&request);
        self.deliver(summary).unwrap();
        self.poll_request()
    }

    /// Makes the local node miss a grant, and returns its request for the peer's operations.
    pub fn start_operations_fetch(&mut self) -> PeerRequest {
        self.grant_on_peer();
        let request = self.compare_digests().expect("the digests differ");
        assert!(matches!(request, PeerRequest::Operations { .. }));
        request
    }

    /// Makes the local node fall back to a state merge, and returns its request for that state.
    pub fn start_state_merge(&mut self) -> PeerRequest {
        self.import_bucket_on_peer();
        self.start_operations_fetch();
        self.deliver(PeerResponse::Unavailable).unwrap();

        let request = self.poll_request().expect("the link falls back");
        assert!(matches!(request, PeerRequest::State { .. }));
        request
    }

    /// Delivers the peer's chunks for `request`, and returns the final response undelivered.
    pub fn deliver_chunks(&mut self, request: &PeerRequest) -> PeerResponse {
        let now = self.now();
        let mut responses = ResponseStream::new(request, &self.peer.engine, &self.peer.fleet, now);
        loop {
            match responses.next_response(&self.peer.engine, now).unwrap() {
                chunk @ PeerResponse::Chunk(..) => self.deliver(chunk).unwrap(),
                final_response => return final_response,
            }
        }
    }

    pub fn deliver(&mut self, response: PeerResponse) -> Result<(), ProtocolError> {
        self.link.handle_response(response, self.now())
    }

    fn poll_request(&mut self) -> Option<PeerRequest> {
        self.link.poll_request(self.now().monotonic)
    }
}

pub fn get_address(id: u8) -> SocketAddr {
    ([127, 0, 0, 1], id.into()).into()
}

fn build_key() -> ApiKey {
    let quotas = Quotas::default();
    ApiKey::new(AuthMethod::Aes, KeyFormat::V1, KeyId(1), [1; 32], quotas).unwrap()
}
