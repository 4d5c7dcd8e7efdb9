//! The rules that decide when a node in [`Phase::CatchingUp`] starts to serve.
//!
//! Clients prefer the reply of the oldest node, so a node that serves with counts that are too low
//! can override peers that have the correct counts. A node therefore synchronizes with its peers
//! first. But it must also serve when its peers are down, so most waits end at a timeout. The
//! rules in [`crate::cold`] then decide whether its replies may win.
//!
//! [`evaluate_readiness`] is a pure function. The first row that applies decides:
//!
//! | When | Condition | Result |
//! |---|---|---|
//! | Always | A fetch from a peer is in progress | Wait |
//! | | The node is starting, has synchronized with no serving peer, and a peer is loading | Wait |
//! | After the timeout | The node is empty, a peer that may have counts rejects it, and every synchronized peer is empty | Wait |
//! | | The node is empty, has synchronized with no peer, and an empty peer rejects it | Wait for a second timeout |
//! | | Otherwise | Serve |
//! | Before the timeout | A peer has not been contacted | Wait |
//! | | The node started from a snapshot that a serving peer has not merged | Wait |
//! | | The node has synchronized with a serving peer | Serve |
//! | | A peer is unreachable, is loading or rejects the node | Wait |
//! | | A peer that was down before a stall has not been retried | Wait for up to 30 ms |
//! | | The node is empty and has synchronized with no peer | Wait |
//! | | Otherwise | Serve |

use crate::message::{CatchUpCause, Phase, Summary};

/// After waiting this long for its peers, a node serves from the state that it has.
pub const CATCH_UP_TIMEOUT_US: u64 = 2_000_000;

/// How long to wait for a peer that was down before a stall. It may have started during the stall.
const DOWN_PEER_GRACE_US: u64 = 30_000;

/// The progress of the current catch-up with one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PeerProgress {
    /// No attempt to contact the peer has ended yet.
    #[default]
    NotContacted,
    /// Like `NotContacted`, for a peer that was down or loading when this node stopped serving.
    PreviouslyDown,
    /// The peer is reading its snapshot, which has no time limit.
    Loading,
    /// The peer has sent a summary, and this node is fetching what it lacks.
    Fetching,
    /// This node has everything that the peer had.
    Synced(SyncedPeer),
    /// The last connection attempt failed.
    Unreachable,
    /// The peer has a different secret or protocol version, and may have counts.
    Rejected,
    /// The peer has a different secret, but no counts that this node's replies could override.
    RejectedByEmptyNode,
    /// The peer was `PreviouslyDown` and is still down or loading, or it is this node itself.
    Ignored,
}

/// What the last summary of a synchronized peer says about that peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyncedPeer {
    pub is_serving: bool,
    /// The peer is up and has not merged the state of this node's incarnation.
    pub needs_local_state: bool,
    pub is_empty_node: bool,
}

/// The result of [`evaluate_readiness`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready(ReadyReason),
    Waiting(WaitReason),
}

/// Why a node starts to serve. It is the `reason` field of the `ready` event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum ReadyReason {
    /// It has synchronized with a serving peer.
    SyncedWithServingPeer,
    /// It has synchronized with every peer, apart from those that were already down.
    NoPeerPending,
    /// It has waited for [`CATCH_UP_TIMEOUT_US`].
    Timeout,
}

/// Why a node does not serve yet. It is the `reason` field of the `not ready` event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum WaitReason {
    FetchInProgress,
    PeerLoading,
    RejectedByPeer,
    RejectedByEmptyPeer,
    PeerNotContacted,
    SnapshotNotMergedByPeer,
    PeerUnavailable,
    RetryingDownPeer,
    NoPeerFound,
}

impl SyncedPeer {
    pub fn from_summary(summary: &Summary, local_incarnation: u64) -> Self {
        Self {
            is_serving: summary.phase == Phase::Serving,
            needs_local_state: !summary.merged_incarnations.contains(&local_incarnation),
            is_empty_node: summary.is_empty_node,
        }
    }
}

/// Decides whether a node that is catching up may serve.
///
/// `waited_us` is the time since the latest of: the start of the catch-up, the last synchronization
/// with a peer, and the first failed fetch.
pub fn evaluate_readiness(
    cause: CatchUpCause,
    waited_us: u64,
    peers: &[PeerProgress],
) -> Readiness {
    if peers.contains(&PeerProgress::Fetching) {
        return Readiness::Waiting(WaitReason::FetchInProgress);
    }

    // When the whole fleet restarts, a loading peer's snapshot may be the only copy of the counts.
    let is_starting = cause != CatchUpCause::MissedRequests;
    if is_starting
        && peers.contains(&PeerProgress::Loading)
        && !any_synced_peer(peers, |peer| peer.is_serving)
    {
        return Readiness::Waiting(WaitReason::PeerLoading);
    }

    if waited_us >= CATCH_UP_TIMEOUT_US {
        evaluate_after_timeout(cause, waited_us, peers)
    } else {
        evaluate_before_timeout(cause, waited_us, peers)
    }
}

