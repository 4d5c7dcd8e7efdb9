//! The data for one node in the output of `status`. The field names are those of the JSON output.

use std::net::SocketAddr;

use r_service::status::{NodeState, NodeStatus};
use serde::Serialize;

use crate::inspect::StatusError;

/// The keys of [`NodeStatus::datagrams`] that count dropped datagrams.
/// `forgotten` counts requests whose dedup entry may already have been evicted.
const DROP_OUTCOMES: [&str; 8] = [
    "malformed",
    "unknown_key",
    "wrong_auth_type",
    "not_authentic",
    "stale_timestamp",
    "forgotten",
    "shed",
    "expired",
];

#[derive(Serialize)]
pub struct NodeRow {
    pub address: SocketAddr,
    pub server_id: Option<u64>,
    /// Whether this is the serving node with the lowest ID, whose replies clients prefer.
    pub oldest: bool,
    pub per_second: Option<Rates>,
    pub status: Option<NodeStatus>,
    /// Why `status` is `None`.
    pub error: Option<String>,
}

/// Requests granted, requests refused and datagrams dropped, each per second.
#[derive(Serialize)]
pub struct Rates {
    pub granted: f64,
    pub refused: f64,
    pub dropped: f64,
}

impl NodeRow {
    pub fn from_status(address: SocketAddr, status: NodeStatus, rates: Option<Rates>) -> Self {
        Self {
            address,
            server_id: Some(status.server_id),
            oldest: false,
            per_second: rates,
            status: Some(status),
            error: None,
        }
    }

    pub fn from_error(address: SocketAddr, server_id: Option<u64>, error: &StatusError) -> Self {
        Self {
            address,
            server_id,
            oldest: false,
            per_second: None,
            status: None,
            error: Some(error.to_string()),
        }
    }

    /// Whether the node serves and is not cold.
    pub fn is_serving(&self) -> bool {
        self.status
            .as_ref()
            .is_some_and(|status| status.state == NodeState::Serving && !status.cold)
    }
}

impl Rates {
    /// Computes the rates between two statuses of one node. Returns `None` if its uptime did not
    /// increase or a counter decreased, as happens when it restarts.
    pub fn from_statuses(before: &NodeStatus, after: &NodeStatus) -> Option<Self> {
        let elapsed_ms = after.uptime_ms.checked_sub(before.uptime_ms)?;
        if elapsed_ms == 0 {
            return None;
        }

        let compute_rate = |read_counter: fn(&NodeStatus) -> u64| {
            let increase = read_counter(after).checked_sub(read_counter(before))?;
            Some(increase as f64 * 1000.0 / elapsed_ms as f64)
        };
        // The kernel counts a GSO batch as one packet. The dropped packets are assumed to have held
        // as many datagrams, on average, as the received ones.
        let packet_rate = compute_rate(|status| status.received_packets)?;
        let datagrams_per_packet = if packet_rate > 0.0 {
            (compute_rate(count_datagrams)? / packet_rate).max(1.0)
        } else {
            1.0
        };
        let kernel_drop_rate = compute_rate(|status| status.kernel_drops.unwrap_or(0))?;

        Some(Self {
            granted: compute_rate(count_granted)?,
            refused: compute_rate(count_refused)?,
            dropped: compute_rate(count_dropped)? + kernel_drop_rate * datagrams_per_packet,
        })
    }
}

fn count_granted(status: &NodeStatus) -> u64 {
    status.tenants.iter().map(|tenant| tenant.granted).sum()
}

fn count_refused(status: &NodeStatus) -> u64 {
    status.tenants.iter().map(|tenant| tenant.refused).sum()
}

fn count_datagrams(status: &NodeStatus) -> u64 {
    status.datagrams.values().sum()
}

/// Counts the datagrams that the node received and dropped.
fn count_dropped(status: &NodeStatus) -> u64 {
    DROP_OUTCOMES
        .iter()
        .filter_map(|&outcome| status.datagrams.get(outcome))
        .sum()
}
