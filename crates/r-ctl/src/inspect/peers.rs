//! Queries on the peer lists in the nodes' statuses.

use r_client::delivery::MAX_SERVERS;
use r_service::status::{NodeState, NodeStatus, PeerStatus};

use super::endpoint::Endpoint;

/// Iterates over the peers in `status`, omitting the old address of a peer that has moved: an
/// unreachable entry whose server ID is reachable at another address.
pub fn iter_current_peers(status: &NodeStatus) -> impl Iterator<Item = &PeerStatus> {
    status
        .peers
        .iter()
        .filter(|peer| !is_stale_address(status, peer))
}

/// Returns the peers of the nodes in DNS that are not themselves in `listed`, each address once.
/// The nodes' built-in name server omits a node that is down, so only its peers still report it.
///
/// `listed` pairs each endpoint with its status, if that could be fetched.
pub fn find_unlisted_peers<'a>(
    listed: &[(&Endpoint, Option<&'a NodeStatus>)],
) -> Vec<&'a PeerStatus> {
    let mut unlisted: Vec<_> = listed
        .iter()
        .filter(|(endpoint, _)| endpoint.srv_target.is_some())
        .filter_map(|&(_, status)| status)
        .flat_map(iter_current_peers)
        .filter(|peer| {
            !listed
                .iter()
                .any(|(endpoint, status)| endpoint.matches_peer(*status, peer))
        })
        .collect();

    // Of several entries for one address, keep one that is reachable, or else one that has an ID.
    unlisted.sort_by_key(|peer| (peer.address, !is_reachable(peer), peer.server_id.is_none()));
    unlisted.dedup_by_key(|peer| peer.address);
    unlisted.truncate(MAX_SERVERS);
    unlisted
}

fn is_stale_address(status: &NodeStatus, peer: &PeerStatus) -> bool {
    !is_reachable(peer)
        && peer.server_id.is_some()
        && status
            .peers
            .iter()
            .any(|other| other.server_id == peer.server_id && is_reachable(other))
}

fn is_reachable(peer: &PeerStatus) -> bool {
    peer.state != NodeState::Unreachable
}
