//! Tracks the time up to which this node has everything that its peers have granted.
//!
//! A node that was paused or not ready has a backlog of requests that are past their deadlines. If
//! a peer decided one, the node must count it. If none did, it must not. So the node drops such a
//! request only if it has fetched its peers' operations since that deadline, and otherwise charges
//! it. A catch-up is such a fetch. After a pause that is too short to be a stall, a *refresh* is.

use r_engine::LocalTime;

use crate::error::ConnectionFailure;
use crate::message::Phase;

/// For this long after a peer fails or restarts, this node's backlog may be the only record of that
/// peer's last grants. It is the default clock tolerance, after which a queued request is stale.
const LOSS_HOLD_US: u64 = 5_000_000;

/// How much of one peer's grants this node is known to have.
#[derive(Clone, Copy, Default)]
pub struct Coverage {
    state: PeerState,
    /// This node has every operation that the peer applied before this time, apart from `loss`.
    synced_until: LocalTime,
    /// Whether the peer has been seen to serve since `synced_until`.
    has_served: bool,
    last_failure_at: LocalTime,
    loss: Option<Loss>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum PeerState {
    #[default]
    NotContacted,
    Up,
    /// Unreachable or loading, and so assumed not to grant.
    Down,
    /// Running with another secret or version. It may grant, and nothing can be fetched from it.
    Incompatible,
}

/// Grants that a peer may have made and can no longer supply.
#[derive(Clone, Copy)]
struct Loss {
    since: LocalTime,
    held_until: LocalTime,
}

impl Coverage {
    /// Records a summary. `has_restarted` is whether the previous one had another incarnation.
    pub fn record_phase(&mut self, phase: Phase, has_restarted: bool, now: LocalTime) {
        if has_restarted {
            self.record_loss(now);
        }
        if phase == Phase::Loading {
            self.record_failure(ConnectionFailure::Unreachable, now);
        } else {
            self.state = PeerState::Up;
            self.has_served |= phase == Phase::Serving;
        }
    }

    /// Records that an attempt at `time` failed. The peer can start and grant after that time.
    pub fn record_failure(&mut self, failure: ConnectionFailure, time: LocalTime) {
        self.last_failure_at = time;
        if failure != ConnectionFailure::Unreachable {
            self.state = PeerState::Incompatible;
            self.has_served = true;
            return;
        }

        if matches!(self.state, PeerState::Up | PeerState::Incompatible) {
            self.record_loss(time);
        }
        self.state = PeerState::Down;
        self.synced_until = time;
        self.has_served = false;
    }

    /// Records a complete exchange that started at `requested_at`, with a peer in `phase`. Only an
    /// exchange that `has_latest_operations` covers the requests that have no digest yet.
    pub fn record_sync(
        &mut self,
        requested_at: LocalTime,
        phase: Phase,
        has_latest_operations: bool,
    ) {
        if has_latest_operations || !self.has_served {
            self.synced_until = requested_at;
            self.has_served = phase == Phase::Serving;
        }
    }

    /// Discards a loss that has been held for [`LOSS_HOLD_US`].
    pub fn expire_loss(&mut self, now: LocalTime) {
        self.loss.take_if(|loss| now >= loss.held_until);
    }

    /// Whether no fetch or failed attempt has started at or after `time`.
    pub fn is_behind(&self, time: LocalTime) -> bool {
        self.synced_until.max(self.last_failure_at) < time
    }

    fn record_loss(&mut self, now: LocalTime) {
        self.loss = Some(Loss {
            since: self.loss.map_or(self.synced_until, |loss| loss.since),
            held_until: now + LOSS_HOLD_US,
        });
    }
}

/// Yields the peers that are not down or, if there is none, all peers. A peer that starts
/// synchronizes with the others before it grants.
pub fn select_relevant(
    peers: impl Iterator<Item = Coverage> + Clone,
) -> impl Iterator<Item = Coverage> {
    let are_all_down = peers.clone().all(|peer| peer.state == PeerState::Down);
    peers.filter(move |peer| are_all_down || peer.state != PeerState::Down)
}

/// Returns the time before which this node has every grant of `peers`.
pub fn compute_synced_until(peers: impl Iterator<Item = Coverage> + Clone) -> LocalTime {
    let losses = peers.clone().filter_map(|peer| Some(peer.loss?.since));
    select_relevant(peers)
        .map(|peer| peer.synced_until)
        .chain(losses)
        .min()
        .unwrap_or(LocalTime::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ConnectionFailure::{Rejected, Unreachable};

    fn to_time(seconds: u64) -> LocalTime {
        LocalTime::from_micros(seconds * 1_000_000)
    }

    fn build_synced_peer(phase: Phase, seconds: u64) -> Coverage {
        let mut peer = Coverage::default();
        peer.record_phase(phase, false, to_time(seconds));
        peer.record_sync(to_time(seconds), phase, true);
        peer
    }

    /// Asserts the coverage at `now` of `peer` and of a second peer that is up to date.
    #[track_caller]
    fn assert_synced_until(mut peer: Coverage, now: u64, expected: u64) {
        peer.expire_loss(to_time(now));
        let peers = [peer, build_synced_peer(Phase::Serving, now)];
        assert_eq!(compute_synced_until(peers.into_iter()), to_time(expected));
    }

    #[test]
    fn heartbeat_extends_the_coverage_only_of_a_peer_that_does_not_serve() {
        for (phase, expected) in [(Phase::Serving, 10), (Phase::CatchingUp, 20)] {
            let mut peer = build_synced_peer(Phase::CatchingUp, 10);
            peer.record_phase(phase, false, to_time(21));
            peer.record_sync(to_time(20), phase, false);
            assert_synced_until(peer, 21, expected);
        }
    }

    #[test]
    fn failed_peer_limits_the_coverage_until_the_hold_ends() {
        let mut peer = build_synced_peer(Phase::Serving, 10);
        peer.record_failure(Unreachable, to_time(30));
        peer.record_failure(Unreachable, to_time(34));
        assert_synced_until(peer, 34, 10);
        assert_synced_until(peer, 35, 35);
    }

    #[test]
    fn sync_with_a_new_incarnation_does_not_cover_the_previous_one() {
        let mut peer = build_synced_peer(Phase::Serving, 10);
        peer.record_phase(Phase::CatchingUp, true, to_time(30));
        peer.record_sync(to_time(30), Phase::CatchingUp, true);
        assert_synced_until(peer, 34, 10);
        assert_synced_until(peer, 35, 30);
    }

    #[test]
    fn incompatible_peer_is_never_covered() {
        let mut peer = build_synced_peer(Phase::Serving, 10);
        peer.record_failure(Rejected, to_time(30));
        peer.record_failure(Rejected, to_time(90));
        assert_synced_until(peer, 90, 10);
    }
}
