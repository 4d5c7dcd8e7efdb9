//! Following the admit limits of an older peer during a fetch from it.

use r_engine::AdmitLimit;
use r_fleet::ResponseStream;
use r_wire::ServerId;

use crate::harness::NodePair;

/// Returns a pair whose link is in its first state merge.
fn start_fetching_pair(peer_id: u8) -> NodePair {
    let mut pair = NodePair::with_peer_id(peer_id);
    pair.local.fleet.finish_loading(false, pair.now().monotonic);
    assert!(pair.link.create_limit_poller().is_none());
    assert!(pair.compare_digests().is_some());
    pair
}

#[test]
fn fetch_from_a_younger_peer_has_no_poller() {
    assert!(start_fetching_pair(2).link.create_limit_poller().is_none());
}

#[test]
fn poller_updates_the_limits_only_while_the_node_sheds() {
    let pair = start_fetching_pair(0);
    let poller = pair.link.create_limit_poller().unwrap();
    assert_eq!(poller.poll_request(), None);

    let now = pair.now();
    let encoded_limit = postcard::to_vec(&("shop", 1000_u16)).unwrap();
    let limit: AdmitLimit = postcard::from_bytes(&encoded_limit).unwrap();
    let engine = &pair.local.engine;
    engine.follow_admit_limits(ServerId(0), &[limit], now.monotonic);
    let request = poller.poll_request().unwrap();

    // The peer does not shed, so its summary removes the limit.
    let peer = &pair.peer;
    let response = ResponseStream::new(&request, &peer.engine, &peer.fleet, now)
        .next_response(&peer.engine, now)
        .unwrap();
    poller.handle_response(&response, now.monotonic);
    assert!(!engine.is_shedding());
}
