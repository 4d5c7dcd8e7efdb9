//! Derives one tenant's view of the nodes, with its request rates, from successive samples.

use std::net::SocketAddr;

use r_service::status::{NodeState, NodeStatus, TenantStatus};
use serde::Serialize;

use crate::commands::status::row::NodeRow;
use crate::inspect::iter_current_peers;

/// The nodes, without any data of other tenants.
#[derive(Serialize)]
pub struct FleetView {
    pub nodes: Vec<NodeView>,
    /// `None` if no readable node knows the key.
    tenant: Option<TenantView>,
    /// `None` unless a node has been read twice in succession.
    pub rates: Option<Rates>,
}

#[derive(Serialize)]
pub struct NodeView {
    /// Text, because JavaScript's numbers have 53 bits.
    server_id: Option<String>,
    address: SocketAddr,
    /// The name of a [`NodeState`], or `cold`.
    pub state: &'static str,
    is_oldest: bool,
    version: Option<String>,
    uptime_ms: Option<u64>,
    peers: Option<PeerCounts>,
    rates: Option<Rates>,
    /// Why the status could not be read.
    error: Option<String>,
}

#[derive(Serialize)]
struct PeerCounts {
    serving: usize,
    known: usize,
}

#[derive(Serialize)]
struct TenantView {
    name: String,
    grants_all: bool,
}

/// The tenant's granted requests, refused requests and shed datagrams, each per second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rates {
    granted: f64,
    refused: f64,
    shed: f64,
}

impl FleetView {
    /// Describes `rows` for the tenant of `key_id`, with the rates since `previous_rows`.
    pub fn new(previous_rows: &[NodeRow], rows: &[NodeRow], key_id: &str) -> Self {
        let nodes: Vec<_> = rows
            .iter()
            .map(|row| {
                let rates = row.status.as_ref().and_then(|status| {
                    let previous = iter_statuses(previous_rows)
                        .find(|previous| previous.incarnation == status.incarnation)?;
                    compute_rates(previous, status, key_id)
                });
                NodeView::new(row, rates)
            })
            .collect();

        let tenant = iter_statuses(rows).find_map(|status| find_tenant(status, key_id));
        Self {
            rates: nodes
                .iter()
                .filter_map(|node| node.rates)
                .reduce(combine_rates),
            tenant: tenant.map(|tenant| TenantView {
                name: tenant.name.clone(),
                grants_all: tenant.grants_all,
            }),
            nodes,
        }
    }
}

impl NodeView {
    fn new(row: &NodeRow, rates: Option<Rates>) -> Self {
        let status = row.status.as_ref();
        Self {
            server_id: row.server_id.map(|id| id.to_string()),
            address: row.address,
            state: match status {
                Some(status) if status.cold && status.state == NodeState::Serving => "cold",
                Some(status) => status.state.as_str(),
                None => NodeState::Unreachable.as_str(),
            },
            is_oldest: row.oldest,
            version: status.map(|status| status.version.clone()),
            uptime_ms: status.map(|status| status.uptime_ms),
            peers: status.map(|status| PeerCounts {
                serving: iter_current_peers(status)
                    .filter(|peer| peer.state == NodeState::Serving)
                    .count(),
                known: iter_current_peers(status).count(),
            }),
            rates,
            error: row.error.clone(),
        }
    }
}

fn iter_statuses(rows: &[NodeRow]) -> impl Iterator<Item = &NodeStatus> {
    rows.iter().filter_map(|row| row.status.as_ref())
}

fn find_tenant<'a>(status: &'a NodeStatus, key_id: &str) -> Option<&'a TenantStatus> {
    let mut tenants = status.tenants.iter();
    tenants.find(|tenant| tenant.key_ids.iter().any(|id| id == key_id))
}

