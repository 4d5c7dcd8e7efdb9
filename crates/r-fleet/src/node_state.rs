//! The state machine behind a node's [`Phase`].
//!
//! A *catch-up* is one period in `Phase::CatchingUp`. This module starts catch-ups and keeps their
//! timer; the rules in [`crate::readiness`] end them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::task::Waker;
use std::time::Duration;

use r_engine::{ImportStats, LocalTime};
use tracing::debug;

use crate::cold::{ColdState, WarmReason};
use crate::coverage::{Coverage, compute_synced_until, select_relevant};
use crate::error::ConnectionFailure;
use crate::message::{CatchUpCause, MergeCounters, Phase, Summary};
use crate::peer::Peer;
use crate::readiness::{
    CATCH_UP_TIMEOUT_US, PeerProgress, Readiness, SyncedPeer, WaitReason, any_synced_peer,
    evaluate_readiness,
};

/// An interval this long between two ticks is a *stall*: the process did not run, and may have
/// missed requests. It is also the length of the serving lease.
const STALL_THRESHOLD_US: u64 = 250_000;

/// How long workers wait for a refresh: one round of the default policy. After that they charge
/// their backlog.
pub const REFRESH_TIMEOUT_US: u64 = 20_000;

/// The minimum time from a catch-up or a refresh to the next refresh. It bounds the fetches of a
/// node that is paused repeatedly, for example by a CPU quota.
const MIN_REFRESH_INTERVAL_US: u64 = 1_000_000;

/// The mutable state of a [`Fleet`](crate::Fleet).
#[derive(Default)]
pub struct FleetState {
    /// Increases at the start of each catch-up. An exchange that started under an earlier ID does
    /// not count toward readiness, because its data may predate a stall.
    pub catch_up_id: u64,
    /// The number of stalls while serving.
    pub stall_count: u64,
    /// See [`Fleet::last_stall`](crate::Fleet::last_stall).
    pub last_stall: Option<Duration>,
    /// The totals of all fetches that have ended.
    pub imported: ImportStats,
    pub merge_counters: MergeCounters,
    pub peers: BTreeMap<SocketAddr, Peer>,
    pub cold: ColdState,
    phase: PhaseState,
    last_tick_at: LocalTime,
    /// When the refresh that workers are waiting for started. See [`crate::coverage`].
    refresh_started_at: Option<LocalTime>,
    next_refresh_at: LocalTime,
    /// The node started empty and began to serve without synchronizing with a serving peer or with
    /// all peers. Any peer that it has never merged may therefore have the fleet's counts.
    started_without_fleet_state: bool,
}

/// A [`Phase`] with its data.
#[derive(Default)]
enum PhaseState {
    #[default]
    Loading,
    CatchingUp(CatchUp),
    Serving,
}

/// The state of the current catch-up.
struct CatchUp {
    cause: CatchUpCause,
    /// The start of the timer for [`CATCH_UP_TIMEOUT_US`]. It starts with the catch-up, and
    /// restarts each time a peer is synchronized and the first time a fetch fails.
    timer_started_at: LocalTime,
    has_failed_fetch: bool,
    /// The reason in the last `not ready` event, so that only changes are logged.
    logged_wait_reason: Option<WaitReason>,
}

impl FleetState {
    pub fn phase(&self) -> Phase {
        match self.phase {
            PhaseState::Loading => Phase::Loading,
            PhaseState::CatchingUp(_) => Phase::CatchingUp,
            PhaseState::Serving => Phase::Serving,
        }
    }

    pub fn is_empty_node(&self) -> bool {
        matches!(
            &self.phase,
            PhaseState::CatchingUp(catch_up) if catch_up.cause == CatchUpCause::EmptyStart
        )
    }

    pub fn is_cold(&self) -> bool {
        self.phase() == Phase::Serving && self.cold.cause.is_some()
    }

    /// The time at which workers must stop replying unless there is another tick.
    pub fn lease_expires_at(&self) -> LocalTime {
        match self.phase {
            PhaseState::Serving if self.refresh_started_at.is_none() => {
                self.last_tick_at + STALL_THRESHOLD_US
            }
            _ => LocalTime::ZERO,
        }
    }

