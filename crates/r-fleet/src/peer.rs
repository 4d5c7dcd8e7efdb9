//! What this node knows about one peer: its identity, its liveness and the catch-up progress.

use std::net::SocketAddr;
use std::task::Waker;

use r_engine::LocalTime;
use r_wire::ServerId;

use crate::coverage::Coverage;
use crate::error::ConnectionFailure;
use crate::message::{CatchUpCause, Phase, Summary};
use crate::readiness::{PeerProgress, SyncedPeer};
use crate::status::{Identity, PeerStatus};

/// A peer that has sent no response for this long is reported as down.
const LIVENESS_TIMEOUT_US: u64 = 1_500_000;

/// The number of consecutive rejections that confirms a different secret or version. A single one
/// can also come from a peer that stopped during the handshake.
const CONFIRMED_REJECTION_COUNT: u8 = 2;

/// The fleet's record of one peer address.
#[derive(Default)]
pub struct Peer {
    /// Whether the address belongs to this node.
    pub is_self: bool,
    /// This peer's input to the readiness rules.
    pub progress: PeerProgress,
    pub coverage: Coverage,
    /// Wakes the task of the peer's idle link when a refresh starts.
    pub refresh_waker: Option<Waker>,
    pub last_response_at: LocalTime,
    /// See [`PeerStatus::synced_at`].
    pub synced_at: Option<LocalTime>,
    /// The last incarnation of the peer from which a state merge completed.
    pub merged_incarnation: Option<u64>,
    /// The peer's identity before this node restarted.
    pub restored_identity: Option<Identity>,
    /// Whether the peer was warm, and whether it was stateful, at the last synchronization. A later
    /// summary does not change them, because this node may lack what the peer has merged since.
    pub was_warm_at_sync: bool,
    pub was_stateful_at_sync: bool,
    /// Whether this node already had all that it could get from the peer when it last stopped
    /// serving, so that it does not become cold if the peer is still down.
    pub is_absence_expected: bool,
    /// Whether the last summary was from a cold node.
    is_cold: bool,
    /// The identity in the last summary.
    identity: Option<Identity>,
    /// The phase in the last summary.
    phase: Option<Phase>,
    /// The last failure since that summary.
    failure: Option<ConnectionFailure>,
    /// The number of consecutive [`ConnectionFailure::Rejected`] failures. A confirmed count is
    /// kept while the peer is unreachable, because the peer may restart with its counts.
    rejection_count: u8,
}

impl Peer {
    pub fn record_summary(&mut self, summary: &Summary, local_incarnation: u64, now: LocalTime) {
        let is_same_incarnation = self
            .identity
            .as_ref()
            .is_some_and(|identity| identity.incarnation == summary.incarnation);
        if !is_same_incarnation {
            self.synced_at = None;
        }
        self.is_cold = summary.phase == Phase::Serving && !summary.is_warm();
        let has_restarted = self.identity.is_some() && !is_same_incarnation;
        self.coverage
            .record_phase(summary.phase, has_restarted, now);

        self.identity = Some(Identity {
            server_id: ServerId(summary.server_id),
            incarnation: summary.incarnation,
            addresses: summary.addresses.clone(),
        });
        self.phase = Some(summary.phase);
        self.is_self = summary.incarnation == local_incarnation;
        self.last_response_at = now;
        self.failure = None;
        self.rejection_count = 0;

        let is_loading = summary.phase == Phase::Loading;
        self.progress = match self.progress {
            _ if self.is_self => PeerProgress::Ignored,
            PeerProgress::Synced(_) if is_same_incarnation => {
                PeerProgress::Synced(SyncedPeer::from_summary(summary, local_incarnation))
            }
            PeerProgress::PreviouslyDown | PeerProgress::Ignored if is_loading => {
                PeerProgress::Ignored
            }
            _ if is_loading => PeerProgress::Loading,
            _ => PeerProgress::Fetching,
        };
    }

    pub fn record_failure(&mut self, failure: ConnectionFailure) {
        self.failure = Some(failure);
        self.rejection_count = match failure {
            ConnectionFailure::Rejected => self.rejection_count.saturating_add(1),
            ConnectionFailure::Unreachable if self.is_rejection_confirmed() => self.rejection_count,
            ConnectionFailure::Unreachable | ConnectionFailure::RejectedByEmptyNode => 0,
        };

        self.progress = match self.progress {
            // A peer that is down cannot merge this node's snapshot, so stop waiting for that.
            PeerProgress::Synced(synced) => PeerProgress::Synced(SyncedPeer {
                needs_local_state: false,
                ..synced
            }),
            PeerProgress::PreviouslyDown | PeerProgress::Ignored => PeerProgress::Ignored,
            _ if failure == ConnectionFailure::RejectedByEmptyNode => {
                PeerProgress::RejectedByEmptyNode
            }
            _ if self.rejection_count > 0 => PeerProgress::Rejected,
            _ => PeerProgress::Unreachable,
        };
    }

    /// Sets `progress` to its initial value for a new catch-up.
    pub fn reset_progress(&mut self, cause: CatchUpCause, is_node_warm: bool) {
        let was_down = self.failure.is_some() || self.phase == Some(Phase::Loading);
        if is_node_warm {
            self.is_absence_expected = was_down;
        } else {
            self.is_absence_expected |= self.is_synced();
        }
        self.progress = match cause {
            _ if self.is_self => PeerProgress::Ignored,
            CatchUpCause::MissedRequests if was_down => PeerProgress::PreviouslyDown,
            CatchUpCause::EmptyStart if self.is_rejection_confirmed() => PeerProgress::Rejected,
            _ => PeerProgress::NotContacted,
        };
    }

    pub fn is_synced(&self) -> bool {
        matches!(self.progress, PeerProgress::Synced(_))
    }

    /// Whether the peer may have counts that this node has lacked since a catch-up with `cause`.
    pub fn is_missing(&self, cause: CatchUpCause) -> bool {
        match self.progress {
            _ if self.is_self => false,
            PeerProgress::Synced(_) | PeerProgress::RejectedByEmptyNode => false,
            PeerProgress::PreviouslyDown | PeerProgress::Ignored => !self.is_absence_expected,
            // A peer that has restarted during a stall synchronizes before it serves.
            PeerProgress::Loading => cause != CatchUpCause::MissedRequests,
            _ => true,
        }
    }

    /// Whether the peer has responded since this node started.
    pub fn has_responded(&self) -> bool {
        self.identity.is_some()
    }

    /// Returns the identity in the last summary, or else the restored one.
    pub fn get_identity(&self) -> Option<&Identity> {
        self.identity.as_ref().or(self.restored_identity.as_ref())
    }

    /// Returns the server ID that was last seen at this address.
    pub fn get_server_id(&self) -> Option<ServerId> {
        let identity = self.identity.as_ref().or(self.restored_identity.as_ref());
        identity.map(|identity| identity.server_id)
    }

    pub fn get_status(&self, address: SocketAddr, now: LocalTime) -> PeerStatus {
        let is_alive = self.failure.is_none() && now < self.last_response_at + LIVENESS_TIMEOUT_US;

        PeerStatus {
            address,
            identity: self.get_identity().cloned(),
            phase: self.phase.filter(|_| is_alive),
            is_cold: self.is_cold && is_alive,
            failure: self.failure,
            synced_at: self.synced_at,
        }
    }

    fn is_rejection_confirmed(&self) -> bool {
        self.rejection_count >= CONFIRMED_REJECTION_COUNT
    }
}
