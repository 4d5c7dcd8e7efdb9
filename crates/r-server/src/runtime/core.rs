//! The state that nearly every component of a node needs.

use std::sync::Arc;

use r_engine::Engine;
use r_fleet::Fleet;

use super::activity::ActivitySignal;
use super::shutdown::Shutdown;

/// A node's two state machines and its signals. Sockets, files and counters belong to the
/// component that uses them.
pub struct Core {
    /// Decides requests, and holds the buckets, the trackers and the dedup cache.
    pub engine: Arc<Engine>,
    /// Tracks the peers, and decides whether this node may serve.
    pub fleet: Arc<Fleet>,
    /// Notified after the engine has handled datagrams or a chunk from a peer.
    pub activity: ActivitySignal,
    pub shutdown: Shutdown,
}
