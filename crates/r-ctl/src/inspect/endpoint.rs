//! The addresses of the nodes to inspect, and the problems found in their DNS records.

use std::fmt;
use std::net::SocketAddr;

use r_service::status::{NodeStatus, PeerStatus};
use r_wire::ServerId;

/// One UDP address to which clients send requests. A node may have several.
pub struct Endpoint {
    /// The SRV target that resolved to `address`, or `None` if it came from `--server`.
    pub srv_target: Option<String>,
    /// The server ID in the first label of `srv_target`.
    pub advertised_id: Option<ServerId>,
    pub address: SocketAddr,
}

/// The result of resolving a fleet's addresses.
#[derive(Default)]
pub struct EndpointList {
    pub endpoints: Vec<Endpoint>,
    pub dns_problems: Vec<DnsProblem>,
}

/// A missing or unusable DNS record.
#[derive(thiserror::Error, Debug)]
pub enum DnsProblem {
    #[error("{name} has no SRV records")]
    NoSrvRecords { name: String },
    #[error("the DNS lookup of {name} failed: {cause}")]
    LookupFailed { name: String, cause: String },
    #[error("the SRV target {target} is not named s-<server ID>, so clients skip it")]
    MisnamedTarget { target: String },
    #[error("the SRV target {target} has no address, which breaks the official Python client")]
    TargetWithoutAddress { target: String },
}

impl Endpoint {
    /// Whether this endpoint and `peer` refer to the same node, by address or by server ID.
    /// `status` is this endpoint's status, if it could be fetched.
    pub fn matches_peer(&self, status: Option<&NodeStatus>, peer: &PeerStatus) -> bool {
        let server_id = match status {
            Some(status) => Some(status.server_id),
            None => self.advertised_id.map(|id| id.0),
        };

        self.address == peer.address
            || status.is_some_and(|status| status.addresses.contains(&peer.address))
            || (server_id.is_some() && server_id == peer.server_id)
    }
}

impl fmt::Display for Endpoint {
    /// Writes `s-1 (192.0.2.1:7454)`, or only the address if there is no SRV target.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first_label = self
            .srv_target
            .as_ref()
            .and_then(|target| target.split('.').next());
        match first_label {
            Some(label) => write!(formatter, "{label} ({})", self.address),
            None => self.address.fmt(formatter),
        }
    }
}
