//! A TCP listener's connection counters.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tokio::net::TcpListener;

/// A [`TcpListener`] with its [`ConnectionStats`].
#[derive(Debug)]
pub struct Listener {
    pub(super) socket: TcpListener,
    pub(super) stats: Arc<ConnectionStats>,
}

/// The connections of one listener, for metrics.
#[derive(Debug, Default)]
pub struct ConnectionStats {
    /// Connections that are open now.
    pub open: AtomicU64,
    /// Connections closed because a new one exceeded `max_connections`.
    pub evicted: AtomicU64,
    /// Connections closed because all connections together exceeded `max_buffered_bytes`.
    pub evicted_for_memory: AtomicU64,
    /// Connections closed after `idle_timeout` without progress.
    pub timed_out: AtomicU64,
    /// Connections closed because a request head was too large or was not HTTP.
    pub malformed: AtomicU64,
}

impl Listener {
    /// Returns the counters, which the accept loop keeps updating.
    pub fn stats(&self) -> Arc<ConnectionStats> {
        self.stats.clone()
    }
}

impl From<TcpListener> for Listener {
    fn from(socket: TcpListener) -> Self {
        let stats = Arc::default();
        Self { socket, stats }
    }
}