    pub fn get_synced_until(&self) -> LocalTime {
        match self.cold.cause {
            // Charging the backlog to incomplete counts would grant what peers have refused.
            Some(CatchUpCause::EmptyStart | CatchUpCause::SnapshotStart) => LocalTime::MAX,
            _ => compute_synced_until(self.iter_coverages()),
        }
    }

    /// Discards old losses, unless the backlog of a catch-up or a refresh may still be queued.
    pub fn expire_losses(&mut self, now: LocalTime) {
        if self.phase() == Phase::Serving && now >= self.next_refresh_at {
            for peer in self.peers.values_mut() {
                peer.coverage.expire_loss(now);
            }
        }
    }

    fn iter_coverages(&self) -> impl Iterator<Item = Coverage> + Clone {
        self.peers
            .values()
            .filter(|peer| !peer.is_self)
            .map(|peer| peer.coverage)
    }

    /// Starts a refresh, unless the node is not serving or one is not due yet. Returns the earliest
    /// time for the next.
    pub fn start_refresh(&mut self, now: LocalTime) -> LocalTime {
        if self.phase() == Phase::Serving && now >= self.next_refresh_at {
            debug!("refresh started");
            self.refresh_started_at = Some(now);
            self.next_refresh_at = now + MIN_REFRESH_INTERVAL_US;
            self.peers
                .values_mut()
                .filter_map(|peer| peer.refresh_waker.take())
                .for_each(Waker::wake);
        }
        self.next_refresh_at
    }

    /// Whether a refresh is waiting for a fetch from the peer at `address`.
    pub fn is_refresh_pending(&self, address: SocketAddr) -> bool {
        self.refresh_started_at
            .zip(self.peers.get(&address))
            .is_some_and(|(started_at, peer)| peer.coverage.is_behind(started_at))
    }

    /// Ends the refresh if it has covered every relevant peer, or has timed out.
    pub fn update_refresh(&mut self, now: LocalTime) {
        let Some(started_at) = self.refresh_started_at else {
            return;
        };
        let is_complete =
            !select_relevant(self.iter_coverages()).any(|peer| peer.is_behind(started_at));
        if is_complete || now >= started_at + REFRESH_TIMEOUT_US {
            debug!(is_complete, "refresh ended");
            self.refresh_started_at = None;
        }
    }

    /// Records a tick at `now`, and starts a new catch-up if the node has stalled since the last.
    pub fn detect_stall(&mut self, now: LocalTime) {
        // Threads read the clock before they take the lock, so `now` can precede `last_tick_at`.
        let stall_us = now.saturating_micros_since(self.last_tick_at);
        self.last_tick_at = self.last_tick_at.max(now);
        if stall_us < STALL_THRESHOLD_US {
            return;
        }

        let cause = match &self.phase {
            PhaseState::Loading => return,
            PhaseState::CatchingUp(catch_up) => catch_up.cause,
            PhaseState::Serving => {
                self.stall_count += 1;
                self.last_stall = Some(Duration::from_micros(stall_us));
                CatchUpCause::MissedRequests
            }
        };
        debug!(stall_us, "stall detected");
        self.start_catch_up(cause, now);
    }

    /// Enters `Phase::CatchingUp`, and discards the progress of any earlier catch-up.
    pub fn start_catch_up(&mut self, cause: CatchUpCause, now: LocalTime) {
        debug!(%cause, "catch-up started");
        let is_warm = self.phase() == Phase::Serving && !self.is_cold();
        self.cold.cause.get_or_insert(cause);
        self.catch_up_id += 1;
        self.phase = PhaseState::CatchingUp(CatchUp {
            cause,
            timer_started_at: now,
            has_failed_fetch: false,
            logged_wait_reason: None,
        });

        for peer in self.peers.values_mut() {
            peer.reset_progress(cause, is_warm);
        }
    }

