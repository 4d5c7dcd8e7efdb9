//! The JSON document that a node serves at `/status`. A release may add fields. Counters
//! start at zero when the node starts.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// The status of one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    /// The release of `r-server`.
    pub version: String,
    /// The version of the peer protocol. Nodes with different versions reject each other.
    pub peer_protocol: u16,
    /// The server ID in the node's replies.
    pub server_id: u64,
    /// A random ID of this process. It distinguishes two nodes that have the same server ID.
    pub incarnation: String,
    /// The addresses for clients. Empty if every listener is a wildcard and `publish` is not set.
    pub addresses: Vec<SocketAddr>,
    /// Whether the node serves clients.
    pub state: NodeState,
    /// Whether the node serves although it may lack an unreachable peer's counts, and so decides
    /// only retransmitted requests.
    #[serde(default)]
    pub cold: bool,
    /// The node's wall clock.
    pub unix_ms: u64,
    /// The maximum difference between a request's timestamp and `unix_ms`.
    pub clock_tolerance_ms: u64,
    /// The time since the node started.
    pub uptime_ms: u64,
    /// Changes older than this are on disk.
    pub snapshot_age_ms: u64,
    /// Snapshots that could not be written.
    pub snapshot_failures: u64,
    /// Writes and syncs of the operation log that failed.
    #[serde(default)]
    pub log_failures: u64,
    /// Why the last reload failed, in which case the previous settings remain in use, or else why
    /// a key is in use under a tenant other than the one in the keys file.
    pub reload_error: Option<String>,
    /// The bytes that buckets and trackers use, and their limit, which is half of `--max-memory`.
    pub memory: QuotaUsage,
    /// How often the process was paused for long enough to miss requests.
    pub stalls: u64,
    /// Packets dropped because a receive buffer was full, if the system counts them.
    pub kernel_drops: Option<u64>,
    /// Packets received. Like `kernel_drops`, it counts a GSO batch as one.
    #[serde(default)]
    pub received_packets: u64,
    /// The recent mean time that datagrams waited for the slowest worker.
    #[serde(default)]
    pub queue_delay_us: u64,
    /// Log lines dropped because stderr was blocked or failed.
    #[serde(default)]
    pub dropped_log_lines: u64,
    /// Datagrams by outcome.
    pub datagrams: BTreeMap<String, u64>,
    /// Every tenant that has a key or has had state.
    pub tenants: Vec<TenantStatus>,
    /// Every other node that this node knows of.
    pub peers: Vec<PeerStatus>,
}

/// The state of a node, as reported by itself or by a peer.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NodeState {
    /// Reading its snapshot.
    Loading,
    /// Not serving until it has synchronized with its peers.
    CatchingUp,
    /// Serving clients.
    Serving,
    /// A peer that is down or cannot be reached.
    Unreachable,
    /// A peer with another fleet secret or peer protocol version.
    Rejected,
}

/// The status of one tenant on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TenantStatus {
    /// The tenant's display name, or else its name in the keys file, or else its key ID.
    pub name: String,
    /// The name that identifies the tenant's state, if `name` is a display name.
    pub stored_name: Option<String>,
    /// The IDs of its keys, as text because not every JSON reader keeps 64 bits.
    pub key_ids: Vec<String>,
    /// Requests granted.
    pub granted: u64,
    /// Requests refused.
    pub refused: u64,
    /// Datagrams with one of its key IDs that were shed under overload.
    #[serde(default)]
    pub shed: u64,
    /// The share of its requests that the node admits now, which is 1 unless it is being shed.
    /// `None` from a release that does not shed.
    pub admit_fraction: Option<f64>,
    /// Whether its requests are counted but never refused.
    pub grants_all: bool,
    /// Its use of each quota, by name. Empty if it has no key.
    pub quotas: BTreeMap<String, QuotaUsage>,
}

/// The use of one quota.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QuotaUsage {
    /// The amount in use.
    pub used: u64,
    /// The maximum amount.
    pub limit: u64,
}

/// What a node knows of one peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerStatus {
    /// The address of the peer's TCP listener.
    pub address: SocketAddr,
    /// The server ID in the peer's last response.
    pub server_id: Option<u64>,
    /// The peer's state.
    pub state: NodeState,
    /// Whether the peer serves as a cold node.
    #[serde(default)]
    pub cold: bool,
    /// The node has every change that the peer made up to this long ago.
    pub synced_age_ms: Option<u64>,
}

impl NodeState {
    /// The states that a node can report for itself. The others describe a peer.
    pub const LOCAL_STATES: [Self; 3] = [Self::Loading, Self::CatchingUp, Self::Serving];

    /// Returns the name that JSON and metrics use.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
