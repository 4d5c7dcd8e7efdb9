//! Starts the peer tasks and connects them to each other.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::client::PeerClient;
use super::cpu_meter::run_cpu_meter;
use super::discovery::PeerSource;
use super::membership::Membership;
use super::server::PeerServer;
use super::shedding_signal::SheddingSignal;
use super::stats::PeerStats;
use crate::config::MAX_PEERS;
use crate::credentials::{KeyStore, SecretStore};
use crate::runtime::Core;
use crate::storage::StateDir;

/// How long a starting node with an empty peers file waits for DNS to return a peer.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// Release 0.1.0 sends a whole shard in one chunk, and one bucket's reservations can be most of the
/// tenant state. So the limit on a response is the memory for that state, up to this size.
const MAX_RESPONSE_BYTES: u64 = 256 << 20;

/// The inputs of the peer tasks. [`start`](Self::start) gives each task its part.
pub struct PeerService {
    pub core: Arc<Core>,
    pub state_dir: Arc<StateDir>,
    pub key_store: Arc<KeyStore>,
    pub secret_store: Arc<SecretStore>,
    pub stats: Arc<PeerStats>,
    pub listeners: Vec<TcpListener>,
    /// The address at which peers should connect to this node.
    pub callback_address: SocketAddr,
    pub source: PeerSource,
}

impl PeerService {
    /// Spawns the server, discovery and membership tasks in `tasks`.
    ///
    /// When it returns, the fleet has a link for each peer that a starting node must wait for.
    pub async fn start(self, tasks: &mut JoinSet<()>) -> io::Result<()> {
        // The server and discovery both send the peer addresses that they find to membership.
        let (address_sender, mut address_receiver) = mpsc::channel(MAX_PEERS);

        let server = Arc::new(PeerServer {
            core: self.core.clone(),
            key_store: self.key_store.clone(),
            secret_store: self.secret_store.clone(),
            stats: self.stats.clone(),
            address_sender: address_sender.clone(),
        });
        for listener in self.listeners {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            tasks.spawn(server.clone().run_accept_loop(listener));
        }

        let shedding_signal = SheddingSignal::register(self.core.engine.clone());
        tasks.spawn(run_cpu_meter(self.core.clone(), shedding_signal.clone()));

        let fleet = self.core.fleet.clone();
        let client = PeerClient {
            core: self.core.clone(),
            shedding_signal,
            callback_address: self.callback_address,
            incarnation: self.core.fleet.identity().incarnation,
            key_store: self.key_store,
            secret_store: self.secret_store,
            stats: self.stats.clone(),
            max_response_bytes: self.core.engine.max_state_bytes().min(MAX_RESPONSE_BYTES) as usize,
        };
        let mut membership = Membership::new(self.core, self.state_dir, client, self.stats);
        membership.restore_saved_peers().await;

        // Literal addresses are added after this check, because one may be this node's own and so
        // does not replace the lookup.
        let must_wait_for_lookup = self.source.needs_lookup() && membership.is_empty();
        membership
            .add_peers(self.source.get_literal_addresses())
            .await;
        fleet.set_has_unresolved_peers(self.source.needs_lookup());
        tasks.spawn(self.source.run_lookup_loop(address_sender, fleet));
        if must_wait_for_lookup
            && let Ok(Some(report)) = timeout(FIRST_LOOKUP_TIMEOUT, address_receiver.recv()).await
        {
            membership.apply_report(report).await;
        }

        tasks.spawn(membership.run_update_loop(address_receiver));
        Ok(())
    }
}
