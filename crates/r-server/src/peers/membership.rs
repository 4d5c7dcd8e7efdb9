//! The set of peers that this node pulls from.
//!
//! An address joins the set from the settings, from DNS, from an inbound peer connection or from
//! the peers file. It leaves after a period in which it neither responds nor is listed. That
//! period is short if the node has moved, or if no node was ever seen at the address.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use r_fleet::{ConnectionFailure, Link, PeerStatus};
use r_wire::ServerId;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval};
use tracing::{debug, error, info, warn};

use super::client::PeerClient;
use super::duplicate_id::DuplicateIdDetector;
use super::stats::PeerStats;
use crate::config::MAX_PEERS;
use crate::runtime::{Core, clock};
use crate::storage::{KnownPeers, StateDir, read_peers_file, write_peers_file};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// A peer that has neither responded nor been listed for this long is removed.
const INACTIVITY_TIMEOUT: Duration = Duration::from_secs(3600);
/// This spans at least two lookups, so an address that is unconfirmed for this long is not listed.
const UNLISTED_TIMEOUT: Duration = Duration::from_secs(10);

/// Peer addresses that another task has found.
pub enum AddressReport {
    /// The callback address of an authenticated inbound connection.
    Connection(SocketAddr),
    /// The result of a lookup. If `is_exhaustive`, it would include any peer that clients use,
    /// even one that this node cannot reach.
    Lookup {
        addresses: Vec<SocketAddr>,
        is_exhaustive: bool,
    },
}

/// Runs one client task per peer address, and keeps the peers file current.
pub struct Membership {
    core: Arc<Core>,
    state_dir: Arc<StateDir>,
    client: PeerClient,
    stats: Arc<PeerStats>,
    members: BTreeMap<SocketAddr, Member>,
    client_tasks: JoinSet<()>,
    last_exhaustive_lookup_at: Option<Instant>,
    /// The contents of the peers file.
    saved_peers: KnownPeers,
    is_save_failing: bool,
    duplicate_id_detector: DuplicateIdDetector,
}

struct Member {
    client_task: AbortHandle,
    /// When the peer last responded, connected to this node or appeared in a lookup.
    confirmed_at: Instant,
    /// Whether a node is known to have had this address: it has an identity, has connected to this
    /// node, or has rejected it.
    is_known_node: bool,
}

impl Member {
    /// Whether the address came only from an outdated DNS response, as a pod's previous IP can.
    fn is_stale_record(&self, last_exhaustive_lookup_at: Option<Instant>) -> bool {
        !self.is_known_node
            && last_exhaustive_lookup_at
                .is_some_and(|time| time > self.confirmed_at + UNLISTED_TIMEOUT)
    }
}

impl Membership {
    pub fn new(
        core: Arc<Core>,
        state_dir: Arc<StateDir>,
        client: PeerClient,
        stats: Arc<PeerStats>,
    ) -> Self {
        Self {
            core,
            state_dir,
            client,
            stats,
            members: BTreeMap::new(),
            client_tasks: JoinSet::new(),
            last_exhaustive_lookup_at: None,
            saved_peers: KnownPeers::new(),
            is_save_failing: false,
            duplicate_id_detector: DuplicateIdDetector::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Adds the peers in the peers file. DNS is not enough, since it may list only running nodes.
    pub async fn restore_saved_peers(&mut self) {
        self.saved_peers = read_peers_file(&self.state_dir);
        for (address, identity) in self.saved_peers.clone() {
            self.add_peers([address]).await;
            self.core.fleet.restore_peer_identity(address, identity);
        }
    }

    /// Starts a client task for each new address, and confirms each known one.
    pub async fn add_peers(&mut self, addresses: impl IntoIterator<Item = SocketAddr>) {
        let confirmed_at = Instant::now();
        for address in addresses {
            if let Some(member) = self.members.get_mut(&address) {
                member.confirmed_at = confirmed_at;
            } else if self.members.len() < MAX_PEERS || self.evict_unlisted_peer().await {
                self.start_member(address, confirmed_at);
            } else if self.stats.skipped_peers.fetch_add(1, Relaxed) == 0 {
                error!(peer = %address, max_peers = MAX_PEERS, "peer limit reached; skipping peer");
            }
        }
    }

    pub async fn apply_report(&mut self, report: AddressReport) {
        match report {
            AddressReport::Connection(address) => {
                self.add_peers([address]).await;
                if let Some(member) = self.members.get_mut(&address) {
                    member.is_known_node = true;
                }
            }
            AddressReport::Lookup {
                addresses,
                is_exhaustive,
            } => {
                if is_exhaustive {
                    self.last_exhaustive_lookup_at = Some(Instant::now());
                }
                self.add_peers(addresses).await;
            }
        }
    }

    /// Adds the addresses from `address_receiver`, and refreshes the set every `REFRESH_INTERVAL`.
    /// Runs until it is aborted.
    pub async fn run_update_loop(mut self, mut address_receiver: mpsc::Receiver<AddressReport>) {
        let mut refresh_timer = interval(REFRESH_INTERVAL);
        refresh_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(report) = address_receiver.recv() => self.apply_report(report).await,
                _ = refresh_timer.tick() => self.refresh_members().await,
            }
        }
    }

