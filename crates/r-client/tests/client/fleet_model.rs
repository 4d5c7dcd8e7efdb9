//! Several dispatchers and a model of a fleet with finite capacity, in steps of 1 ms.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use r_client::Stats;
use r_client::delivery::Dispatcher;
use r_client::{NoDecision, Policy};
use r_wire::RequestId;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::fixture::{Fixture, build_servers, get_server_address};

/// The queue delay above which the fleet sheds.
const TARGET_DELAY_MS: usize = 10;
/// The interval at which the fleet updates its admitted share.
const CONTROL_INTERVAL_MS: u64 = 20;

/// A request in the fleet's queue: the client's index, the ID, and the servers that received it.
type QueuedRequest = (usize, RequestId, Vec<u64>);

pub struct FleetModel {
    pub clients: Vec<Fixture>,
    /// The servers that reply.
    pub live_server_ids: Vec<u64>,
    /// The probability that a datagram is lost, in each direction.
    pub loss_probability: f64,
    /// Requests decided in a millisecond.
    capacity: usize,
    admitted_share: f64,
    /// The requests that have arrived in this control interval, including those that were shed.
    arrival_count: usize,
    queue: VecDeque<QueuedRequest>,
    now_ms: u64,
    rng: StdRng,
}

/// The results of the calls that finished during one [`FleetModel::run_load`].
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CallCounts {
    pub decided: usize,
    pub timed_out: usize,
    pub unsent: usize,
}

impl FleetModel {
    pub fn new(client_count: usize, server_ids: &[u64], capacity: usize) -> Self {
        let create_client = |index: usize| {
            let mut client = Fixture::new();
            // Each client needs its own request IDs.
            client.dispatcher =
                Dispatcher::new(&client.key, Policy::default(), [index as u8; 32]).unwrap();
            client.dispatcher.set_servers(&build_servers(server_ids));
            client
        };
        Self {
            clients: (0..client_count).map(create_client).collect(),
            live_server_ids: server_ids.to_vec(),
            loss_probability: 0.0,
            capacity,
            admitted_share: 1.0,
            arrival_count: 0,
            queue: VecDeque::new(),
            now_ms: 0,
            rng: StdRng::seed_from_u64(1),
        }
    }

    /// Makes each client submit `calls_per_ms` calls in each of `duration_ms` steps.
    pub fn run_load(&mut self, calls_per_ms: usize, duration_ms: u64) -> CallCounts {
        let mut counts = CallCounts::default();
        for _ in 0..duration_ms {
            self.now_ms += 1;
            self.send_replies();
            for index in 0..self.clients.len() {
                self.run_client(index, calls_per_ms, &mut counts);
                self.receive_requests(index);
            }
            if self.now_ms.is_multiple_of(CONTROL_INTERVAL_MS) {
                self.update_admitted_share();
            }
        }
        counts
    }

    /// Returns the statistics of the first client.
    pub fn get_stats(&self) -> Stats {
        self.clients[0].dispatcher.stats()
    }

    fn run_client(&mut self, index: usize, call_count: usize, counts: &mut CallCounts) {
        let client = &mut self.clients[index];
        client.now = Duration::from_millis(self.now_ms);
        client.advance_ms(0);
        counts.unsent += (0..call_count)
            .filter(|_| client.submit_request().is_err())
            .count();
        client.collect_outputs();

        for (_, result) in client.outcomes.drain(..) {
            match result {
                Ok(_) => counts.decided += 1,
                Err(NoDecision::Timeout) => counts.timed_out += 1,
                Err(_) => counts.unsent += 1,
            }
        }
    }

    fn receive_requests(&mut self, index: usize) {
        let mut server_ids_by_request = BTreeMap::<_, Vec<u64>>::new();
        for datagram in self.clients[index].sent.drain(..) {
            let server_id = datagram.destination.port().into();
            if self.live_server_ids.contains(&server_id)
                && !self.rng.random_bool(self.loss_probability)
            {
                let server_ids = server_ids_by_request.entry(datagram.request_id.0);
                server_ids.or_default().push(server_id);
            }
        }

        for (id, server_ids) in server_ids_by_request {
            self.arrival_count += 1;
            let priority = f64::from(u16::from_le_bytes([id[9], id[10]])) / 65_536.0;
            if priority < self.admitted_share {
                self.queue.push_back((index, RequestId(id), server_ids));
            }
        }
    }

    fn send_replies(&mut self) {
        let reply_count = self.capacity.min(self.queue.len());
        for (index, id, server_ids) in self.queue.drain(..reply_count) {
            let client = &mut self.clients[index];
            for server_id in server_ids {
                if !self.rng.random_bool(self.loss_probability) {
                    let mut datagram = client.seal_grant(server_id, id, true);
                    let source = get_server_address(server_id);
                    client
                        .dispatcher
                        .handle_datagram(client.now, source, &mut datagram);
                }
            }
        }
    }

    /// Moves the admitted share part of the way to the one that would restore the target delay in
    /// one interval, at the last arrival rate.
    fn update_admitted_share(&mut self) {
        let allowed_count = (self.capacity * (CONTROL_INTERVAL_MS as usize + TARGET_DELAY_MS))
            .saturating_sub(self.queue.len());
        let arrival_count = std::mem::take(&mut self.arrival_count).max(1);
        let target_share = allowed_count as f64 / arrival_count as f64;
        let ratio = (target_share / self.admitted_share).clamp(0.25, 4.0);
        self.admitted_share = (self.admitted_share * ratio.powf(0.3)).clamp(0.02, 1.0);
    }
}
