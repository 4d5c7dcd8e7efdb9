//! The simulated network: delay, loss, duplication and partitions.
//!
//! An *endpoint* is a node or a client. Node `i` is endpoint `i`, and client `i` is endpoint
//! `MAX_NODES + i`.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use rand::RngExt;

use crate::constants::{CLIENT_COUNT, MAX_NODES, MS};
use crate::random::SeededRng;

const ENDPOINT_COUNT: usize = MAX_NODES + CLIENT_COUNT;

/// The time after which TCP retransmits a lost segment.
const RETRANSMISSION_TIMEOUT_US: u64 = 200 * MS;

pub struct Network {
    pub loss_probability: f64,
    delay_us: Range<u64>,
    /// When each direction is unblocked, indexed by source and then destination endpoint.
    blocked_until_us: [[u64; ENDPOINT_COUNT]; ENDPOINT_COUNT],
}

/// Returns the address whose port is `node`. It is only an identifier: no socket uses it.
pub fn get_node_address(node: usize) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, node as u16).into()
}

impl Network {
    /// Creates a network without loss or partitions.
    pub fn new(delay_us: Range<u64>) -> Self {
        Self {
            loss_probability: 0.0,
            delay_us,
            blocked_until_us: Default::default(),
        }
    }

    /// Blocks all traffic from the endpoints in `endpoint_mask` to the other endpoints.
    pub fn block_outbound(&mut self, endpoint_mask: u32, until_us: u64) {
        let (sources, destinations): (Vec<_>, Vec<_>) =
            (0..ENDPOINT_COUNT).partition(|endpoint| endpoint_mask & (1 << endpoint) != 0);

        for &from in &sources {
            for &to in &destinations {
                self.blocked_until_us[from][to] = self.blocked_until_us[from][to].max(until_us);
            }
        }
    }

    /// Blocks all traffic between different nodes.
    pub fn block_peer_links(&mut self, until_us: u64) {
        for (from, row) in self.blocked_until_us[..MAX_NODES].iter_mut().enumerate() {
            for to in (0..MAX_NODES).filter(|&to| to != from) {
                row[to] = row[to].max(until_us);
            }
        }
    }

    /// When both directions between two endpoints are unblocked, as a TCP connection requires.
    pub fn get_partition_end_us(&self, first: usize, second: usize) -> u64 {
        self.blocked_until_us[first][second].max(self.blocked_until_us[second][first])
    }

    /// Returns the arrival time of a datagram that is sent at `now_us`, or `None` if it is lost.
    pub fn sample_datagram_arrival_us(
        &self,
        from: usize,
        to: usize,
        now_us: u64,
        rng: &mut SeededRng,
    ) -> Option<u64> {
        let is_blocked = now_us < self.blocked_until_us[from][to];
        if is_blocked || rng.random_bool(self.loss_probability) {
            return None;
        }
        Some(now_us + self.sample_delay_us(rng))
    }

    /// Returns the arrival time of a message that is written to a TCP connection at `now_us`. Loss
    /// and partitions only delay it.
    pub fn sample_stream_arrival_us(
        &self,
        from: usize,
        to: usize,
        now_us: u64,
        rng: &mut SeededRng,
    ) -> u64 {
        let is_lost = rng.random_bool(self.loss_probability);
        let sent_at_us = now_us.max(self.get_partition_end_us(from, to));
        sent_at_us + self.sample_delay_us(rng) + u64::from(is_lost) * RETRANSMISSION_TIMEOUT_US
    }

    /// Returns a random one-way delay.
    pub fn sample_delay_us(&self, rng: &mut SeededRng) -> u64 {
        rng.random_range(self.delay_us.clone())
    }
}
