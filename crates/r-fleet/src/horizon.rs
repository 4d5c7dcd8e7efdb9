//! Computes the *repair horizon*: the time before which every node has every other's operations.
//!
//! A node keeps its operation log from the horizon on, and sends that part of it with its state. A
//! peer that is down or unreachable holds the horizon back, and so does one that cannot reach a third
//! node.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use r_engine::LocalTime;

/// The progress of repair with each peer, except this node itself.
#[derive(Default)]
pub struct RepairProgress(BTreeMap<SocketAddr, Option<ExchangeResult>>);

/// The result of the last complete exchange with a peer.
#[derive(Clone, Copy)]
pub struct ExchangeResult {
    /// This node has every operation that the peer logged before this time.
    pub fetched_until: LocalTime,
    /// The peer has every operation that its own peers logged before this time.
    pub peer_fetched_until: LocalTime,
}

impl RepairProgress {
    pub fn has_peers(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn add_peer(&mut self, address: SocketAddr) {
        self.0.entry(address).or_default();
    }

    pub fn remove_peer(&mut self, address: SocketAddr) {
        self.0.remove(&address);
    }

    pub fn record_exchange(&mut self, address: SocketAddr, progress: ExchangeResult) {
        self.0.insert(address, Some(progress));
    }

    /// Returns the time before which this node has the operations of all peers.
    pub fn compute_fetched_until(&self, current_horizon: LocalTime) -> LocalTime {
        self.find_earliest(current_horizon, |peer| peer.fetched_until)
    }

    pub fn compute_horizon(&self, current_horizon: LocalTime) -> LocalTime {
        self.find_earliest(current_horizon, |peer| {
            peer.fetched_until.min(peer.peer_fetched_until)
        })
    }

    /// A peer without a complete exchange counts as `current_horizon`, which it therefore holds back.
    fn find_earliest(
        &self,
        current_horizon: LocalTime,
        get_time: impl Fn(ExchangeResult) -> LocalTime,
    ) -> LocalTime {
        self.0
            .values()
            .map(|peer| peer.map_or(current_horizon, &get_time))
            .min()
            .unwrap_or(current_horizon)
    }
}
