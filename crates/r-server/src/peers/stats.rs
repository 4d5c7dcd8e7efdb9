//! The error counters of the peer tasks.

use std::sync::atomic::AtomicU64;

/// Counts of errors between this node and its peers, for metrics.
#[derive(Default)]
pub struct PeerStats {
    /// Inbound connections that failed the handshake or exceeded a connection limit.
    pub refused_connections: AtomicU64,
    /// Times that a peer address was ignored because the node already had `MAX_PEERS`.
    pub skipped_peers: AtomicU64,
    /// Responses from peers that were too long, malformed or unexpected.
    pub invalid_messages: AtomicU64,
}