    fn start_member(&mut self, address: SocketAddr, confirmed_at: Instant) {
        debug!(peer = %address, "added peer");
        let link = Link::new(address, self.core.engine.clone(), self.core.fleet.clone());
        let client_task = self
            .client_tasks
            .spawn(self.client.clone().drive_link(address, link));
        let member = Member {
            client_task,
            confirmed_at,
            is_known_node: false,
        };
        self.members.insert(address, member);
    }

    /// Logs any peer that has this node's server ID, removes inactive peers, and saves the rest.
    async fn refresh_members(&mut self) {
        let now = clock::monotonic_now();
        let peers = self.core.fleet.get_status(now).peers;

        let server_id = self.core.fleet.identity().server_id;
        for peer in self
            .duplicate_id_detector
            .detect_duplicates(server_id, &peers, now)
        {
            error!(
                %peer,
                %server_id,
                "duplicate server ID: clients cannot distinguish this node from the peer; \
                 give each node its own --server-id",
            );
        }

        let mut known_peers = KnownPeers::new();
        for peer in &peers {
            let Some(member) = self.members.get_mut(&peer.address) else {
                continue;
            };
            if is_responding(peer) {
                member.confirmed_at = Instant::now();
            }
            member.is_known_node |=
                peer.identity.is_some() || peer.failure == Some(ConnectionFailure::Rejected);
            if member.is_stale_record(self.last_exhaustive_lookup_at)
                || member.confirmed_at.elapsed() > get_removal_timeout(peer, &peers)
            {
                self.remove_peer(peer.address).await;
            } else if let Some(identity) = &peer.identity {
                known_peers.insert(peer.address, identity.clone());
            }
        }

        if known_peers != self.saved_peers {
            self.save_peers(known_peers).await;
        }
    }

    /// After a failure `saved_peers` is unchanged, so the next refresh retries.
    async fn save_peers(&mut self, peers: KnownPeers) {
        let state_dir = self.state_dir.clone();
        let result = spawn_blocking(move || write_peers_file(&state_dir, &peers).map(|()| peers));
        match result.await {
            Ok(Ok(peers)) => {
                self.saved_peers = peers;
                self.is_save_failing = false;
            }
            Ok(Err(error)) if !self.is_save_failing => {
                warn!(%error, "cannot save the peers file; retrying");
                self.is_save_failing = true;
            }
            _ => {}
        }
    }

    /// Removes the least recently confirmed peer, if it is past `UNLISTED_TIMEOUT`. Returns whether
    /// it did.
    async fn evict_unlisted_peer(&mut self) -> bool {
        let oldest = self
            .members
            .iter()
            .min_by_key(|(_, member)| member.confirmed_at);
        match oldest {
            Some((&address, member)) if member.confirmed_at.elapsed() > UNLISTED_TIMEOUT => {
                self.remove_peer(address).await;
                true
            }
            _ => false,
        }
    }

    async fn remove_peer(&mut self, address: SocketAddr) {
        if let Some(member) = self.members.remove(&address) {
            info!(peer = %address, "removing inactive peer");
            member.client_task.abort();
            // Dropping a `Link` removes its address from the fleet. That must happen before a new
            // `Link` can add the same address, so wait for the task to end.
            self.client_tasks.join_next().await;
        }
    }
}

fn is_responding(peer: &PeerStatus) -> bool {
    peer.phase.is_some()
}

/// Returns how long `peer` may stay unconfirmed. If its node now responds at another address, the
/// timeout is short, because the old address may be reassigned to an unrelated host.
fn get_removal_timeout(peer: &PeerStatus, all_peers: &[PeerStatus]) -> Duration {
    let has_moved = all_peers
        .iter()
        .any(|other| is_responding(other) && get_server_id(other) == get_server_id(peer));
    if has_moved {
        UNLISTED_TIMEOUT
    } else {
        INACTIVITY_TIMEOUT
    }
}

fn get_server_id(peer: &PeerStatus) -> Option<ServerId> {
    peer.identity.as_ref().map(|identity| identity.server_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn address_is_stale_only_if_no_node_had_it_and_exhaustive_lookups_omit_it() {
        let confirmed_at = Instant::now();
        for (is_known_node, lookup_delay_seconds, expected) in [
            (false, Some(11), true),
            (false, Some(4), false),
            (false, None, false),
            (true, Some(11), false),
        ] {
            let member = Member {
                client_task: tokio::spawn(async {}).abort_handle(),
                confirmed_at,
                is_known_node,
            };
            let lookup_at =
                lookup_delay_seconds.map(|seconds| confirmed_at + Duration::from_secs(seconds));
            assert_eq!(
                member.is_stale_record(lookup_at),
                expected,
                "is_known_node={is_known_node} lookup_delay_seconds={lookup_delay_seconds:?}"
            );
        }
    }
}