/// Computes the rates between two statuses of one process, on that process's clock.
fn compute_rates(before: &NodeStatus, after: &NodeStatus, key_id: &str) -> Option<Rates> {
    let elapsed_ms = after
        .uptime_ms
        .checked_sub(before.uptime_ms)
        .filter(|&ms| ms > 0)?;
    let (before, after) = find_tenant(before, key_id).zip(find_tenant(after, key_id))?;
    let compute_rate = |read_counter: fn(&TenantStatus) -> u64| {
        let increase = read_counter(after).checked_sub(read_counter(before))?;
        // Rounding to tenths shortens the history's JSON.
        Some((increase as f64 * 10_000.0 / elapsed_ms as f64).round() / 10.0)
    };
    Some(Rates {
        granted: compute_rate(|tenant| tenant.granted)?,
        refused: compute_rate(|tenant| tenant.refused)?,
        shed: compute_rate(|tenant| tenant.shed)?,
    })
}

/// Every node decides every request, so a sum would count each several times. The node that
/// decided the most has missed the fewest. Each node sheds independently.
fn combine_rates(older: Rates, newer: Rates) -> Rates {
    let is_newer_busier = newer.granted + newer.refused > older.granted + older.refused;
    Rates {
        shed: older.shed.max(newer.shed),
        ..if is_newer_busier { newer } else { older }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const KEY_ID: &str = "7";

    /// `counters` are the granted, refused and shed counts of the tenant of [`KEY_ID`].
    fn create_row(incarnation: &str, uptime_s: u64, counters: [u64; 3]) -> NodeRow {
        let create_tenant = |name, key_id, [granted, refused, shed]: [u64; 3]| {
            json!({"name": name, "key_ids": [key_id], "granted": granted, "refused": refused,
                   "shed": shed, "grants_all": false, "quotas": {}})
        };
        let status = json!({
            "version": "1", "peer_protocol": 1, "server_id": 1, "incarnation": incarnation,
            "addresses": [], "state": "serving", "unix_ms": 0, "clock_tolerance_ms": 0,
            "uptime_ms": uptime_s * 1000, "snapshot_age_ms": 0, "snapshot_failures": 0,
            "memory": {"used": 0, "limit": 0}, "stalls": 0, "datagrams": {}, "peers": [],
            "tenants": [
                create_tenant("other", "77", [uptime_s * 9999; 3]),
                create_tenant("own", KEY_ID, counters),
            ],
        });
        let address = "192.0.2.1:7454".parse().unwrap();
        NodeRow::from_status(address, serde_json::from_value(status).unwrap(), None)
    }

    fn compute_fleet_rates(before: &[NodeRow], after: &[NodeRow]) -> Option<[f64; 3]> {
        let rates = FleetView::new(before, after, KEY_ID).rates?;
        Some([rates.granted, rates.refused, rates.shed])
    }

    #[test]
    fn rates_are_those_of_one_node_and_one_tenant() {
        let before = [
            create_row("a", 10, [500, 50, 0]),
            create_row("b", 4, [0, 0, 0]),
        ];
        let after = [
            create_row("a", 12, [700, 60, 0]),
            create_row("b", 6, [190, 10, 8]),
        ];

        assert_eq!(
            compute_fleet_rates(&before, &after),
            Some([100.0, 5.0, 4.0])
        );
    }

    #[test]
    fn restart_or_loss_of_the_oldest_node_causes_no_spike_or_dip() {
        let before = [
            create_row("a", 1, [10, 0, 0]),
            create_row("b", 50, [9000, 0, 0]),
        ];
        // Its uptime and its counter exceed those of its previous process.
        let after = [
            create_row("c", 2, [5000, 0, 0]),
            create_row("b", 51, [9100, 0, 0]),
        ];

        assert_eq!(
            compute_fleet_rates(&before, &after),
            Some([100.0, 0.0, 0.0])
        );
        assert_eq!(
            compute_fleet_rates(&before, &after[1..]),
            Some([100.0, 0.0, 0.0])
        );
        assert_eq!(compute_fleet_rates(&before, &after[..1]), None);
    }

    #[test]
    fn oldest_node_that_receives_no_requests_does_not_hide_traffic() {
        let before = [
            create_row("a", 1, [10, 0, 0]),
            create_row("b", 1, [10, 0, 0]),
        ];
        let after = [
            create_row("a", 2, [10, 0, 0]),
            create_row("b", 2, [40, 3, 0]),
        ];

        assert_eq!(compute_fleet_rates(&before, &after), Some([30.0, 3.0, 0.0]));
    }
}
