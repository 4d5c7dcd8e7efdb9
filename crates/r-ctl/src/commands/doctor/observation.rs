//! Collection of the data from which `doctor` diagnoses one node.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use r_service::status::{NodeState, NodeStatus, TenantStatus};
use r_wire::{ApiKey, KeyId, ServerId};
use tokio::net::TcpStream;
use tokio::time;

use crate::inspect::{
    Endpoint, ProbeReply, StatusError, StatusSample, UdpProbe, fetch_endpoint_status,
};

/// The results of probing one endpoint over UDP and HTTP.
pub struct Observation {
    pub endpoint: Endpoint,
    pub probe_result: ProbeResult,
    /// The status, fetched after the UDP probe.
    pub status_result: Result<StatusSample, StatusError>,
    /// The status from before the UDP probe, or `None` if that fetch failed.
    status_before: Option<NodeStatus>,
}

/// The result of the UDP probe.
pub enum ProbeResult {
    Replied(ProbeReply),
    /// The node replied only to a request whose timestamp was shifted to match its clock.
    RepliedToShiftedTimestamp {
        clock_offset_ms: i64,
    },
    /// No reply arrived. `is_host_up` is whether the host responded over TCP.
    TimedOut {
        is_host_up: bool,
    },
    /// The socket reported an error, such as an ICMP port unreachable.
    Failed(io::Error),
}

impl Observation {
    pub fn status(&self) -> Option<&NodeStatus> {
        self.status_result
            .as_ref()
            .ok()
            .map(|sample| &sample.status)
    }

    /// Returns the increase of the node's count of `outcome` between the two fetches of its status,
    /// or `None` unless both reached the same process.
    pub fn count_new_datagrams(&self, outcome: &str) -> Option<u64> {
        let [count_before, count_after] = self
            .get_status_pair()?
            .map(|status| status.datagrams.get(outcome).copied().unwrap_or(0));
        count_after.checked_sub(count_before)
    }

    /// Whether both statuses show one process that serves and knows `key_id`. Only then do its
    /// counters show what became of the probe.
    pub fn was_ready_during_probe(&self, key_id: KeyId) -> bool {
        let statuses = self.get_status_pair();
        statuses.is_some_and(|statuses| statuses.iter().all(|status| is_ready(status, key_id)))
    }

    fn get_status_pair(&self) -> Option<[&NodeStatus; 2]> {
        let (before, after) = self.status_before.as_ref().zip(self.status())?;
        (before.incarnation == after.incarnation).then_some([before, after])
    }

    /// The server ID that the node itself reported, over UDP or else over HTTP.
    pub fn server_id(&self) -> Option<ServerId> {
        match self.probe_result {
            ProbeResult::Replied(reply) => Some(reply.server_id),
            _ => self.status().map(|status| ServerId(status.server_id)),
        }
    }
}

/// Returns the tenant that has the key `key_id`.
pub fn find_tenant(status: &NodeStatus, key_id: KeyId) -> Option<&TenantStatus> {
    let key_id = key_id.to_string();
    status
        .tenants
        .iter()
        .find(|tenant| tenant.key_ids.contains(&key_id))
}

fn is_ready(status: &NodeStatus, key_id: KeyId) -> bool {
    status.state == NodeState::Serving && find_tenant(status, key_id).is_some()
}

/// Observes the node. If the probe fails and only the second status shows a node that should have
/// replied, the probe proves nothing, so it is repeated once.
pub async fn observe_node(
    endpoint: Endpoint,
    key: &ApiKey,
    http_ports: &[u16],
    timeout: Duration,
) -> Observation {
    let sample = fetch_endpoint_status(endpoint.address, http_ports, timeout).await;
    let status = sample.ok().map(|sample| sample.status);
    let observation = observe_probe(endpoint, status, key, http_ports, timeout).await;

    let has_replied = matches!(observation.probe_result, ProbeResult::Replied(_));
    let is_conclusive = has_replied || observation.was_ready_during_probe(key.id());
    match observation.status_result {
        Ok(sample) if !is_conclusive && is_ready(&sample.status, key.id()) => {
            let status = Some(sample.status);
            observe_probe(observation.endpoint, status, key, http_ports, timeout).await
        }
        _ => observation,
    }
}

/// Probes the node over UDP, and fetches its status. The change in its datagram counters since
/// `status_before` shows why it dropped the probe.
async fn observe_probe(
    endpoint: Endpoint,
    status_before: Option<NodeStatus>,
    key: &ApiKey,
    http_ports: &[u16],
    timeout: Duration,
) -> Observation {
    let address = endpoint.address;
    let probe_result = probe_node(address, key, status_before.is_some(), timeout)
        .await
        .unwrap_or_else(ProbeResult::Failed);
    let status_result = fetch_endpoint_status(address, http_ports, timeout).await;

    Observation {
        endpoint,
        probe_result,
        status_result,
        status_before,
    }
}

/// Probes `address` over UDP. `has_status` is whether the node's status is available, which already
/// shows that its host is up and gives its clock offset.
async fn probe_node(
    address: SocketAddr,
    key: &ApiKey,
    has_status: bool,
    timeout: Duration,
) -> io::Result<ProbeResult> {
    let mut probe = UdpProbe::connect(key, address).await?;
    if let Some(reply) = probe.measure_round_trip(timeout).await? {
        return Ok(ProbeResult::Replied(reply));
    }
    if has_status {
        return Ok(ProbeResult::TimedOut { is_host_up: true });
    }

    if let Some(reply) = probe.scan_clock_offsets(timeout).await? {
        return Ok(ProbeResult::RepliedToShiftedTimestamp {
            clock_offset_ms: reply.clock_offset_ms,
        });
    }
    Ok(ProbeResult::TimedOut {
        is_host_up: is_host_up(address, timeout).await,
    })
}

/// Whether the host either accepts or refuses a TCP connection to `address` within `timeout`.
async fn is_host_up(address: SocketAddr, timeout: Duration) -> bool {
    match time::timeout(timeout, TcpStream::connect(address)).await {
        Ok(Ok(_)) => true,
        Ok(Err(error)) => error.kind() == io::ErrorKind::ConnectionRefused,
        Err(_) => false,
    }
}
