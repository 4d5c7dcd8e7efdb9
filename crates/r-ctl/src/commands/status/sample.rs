//! Finds a fleet's nodes, and reads the status and rates of each.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use serde::Serialize;

use super::row::{NodeRow, Rates};
use crate::inspect::{
    Endpoint, InspectArgs, StatusError, StatusSample, fetch_endpoint_status, fetch_status,
    find_unlisted_peers,
};

/// The state of a fleet. The field names are those of the JSON output.
#[derive(Serialize)]
pub struct FleetSample {
    /// Ordered by server ID.
    pub nodes: Vec<NodeRow>,
    pub dns_problems: Vec<String>,
}

/// A node that gets a row in the output.
struct Target {
    /// The HTTP address if the arguments list HTTP addresses, and otherwise the UDP address.
    address: SocketAddr,
    /// The server ID according to DNS or a peer. It is shown if the node's status is unavailable.
    fallback_id: Option<u64>,
}

/// Reads the status of each node that `inspect` selects, or of each of `http_addresses` if there
/// are any. With an `interval`, reads it twice and computes the rates.
pub async fn sample_fleet(
    inspect: &InspectArgs,
    http_addresses: &[SocketAddr],
    interval: Option<Duration>,
) -> Result<FleetSample> {
    let timeout = inspect.timeout;
    let mut http_ports = None;
    let mut dns_problems = Vec::new();
    let targets = if http_addresses.is_empty() {
        let http_ports = http_ports.insert(inspect.get_http_ports()?);
        let list = inspect.resolve_endpoints().await?;
        dns_problems.extend(list.dns_problems.iter().map(ToString::to_string));
        discover_targets(list.endpoints, http_ports, timeout).await
    } else {
        let to_target = |&address| Target {
            address,
            fallback_id: None,
        };
        http_addresses.iter().map(to_target).collect()
    };

    let http_ports = http_ports.as_deref();
    let mut nodes = join_all(targets.iter().map(|target| async move {
        let result = read_row(target.address, http_ports, timeout, interval).await;
        result
            .unwrap_or_else(|error| NodeRow::from_error(target.address, target.fallback_id, &error))
    }))
    .await;
    nodes.sort_by_key(|row| (row.server_id.is_none(), row.server_id));
    if let Some(row) = nodes.iter_mut().find(|row| row.is_serving()) {
        row.oldest = true;
    }
    Ok(FleetSample {
        nodes,
        dns_problems,
    })
}

/// Returns one target for each node in `endpoints`, and one for each of their peers that DNS omits.
async fn discover_targets(
    mut endpoints: Vec<Endpoint>,
    http_ports: &[u16],
    timeout: Duration,
) -> Vec<Target> {
    // Keep only the first address of each SRV target.
    endpoints
        .dedup_by(|left, right| left.srv_target.is_some() && left.srv_target == right.srv_target);

    let samples = join_all(
        endpoints
            .iter()
            .map(|endpoint| fetch_endpoint_status(endpoint.address, http_ports, timeout)),
    )
    .await;
    let statuses = samples
        .iter()
        .map(|result| result.as_ref().ok().map(|sample| &sample.status));
    let listed: Vec<_> = endpoints.iter().zip(statuses).collect();

    let listed_targets = endpoints.iter().map(|endpoint| Target {
        address: endpoint.address,
        fallback_id: endpoint.advertised_id.map(|id| id.0),
    });
    let unlisted_targets = find_unlisted_peers(&listed).into_iter().map(|peer| Target {
        address: peer.address,
        fallback_id: peer.server_id,
    });
    listed_targets.chain(unlisted_targets).collect()
}

async fn read_row(
    address: SocketAddr,
    http_ports: Option<&[u16]>,
    timeout: Duration,
    interval: Option<Duration>,
) -> Result<NodeRow, StatusError> {
    let before = fetch_target_status(address, http_ports, timeout)
        .await?
        .status;
    let Some(interval) = interval else {
        return Ok(NodeRow::from_status(address, before, None));
    };
    tokio::time::sleep(interval).await;
    let after = fetch_target_status(address, http_ports, timeout)
        .await?
        .status;

    let rates = Rates::from_statuses(&before, &after);
    Ok(NodeRow::from_status(address, after, rates))
}

/// `address` is a UDP address if there are `http_ports`, and otherwise an HTTP address.
async fn fetch_target_status(
    address: SocketAddr,
    http_ports: Option<&[u16]>,
    timeout: Duration,
) -> Result<StatusSample, StatusError> {
    match http_ports {
        Some(http_ports) => fetch_endpoint_status(address, http_ports, timeout).await,
        None => fetch_status(address, timeout).await,
    }
}
