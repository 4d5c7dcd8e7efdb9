//! Eight dispatchers and three real engines on virtual time, as in the overload stress test.
//!
//! The nodes take turns on one core, and follow the admit limits of older nodes. They do not
//! repair each other's counts.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use r_client::Policy;
use r_client::delivery::Dispatcher;
use r_engine::{Engine, LocalTime, Now, QueueSample, Settings, TenantKey, Worker};
use r_wire::{BucketId, Dialect, NonceSequence, Options, Reply, Request, Resource, ServerId};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::fixture::{build_servers, get_server_address};
use crate::support::generate_default_key;

/// The calls per second to which all three nodes can reply.
pub const CAPACITY: u64 = 60_000;
/// The limit of each saturated bucket. Three times capacity offers it ten times that.
pub const BUCKET_LIMIT: u32 = 562;

const CLIENT_COUNT: usize = 8;
const SERVER_IDS: [u64; 3] = [1, 2, 3];
const CALLS_PER_CLIENT_TURN: u64 = 64;
/// Every second call charges one of eight saturated buckets, and each generation has new ones.
const BUCKETS_PER_GENERATION: u64 = 8;
const CALLS_PER_GENERATION: u64 = 3 * CAPACITY / 2;

const STEP_US: u64 = 250;
const REPLY_WORK_NS: u64 = 1_000_000_000 / CAPACITY / 3;
const HEARTBEAT_INTERVAL_US: u64 = 200_000;
const LIMIT_POLL_INTERVAL_US: u64 = 25_000;

struct Node {
    engine: Arc<Engine>,
    worker: Worker,
    /// Each datagram with its arrival time and its client's index.
    socket_buffer: VecDeque<(LocalTime, usize, Vec<u8>)>,
    next_poll_us: u64,
}

pub struct EngineModel {
    pub clients: Vec<Dispatcher>,
    /// The grants that callers received for each bucket. Only the first is not saturated.
    pub grant_counts: Vec<u32>,
    pub failed_count: u64,
    /// The speed of the nodes' core. It is 1 at [`CAPACITY`].
    pub core_speed: f64,
    nodes: Vec<Node>,
    running_node_index: usize,
    remaining_slice_ns: u64,
    call_count: u64,
    now_us: u64,
    rng: StdRng,
}

impl EngineModel {
    pub fn new(seed: u64) -> Self {
        let key = generate_default_key();
        let mut rng = StdRng::seed_from_u64(seed);
        let nodes = SERVER_IDS.map(|server_id| {
            let settings = Settings::small(ServerId(server_id), rng.random());
            let engine = Arc::new(Engine::new(settings));
            engine
                .set_keys(&[TenantKey::new(key.clone(), None)])
                .unwrap();
            Node {
                worker: Worker::new(engine.clone(), 0, NonceSequence::random()),
                engine,
                socket_buffer: VecDeque::new(),
                next_poll_us: rng.random_range(0..HEARTBEAT_INTERVAL_US),
            }
        });
        let clients = [(); CLIENT_COUNT].map(|()| {
            let mut client = Dispatcher::new(&key, Policy::default(), rng.random()).unwrap();
            client.set_servers(&build_servers(&SERVER_IDS));
            client
        });

        Self {
            clients: clients.into(),
            grant_counts: Vec::new(),
            failed_count: 0,
            core_speed: 1.0,
            nodes: nodes.into(),
            running_node_index: 0,
            remaining_slice_ns: 0,
            call_count: 0,
            now_us: 0,
            rng,
        }
    }

    /// Offers `load` times [`CAPACITY`] for `duration_ms`.
    pub fn run_load(&mut self, load: f64, duration_ms: u64) {
        for _ in 0..duration_ms {
            for _ in 0..(load * CAPACITY as f64 / 1000.0) as u64 {
                self.submit_call();
            }
            for _ in 0..1000 / STEP_US {
                self.run_clients();
                self.now_us += STEP_US;
                self.run_nodes();
                self.poll_admit_limits();
            }
        }
    }

    fn read_clock(&self) -> Now {
        Now::new(Duration::from_micros(self.now_us), self.now_us / 1000)
    }