/// Whether `predicate` is true for any peer that is [`PeerProgress::Synced`].
pub fn any_synced_peer(peers: &[PeerProgress], predicate: impl Fn(SyncedPeer) -> bool) -> bool {
    peers
        .iter()
        .any(|&progress| matches!(progress, PeerProgress::Synced(peer) if predicate(peer)))
}

/// After the timeout, only an empty node that a peer rejects continues to wait.
fn evaluate_after_timeout(
    cause: CatchUpCause,
    waited_us: u64,
    peers: &[PeerProgress],
) -> Readiness {
    if cause == CatchUpCause::EmptyStart {
        // An empty node with the wrong secret would override the counts of a healthy fleet.
        if peers.contains(&PeerProgress::Rejected)
            && !any_synced_peer(peers, |peer| !peer.is_empty_node)
        {
            return Readiness::Waiting(WaitReason::RejectedByPeer);
        }

        // In a new fleet with two secrets, the nodes that serve first block the others by the rule
        // above. Nodes that share a secret are more likely to be configured correctly than a single
        // node, so a single node waits twice as long.
        if peers.contains(&PeerProgress::RejectedByEmptyNode)
            && !any_synced_peer(peers, |_| true)
            && waited_us < 2 * CATCH_UP_TIMEOUT_US
        {
            return Readiness::Waiting(WaitReason::RejectedByEmptyPeer);
        }
    }

    Readiness::Ready(ReadyReason::Timeout)
}

/// Before the timeout, a node serves only if no peer is likely to have counts that it lacks.
fn evaluate_before_timeout(
    cause: CatchUpCause,
    waited_us: u64,
    peers: &[PeerProgress],
) -> Readiness {
    if peers.contains(&PeerProgress::NotContacted) {
        return Readiness::Waiting(WaitReason::PeerNotContacted);
    }

    // Readiness signals to an operator that any other node can be stopped safely, and that no
    // older node has lower counts. So the serving peers must have merged this node's snapshot.
    if cause == CatchUpCause::SnapshotStart
        && any_synced_peer(peers, |peer| peer.is_serving && peer.needs_local_state)
    {
        return Readiness::Waiting(WaitReason::SnapshotNotMergedByPeer);
    }

    // A serving peer has the fleet's state. A peer that is starting too may have none of it.
    if any_synced_peer(peers, |peer| peer.is_serving) {
        return Readiness::Ready(ReadyReason::SyncedWithServingPeer);
    }

    let is_any_peer_unavailable = peers.iter().any(|progress| {
        matches!(
            progress,
            PeerProgress::Unreachable
                | PeerProgress::Rejected
                | PeerProgress::RejectedByEmptyNode
                | PeerProgress::Loading
        )
    });
    if is_any_peer_unavailable {
        return Readiness::Waiting(WaitReason::PeerUnavailable);
    }

    if peers.contains(&PeerProgress::PreviouslyDown) && waited_us < DOWN_PEER_GRACE_US {
        return Readiness::Waiting(WaitReason::RetryingDownPeer);
    }

    // A node that lost its disk may have no peer addresses. Its peers still have its address, and
    // it learns theirs when they connect.
    if cause == CatchUpCause::EmptyStart && !any_synced_peer(peers, |_| true) {
        return Readiness::Waiting(WaitReason::NoPeerFound);
    }

    Readiness::Ready(ReadyReason::NoPeerPending)
}

#[cfg(test)]
mod tests {
    use super::CatchUpCause::{EmptyStart, MissedRequests, SnapshotStart};
    use super::PeerProgress::{
        Fetching, Ignored, Loading, NotContacted, PreviouslyDown, Rejected, RejectedByEmptyNode,
        Synced, Unreachable,
    };
    use super::*;

    const SERVING: PeerProgress = Synced(SyncedPeer {
        is_serving: true,
        needs_local_state: false,
        is_empty_node: false,
    });
    const STARTING: PeerProgress = Synced(SyncedPeer {
        is_serving: false,
        needs_local_state: true,
        is_empty_node: false,
    });
    const EMPTY: PeerProgress = Synced(SyncedPeer {
        is_serving: false,
        needs_local_state: true,
        is_empty_node: true,
    });

