//! A node's view of the fleet, as reported to operators and to the DNS zone.

use std::net::SocketAddr;

use r_engine::{ImportStats, LocalTime};
use r_wire::ServerId;

use crate::error::ConnectionFailure;
use crate::message::Phase;

/// The identity of a running node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The server ID in the node's replies to clients.
    pub server_id: ServerId,
    /// A random number that identifies one run of the process. Monotonic times are valid only
    /// within one incarnation.
    pub incarnation: u64,
    /// The addresses at which the node accepts client requests.
    pub addresses: Vec<SocketAddr>,
}

/// The status of this node and of its peers.
#[derive(Clone, Debug)]
pub struct FleetStatus {
    /// This node's phase.
    pub phase: Phase,
    /// See [`Fleet::is_cold`](crate::Fleet::is_cold).
    pub is_cold: bool,
    /// The number of times that this node has stalled while serving.
    pub stall_count: u64,
    /// The totals of all imports from peers, which measure how much this node differed from them.
    pub imported: ImportStats,
    /// The number of exchanges in which a fetch was deferred, because this node or the peer was
    /// overloaded and had used its repair budget.
    pub deferred_repairs: u64,
    /// Every peer, ordered by address. A link that leads to this node itself is omitted.
    pub peers: Vec<PeerStatus>,
}

/// The status of one peer.
#[derive(Clone, Debug)]
pub struct PeerStatus {
    /// The address of the peer's TCP listener.
    pub address: SocketAddr,
    /// The identity in the peer's last summary, or else the one passed to
    /// [`Fleet::restore_peer_identity`](crate::Fleet::restore_peer_identity).
    pub identity: Option<Identity>,
    /// The phase in the peer's last summary, or `None` if the peer is down or unresponsive.
    pub phase: Option<Phase>,
    /// Whether the peer is up, and serves as a cold node.
    pub is_cold: bool,
    /// Why the last connection attempt failed, or `None` if the peer has responded since.
    pub failure: Option<ConnectionFailure>,
    /// The latest time up to which this node is known to have everything that the peer had.
    pub synced_at: Option<LocalTime>,
}