    fn submit_call(&mut self) {
        let call_index = self.call_count;
        self.call_count += 1;
        let (bucket_index, limit) = if call_index.is_multiple_of(2) {
            (0, u32::MAX)
        } else {
            let first_index = 1 + call_index / CALLS_PER_GENERATION * BUCKETS_PER_GENERATION;
            let offset = call_index / 2 % BUCKETS_PER_GENERATION;
            (first_index + offset, BUCKET_LIMIT)
        };
        let resources = [Resource {
            id: BucketId(u128::from(bucket_index).to_le_bytes()),
            window: 3_600_000,
            limit,
            tokens: 1,
        }];

        let client =
            &mut self.clients[(call_index / CALLS_PER_CLIENT_TURN) as usize % CLIENT_COUNT];
        let ttl_ms = client.dedup_ttl_ms();
        let options = Options::default();
        let mut pdu = Vec::new();
        Request::encode(Dialect::B, ttl_ms, &[], &resources, None, options, &mut pdu);
        let result = client.submit_request(Duration::from_micros(self.now_us), bucket_index, &pdu);
        self.failed_count += u64::from(result.is_err());
    }

    fn run_clients(&mut self) {
        let clock = self.read_clock();
        let now = Duration::from_micros(self.now_us);
        for (client_index, client) in self.clients.iter_mut().enumerate() {
            if client
                .poll_timeout()
                .is_some_and(|deadline| deadline <= now)
            {
                client.handle_timeout(now);
            }
            client.poll_transmit(now, clock.unix_ms, |destination, datagram| {
                let node = &mut self.nodes[usize::from(destination.port()) - 1];
                node.socket_buffer
                    .push_back((clock.monotonic, client_index, datagram.to_vec()));
            });

            while let Some(outcome) = client.poll_outcome() {
                let Ok(reply) = outcome.result else {
                    self.failed_count += 1;
                    continue;
                };
                let bucket_index = outcome.tag as usize;
                if self.grant_counts.len() <= bucket_index {
                    self.grant_counts.resize(bucket_index + 1, 0);
                }
                let is_grant = Reply::decode(Dialect::B, reply.pdu()).unwrap().is_grant();
                self.grant_counts[bucket_index] += u32::from(is_grant);
            }
        }
    }

    /// Runs the nodes for one step, in time slices of 1 to 4 ms.
    fn run_nodes(&mut self) {
        let mut remaining_step_ns = (1000.0 * STEP_US as f64 * self.core_speed) as u64;
        while remaining_step_ns > 0 && self.nodes.iter().any(|node| !node.socket_buffer.is_empty())
        {
            if self.remaining_slice_ns > 0
                && let Some(work_ns) = self.handle_next_datagram()
            {
                remaining_step_ns = remaining_step_ns.saturating_sub(work_ns);
                self.remaining_slice_ns = self.remaining_slice_ns.saturating_sub(work_ns);
            } else {
                self.running_node_index = (self.running_node_index + 1) % self.nodes.len();
                self.remaining_slice_ns = self.rng.random_range(1_000_000..4_000_000);
            }
        }
    }

    /// Passes the running node its next datagram, if it has one, and returns the cost.
    fn handle_next_datagram(&mut self) -> Option<u64> {
        let clock = self.read_clock();
        let node = &mut self.nodes[self.running_node_index];
        let (arrived_at, client_index, mut datagram) = node.socket_buffer.pop_front()?;
        let sample = QueueSample {
            arrived_at,
            is_drained: node.socket_buffer.is_empty(),
            ..QueueSample::default()
        };
        node.worker.observe_queue(sample, clock.monotonic);

        let sealed_datagram = datagram.clone();
        let mut reply = None;
        node.worker.handle_queued_datagrams(
            clock,
            LocalTime::MAX,
            [((), arrived_at, &mut datagram[..])],
            |(), bytes| reply = Some(bytes.to_vec()),
        );

        let Some(mut reply) = reply else {
            let was_decrypted = datagram != sealed_datagram;
            return Some(REPLY_WORK_NS / if was_decrypted { 4 } else { 32 });
        };
        let source = get_server_address(SERVER_IDS[self.running_node_index]);
        let now = Duration::from_micros(self.now_us);
        self.clients[client_index].handle_datagram(now, source, &mut reply);
        Some(REPLY_WORK_NS)
    }

    fn poll_admit_limits(&mut self) {
        let now = self.read_clock().monotonic;
        for index in 1..self.nodes.len() {
            let (older_nodes, [node, ..]) = self.nodes.split_at_mut(index) else {
                unreachable!("index is less than the number of nodes");
            };
            if node.engine.is_shedding() {
                node.next_poll_us = node.next_poll_us.min(self.now_us + LIMIT_POLL_INTERVAL_US);
            }
            if self.now_us < node.next_poll_us {
                continue;
            }

            node.next_poll_us = self.now_us + HEARTBEAT_INTERVAL_US;
            for (peer, peer_id) in older_nodes.iter().zip(SERVER_IDS) {
                let limits = peer.engine.list_admit_limits(now);
                node.engine
                    .follow_admit_limits(ServerId(peer_id), &limits, now);
            }
        }
    }
}