    /// Records a peer's summary. A node that serves without the fleet's state starts a catch-up if
    /// that peer has state that the node has never merged.
    pub fn record_summary(
        &mut self,
        address: SocketAddr,
        summary: &Summary,
        local_incarnation: u64,
        now: LocalTime,
    ) {
        let is_cold = self.is_cold();
        let Some(peer) = self.peers.get_mut(&address) else {
            return;
        };
        peer.record_summary(summary, local_incarnation, now);

        if is_cold {
            // A peer that has become warm has merged more state, so it must be synchronized again.
            if peer.is_synced() && summary.is_warm() {
                peer.progress = PeerProgress::Fetching;
            }
            return;
        }

        let has_state = summary.phase != Phase::Loading && !summary.is_empty_node;
        let has_unmerged_state = has_state && !peer.is_self && peer.merged_incarnation.is_none();
        if has_unmerged_state && self.started_without_fleet_state && self.phase() == Phase::Serving
        {
            debug!(peer = %address, "peer with unmerged state discovered");
            self.last_stall = None;
            self.start_catch_up(CatchUpCause::MissedRequests, now);
        }
    }

    /// Records that this node has everything that the sender of `summary` had, and restarts the
    /// catch-up timer.
    pub fn mark_peer_synced(
        &mut self,
        address: SocketAddr,
        summary: &Summary,
        local_incarnation: u64,
        now: LocalTime,
    ) {
        if let Some(peer) = self.peers.get_mut(&address) {
            let synced = SyncedPeer::from_summary(summary, local_incarnation);
            peer.progress = PeerProgress::Synced(synced);
            peer.was_warm_at_sync = summary.is_warm();
            peer.was_stateful_at_sync = summary.is_stateful();
        }
        if let PhaseState::CatchingUp(catch_up) = &mut self.phase {
            catch_up.timer_started_at = now;
        }
    }

    /// Records a failed connection to a peer.
    ///
    /// A long fetch can outlast the catch-up timeout, so its failure restarts the timer to allow a
    /// retry. That happens once per catch-up: otherwise a peer whose fetches always fail would keep
    /// this node from serving.
    pub fn record_failure(
        &mut self,
        address: SocketAddr,
        failure: ConnectionFailure,
        now: LocalTime,
    ) {
        let Some(peer) = self.peers.get_mut(&address) else {
            return;
        };

        if let PhaseState::CatchingUp(catch_up) = &mut self.phase
            && peer.progress == PeerProgress::Fetching
            && !catch_up.has_failed_fetch
        {
            catch_up.has_failed_fetch = true;
            catch_up.timer_started_at = now;
        }
        peer.record_failure(failure);
    }

    /// Ends a catch-up, and then makes a cold node warm, as far as the rules allow.
    pub fn update_readiness(&mut self, now: LocalTime) {
        self.update_catch_up(now);
        if self.is_cold() {
            let reason = self.cold.update(&self.peers, now);
            self.started_without_fleet_state &= reason != Some(WarmReason::SyncedWithWarmPeer);
        }
    }

