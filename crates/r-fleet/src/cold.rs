//! The rules that decide whether a serving node is *cold*.
//!
//! A node that ends a catch-up without some peer's state may lack counts that this peer has. It
//! serves, because the peer may be down, but its workers decide only replayed requests, so that any
//! *warm* node's reply wins. A node becomes warm when:
//!
//! | Condition | Why that is enough |
//! |---|---|
//! | It has synchronized with a warm peer | That peer has the fleet's state |
//! | No peer is missing | No known node has more |
//! | Among itself and its synchronized peers, more nodes have kept their state than are missing | They are the larger side of a partition |
//! | It has seen no sign of another node for the cold timeout | The missing peers are taken to be gone |

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use r_engine::LocalTime;
use tracing::debug;

use crate::message::CatchUpCause;
use crate::peer::Peer;
use crate::readiness::PeerProgress;

/// The default cold timeout. It is also how long a peer that is not listed stays a member.
pub const DEFAULT_COLD_TIMEOUT: Duration = Duration::from_secs(3600);

/// Whether a node may lack the fleet's state, and the inputs of the rules that are not per peer.
pub struct ColdState {
    /// The cause of the first catch-up since the node was last warm, or `None` if it is warm.
    pub cause: Option<CatchUpCause>,
    pub timeout: Duration,
    /// When the node last ended a catch-up, or learned that another node decides requests.
    pub timer_started_at: LocalTime,
    /// Whether some configured peers have no address yet, because their lookup has not succeeded.
    pub has_unresolved_peers: bool,
}

impl Default for ColdState {
    fn default() -> Self {
        Self {
            cause: None,
            timeout: DEFAULT_COLD_TIMEOUT,
            timer_started_at: LocalTime::ZERO,
            has_unresolved_peers: false,
        }
    }
}

impl ColdState {
    /// Makes a cold node warm if the rules allow it, and then returns the reason.
    pub fn update(
        &mut self,
        peers: &BTreeMap<SocketAddr, Peer>,
        now: LocalTime,
    ) -> Option<WarmReason> {
        let cause = self.cause?;
        let mut tally = tally_peers(cause, peers);
        // A node that has kept its state directory knows its peers from the peers file.
        tally.missing_count +=
            usize::from(self.has_unresolved_peers && cause == CatchUpCause::EmptyStart);

        let waited_us = now.saturating_micros_since(self.timer_started_at);
        let has_timed_out = Duration::from_micros(waited_us) >= self.timeout;
        let reason = find_warm_reason(cause, tally, has_timed_out)?;
        debug!(%cause, %reason, "warm");
        self.cause = None;
        Some(reason)
    }
}

/// What a node has received from its peers since the start or stall that made it cold.
#[derive(Clone, Copy, Default)]
struct PeerTally {
    has_warm_peer: bool,
    /// Synchronized peers that loaded a snapshot of the fleet's state, or were warm before a stall.
    stateful_count: usize,
    /// Peers that may have counts, and with which this node has not synchronized.
    missing_count: usize,
    /// A missing peer is running with another secret or protocol version.
    is_rejected: bool,
}

/// Why a node is warm. It is the `reason` field of the `warm` event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum WarmReason {
    SyncedWithWarmPeer,
    NoPeerMissing,
    Majority,
    Timeout,
}

/// Counts nodes and not addresses, as far as the addresses' nodes are known.
fn tally_peers(cause: CatchUpCause, peers: &BTreeMap<SocketAddr, Peer>) -> PeerTally {
    let mut tally = PeerTally::default();
    let mut stateful_ids = BTreeSet::new();
    for (&address, peer) in peers {
        if peer.is_synced() {
            tally.has_warm_peer |= peer.was_warm_at_sync;
            let identity = peer.get_identity().filter(|_| peer.was_stateful_at_sync);
            stateful_ids.extend(identity.map(|identity| identity.server_id));
        } else if peer.is_missing(cause) && !is_alias(address, peer, peers) {
            tally.missing_count += 1;
            tally.is_rejected |= peer.progress == PeerProgress::Rejected;
        }
    }
    tally.stateful_count = stateful_ids.len();
    tally
}

/// Whether the unreachable `address` is another address of this node or of a synchronized peer:
/// one that it publishes, one that it had before it moved, or an IPv6 address of a host name in a
/// fleet that responds only on IPv4.
fn is_alias(address: SocketAddr, peer: &Peer, peers: &BTreeMap<SocketAddr, Peer>) -> bool {
    if peer.progress != PeerProgress::Unreachable {
        return false;
    }

    let server_id = peer.get_identity().map(|identity| identity.server_id);
    let is_known_node = peers
        .values()
        .filter(|other| other.is_self || other.is_synced())
        .filter_map(Peer::get_identity)
        .any(|other| Some(other.server_id) == server_id || other.addresses.contains(&address));

    let has_response_on = |is_ipv6| {
        peers
            .iter()
            .any(|(address, other)| address.is_ipv6() == is_ipv6 && other.has_responded())
    };
    let has_ipv4_counterpart = address.is_ipv6()
        && server_id.is_none()
        && has_response_on(false)
        && !has_response_on(true);
    is_known_node || has_ipv4_counterpart
}

/// Returns why a node that has been cold since a catch-up with `cause` is now warm, if it is.
fn find_warm_reason(
    cause: CatchUpCause,
    peers: PeerTally,
    has_timed_out: bool,
) -> Option<WarmReason> {
    let is_empty = cause == CatchUpCause::EmptyStart;
    if peers.has_warm_peer {
        Some(WarmReason::SyncedWithWarmPeer)
    } else if peers.missing_count == 0 {
        Some(WarmReason::NoPeerMissing)
    } else if peers.stateful_count + usize::from(!is_empty) > peers.missing_count {
        Some(WarmReason::Majority)
    } else if has_timed_out && !(is_empty && peers.is_rejected) {
        Some(WarmReason::Timeout)
    } else {
        None
    }
}