    /// Whether the node is ready without waiting, and whether it is ready at the timeout.
    type Expected = [bool; 2];
    const READY_IMMEDIATELY: Expected = [true, true];
    const READY_AT_TIMEOUT: Expected = [false, true];
    const NOT_READY_AT_TIMEOUT: Expected = [false, false];

    fn is_ready(cause: CatchUpCause, waited_us: u64, peers: &[PeerProgress]) -> bool {
        let readiness = evaluate_readiness(cause, waited_us, peers);
        matches!(readiness, Readiness::Ready(_))
    }

    #[track_caller]
    fn assert_readiness(cause: CatchUpCause, peers: &[PeerProgress], expected: Expected) {
        let actual = [0, CATCH_UP_TIMEOUT_US].map(|waited_us| is_ready(cause, waited_us, peers));
        assert_eq!(actual, expected, "{cause} with {peers:?}");
    }

    #[test]
    fn node_is_ready_immediately_when_no_peer_can_have_more_state() {
        assert_readiness(SnapshotStart, &[], READY_IMMEDIATELY);
        assert_readiness(SnapshotStart, &[Ignored, Ignored], READY_IMMEDIATELY);
        assert_readiness(SnapshotStart, &[SERVING, Unreachable], READY_IMMEDIATELY);
        assert_readiness(SnapshotStart, &[STARTING, STARTING], READY_IMMEDIATELY);
    }

    #[test]
    fn node_waits_until_timeout_for_peers_that_may_have_more_state() {
        assert_readiness(EmptyStart, &[Unreachable, Unreachable], READY_AT_TIMEOUT);
        assert_readiness(EmptyStart, &[STARTING, Unreachable], READY_AT_TIMEOUT);
        assert_readiness(EmptyStart, &[SERVING, NotContacted], READY_AT_TIMEOUT);
    }

    #[test]
    fn node_is_not_ready_during_a_fetch() {
        assert_readiness(MissedRequests, &[SERVING, Fetching], NOT_READY_AT_TIMEOUT);
    }

    #[test]
    fn loading_peer_blocks_only_a_start_without_a_serving_peer() {
        for cause in [EmptyStart, SnapshotStart] {
            assert_readiness(cause, &[STARTING, Loading], NOT_READY_AT_TIMEOUT);
            assert_readiness(cause, &[SERVING, Loading], READY_IMMEDIATELY);
        }
        assert_readiness(MissedRequests, &[SERVING, Loading], READY_IMMEDIATELY);
        assert_readiness(MissedRequests, &[Loading], READY_AT_TIMEOUT);
    }

    #[test]
    fn empty_node_without_peers_waits_for_incoming_connections() {
        assert_readiness(EmptyStart, &[], READY_AT_TIMEOUT);
        assert_readiness(EmptyStart, &[Ignored], READY_AT_TIMEOUT);
        assert_readiness(EmptyStart, &[Ignored, EMPTY], READY_IMMEDIATELY);
    }

    #[test]
    fn previously_down_peer_gets_a_grace_period_unless_another_peer_serves() {
        let peers = [PreviouslyDown];
        assert!(!is_ready(MissedRequests, DOWN_PEER_GRACE_US - 1, &peers));
        assert!(is_ready(MissedRequests, DOWN_PEER_GRACE_US, &peers));

        let peers = [SERVING, PreviouslyDown];
        assert_readiness(MissedRequests, &peers, READY_IMMEDIATELY);
    }

    #[test]
    fn empty_nodes_with_the_wrong_secret_do_not_make_each_other_ready() {
        assert_readiness(EmptyStart, &[Rejected, EMPTY], NOT_READY_AT_TIMEOUT);
        assert_readiness(EmptyStart, &[Rejected, STARTING], READY_AT_TIMEOUT);
    }

    #[test]
    fn empty_nodes_that_share_a_secret_are_ready_before_a_single_node() {
        assert_readiness(EmptyStart, &[EMPTY, RejectedByEmptyNode], READY_AT_TIMEOUT);
        assert_readiness(EmptyStart, &[RejectedByEmptyNode; 2], NOT_READY_AT_TIMEOUT);
    }

    #[test]
    fn node_waits_for_serving_peers_to_merge_its_snapshot() {
        let peers = [Synced(SyncedPeer {
            is_serving: true,
            needs_local_state: true,
            is_empty_node: false,
        })];
        assert_readiness(SnapshotStart, &peers, READY_AT_TIMEOUT);
        assert_readiness(EmptyStart, &peers, READY_IMMEDIATELY);
    }

    #[test]
    fn wrong_secret_blocks_only_an_empty_node() {
        assert_readiness(EmptyStart, &[Rejected, Unreachable], NOT_READY_AT_TIMEOUT);
        assert_readiness(SnapshotStart, &[Rejected, Unreachable], READY_AT_TIMEOUT);
    }
}