    /// Enters `Phase::Serving` if the node is catching up and the readiness rules allow it.
    fn update_catch_up(&mut self, now: LocalTime) {
        let PhaseState::CatchingUp(catch_up) = &mut self.phase else {
            return;
        };
        let cause = catch_up.cause;
        let waited_us = now.saturating_micros_since(catch_up.timer_started_at);
        let peers: Vec<_> = self.peers.values().map(|peer| peer.progress).collect();

        match evaluate_readiness(cause, waited_us, &peers) {
            Readiness::Waiting(reason) => {
                if catch_up.logged_wait_reason.replace(reason) != Some(reason) {
                    debug!(%cause, %reason, "not ready");
                }
            }
            Readiness::Ready(reason) => {
                debug!(%cause, %reason, waited_us, "ready");

                // A node that is ready before the timeout has a serving peer's state or all peers'.
                let has_fleet_state = any_synced_peer(&peers, |peer| {
                    peer.is_serving || waited_us < CATCH_UP_TIMEOUT_US
                });
                self.started_without_fleet_state |=
                    cause == CatchUpCause::EmptyStart && !has_fleet_state;
                self.phase = PhaseState::Serving;
                self.cold.timer_started_at = now;
                self.next_refresh_at = now + MIN_REFRESH_INTERVAL_US;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use r_engine::PeerTime;

    use super::*;
    use crate::error::ConnectionFailure::{Rejected, RejectedByEmptyNode, Unreachable};

    const PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1);
    const LOCAL_INCARNATION: u64 = 1;
    const START: LocalTime = LocalTime::ZERO;
    /// Longer than every timeout.
    const LONG_DELAY_US: u64 = 10_000_000;
    const STALL_END: LocalTime = LocalTime::from_micros(LONG_DELAY_US);

    fn build_summary(phase: Phase, is_empty_node: bool) -> Summary {
        Summary {
            server_id: 2,
            incarnation: 2,
            addresses: vec![PEER],
            phase,
            is_empty_node,
            created_at: PeerTime::ZERO,
            settled_digests: Vec::new(),
            settled_until: PeerTime::ZERO,
            unsettled_since: PeerTime::ZERO,
            merged_incarnations: Vec::new(),
            merge_counters: MergeCounters::default(),
            extension: Default::default(),
        }
    }

    /// Returns an empty node that is catching up and has not contacted `PEER`.
    fn start_empty_node() -> FleetState {
        let mut state = FleetState::default();
        state.start_catch_up(CatchUpCause::EmptyStart, START);
        state.peers.insert(PEER, Peer::default());
        state
    }

    /// Returns a node that began to serve without peers, and to which `PEER` was added afterwards.
    fn start_serving_node(cause: CatchUpCause) -> FleetState {
        let mut state = FleetState::default();
        state.start_catch_up(cause, START);
        state.update_readiness(START + CATCH_UP_TIMEOUT_US);
        state.peers.insert(PEER, Peer::default());
        state
    }

    fn tick_at_stall_end(state: &mut FleetState) -> Phase {
        state.detect_stall(STALL_END);
        state.update_readiness(STALL_END);
        state.phase()
    }

    #[test]
    fn node_without_fleet_state_stops_serving_only_for_a_non_empty_peer() {
        for (is_empty_node, expected) in [(true, Phase::Serving), (false, Phase::CatchingUp)] {
            let mut state = start_serving_node(CatchUpCause::EmptyStart);
            let summary = build_summary(Phase::CatchingUp, is_empty_node);

            state.record_summary(PEER, &summary, LOCAL_INCARNATION, START);
            assert_eq!(state.phase(), expected);
        }
    }

    #[test]
    fn rejection_blocks_an_empty_node_unless_the_peer_is_empty_too() {
        for (failure, expected) in [
            (Rejected, Phase::CatchingUp),
            (RejectedByEmptyNode, Phase::Serving),
        ] {
            let mut state = start_empty_node();
            state.record_failure(PEER, failure, START);

            state.update_readiness(START + (CATCH_UP_TIMEOUT_US - 1));
            assert_eq!(state.phase(), Phase::CatchingUp);

            state.update_readiness(START + 2 * CATCH_UP_TIMEOUT_US);
            assert_eq!(state.phase(), expected);
        }
    }

    #[test]
    fn confirmed_rejection_blocks_an_empty_node_while_the_peer_is_down() {
        for (failures, expected) in [
            ([Rejected, Rejected, Unreachable], Phase::CatchingUp),
            ([Rejected, Rejected, RejectedByEmptyNode], Phase::Serving),
            ([Unreachable, Rejected, Unreachable], Phase::Serving),
        ] {
            for has_stalled in [false, true] {
                let mut state = start_empty_node();
                for failure in failures {
                    state.record_failure(PEER, failure, START);
                }
                if has_stalled {
                    state.detect_stall(STALL_END);
                }

                state.update_readiness(STALL_END + LONG_DELAY_US);
                assert_eq!(state.phase(), expected, "{failures:?} {has_stalled}");
            }
        }
    }

    #[test]
    fn failed_fetch_restarts_the_catch_up_timer_once() {
        let mut state = start_empty_node();
        let summary = build_summary(Phase::Serving, false);
        let mut now = START;

        for expected in [Phase::CatchingUp, Phase::Serving] {
            state.record_summary(PEER, &summary, LOCAL_INCARNATION, now);
            now += LONG_DELAY_US;
            state.record_failure(PEER, Unreachable, now);

            state.update_readiness(now + (CATCH_UP_TIMEOUT_US - 1));
            assert_eq!(state.phase(), expected);
        }
    }

    #[test]
    fn peer_that_is_still_down_after_a_stall_is_tried_once() {
        let mut state = start_serving_node(CatchUpCause::SnapshotStart);
        state.record_failure(PEER, Unreachable, START);
        assert_eq!(tick_at_stall_end(&mut state), Phase::CatchingUp);

        state.record_failure(PEER, Unreachable, STALL_END);
        assert_eq!(tick_at_stall_end(&mut state), Phase::Serving);
    }

    #[test]
    fn peer_that_started_during_a_stall_is_synchronized_before_serving() {
        let mut state = start_serving_node(CatchUpCause::SnapshotStart);
        let summary = build_summary(Phase::Serving, false);
        state.record_failure(PEER, Unreachable, START);
        assert_eq!(tick_at_stall_end(&mut state), Phase::CatchingUp);

        state.record_summary(PEER, &summary, LOCAL_INCARNATION, STALL_END);
        state.update_readiness(STALL_END + CATCH_UP_TIMEOUT_US);
        assert_eq!(state.phase(), Phase::CatchingUp);

        state.mark_peer_synced(PEER, &summary, LOCAL_INCARNATION, STALL_END);
        assert_eq!(tick_at_stall_end(&mut state), Phase::Serving);
    }

    #[test]
    fn peer_that_is_still_loading_after_a_stall_does_not_delay_serving() {
        let mut state = start_serving_node(CatchUpCause::SnapshotStart);
        let summary = build_summary(Phase::Loading, false);
        state.record_summary(PEER, &summary, LOCAL_INCARNATION, START);
        assert_eq!(tick_at_stall_end(&mut state), Phase::CatchingUp);

        state.record_summary(PEER, &summary, LOCAL_INCARNATION, STALL_END);
        assert_eq!(tick_at_stall_end(&mut state), Phase::Serving);
    }

    #[test]
    fn peer_that_restarted_during_a_stall_leaves_the_backlog_uncovered() {
        for (incarnation, expected) in [(2, STALL_END), (3, START)] {
            let mut state = start_serving_node(CatchUpCause::SnapshotStart);
            let mut summary = build_summary(Phase::Serving, false);
            state.record_summary(PEER, &summary, LOCAL_INCARNATION, START);

            summary.incarnation = incarnation;
            state.record_summary(PEER, &summary, LOCAL_INCARNATION, STALL_END);
            let coverage = &mut state.peers.get_mut(&PEER).unwrap().coverage;
            coverage.record_sync(STALL_END, Phase::Serving, true);
            assert_eq!(state.get_synced_until(), expected);
        }
    }

    #[test]
    fn last_stall_is_set_by_a_stall_and_cleared_by_a_discovered_peer() {
        let mut state = start_serving_node(CatchUpCause::EmptyStart);
        state.record_failure(PEER, Unreachable, START);
        assert_eq!(state.last_stall, None);

        state.detect_stall(STALL_END);
        state.record_failure(PEER, Unreachable, STALL_END);
        state.update_readiness(STALL_END + CATCH_UP_TIMEOUT_US);
        assert_eq!(state.phase(), Phase::Serving);
        assert_eq!(state.last_stall, Some(Duration::from_micros(LONG_DELAY_US)));

        let summary = build_summary(Phase::Serving, false);
        state.record_summary(PEER, &summary, LOCAL_INCARNATION, STALL_END);
        assert_eq!(state.phase(), Phase::CatchingUp);
        assert_eq!(state.last_stall, None);
    }
}
