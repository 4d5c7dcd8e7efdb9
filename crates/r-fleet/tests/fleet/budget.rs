//! The repair budget of an overloaded node, as an importer and as an exporter.

use std::time::Duration;

use r_fleet::{CpuSample, Fleet, PeerRequest, PeerResponse, Phase};

use crate::harness::NodePair;

const OVERSPENT: CpuSample = CpuSample {
    repair_us: 50_000,
    other_us: 0,
    is_overloaded: true,
};

type SelectFleet = fn(&NodePair) -> &Fleet;

const BOTH_NODES: [SelectFleet; 2] = [|pair| &pair.local.fleet, |pair| &pair.peer.fleet];

#[test]
fn exhausted_budget_of_either_node_defers_a_repair_until_the_overload_ends() {
    for select_fleet in BOTH_NODES {
        let mut pair = NodePair::start_synchronized();
        pair.grant_on_peer();
        for _ in 0..5 {
            select_fleet(&pair).record_cpu_sample(OVERSPENT, pair.now().monotonic);
            assert_eq!(pair.compare_digests(), None);
        }
        let status = pair.local.fleet.get_status(pair.now().monotonic);
        assert_eq!(status.deferred_repairs, 5);
        assert_eq!(status.peers[0].phase, Some(Phase::Serving));

        pair.run_heartbeats(2);
        assert_eq!(pair.get_import_stats().operations, 1);
    }
}

#[test]
fn exhausted_budget_does_not_delay_a_catch_up() {
    let mut pair = NodePair::start_synchronized();
    pair.grant_on_peer();
    pair.uptime += Duration::from_secs(1);
    for select_fleet in BOTH_NODES {
        select_fleet(&pair).record_cpu_sample(OVERSPENT, pair.now().monotonic);
    }

    pair.run_exchange();
    assert_eq!(pair.local.fleet.tick(pair.now().monotonic), Phase::Serving);
    assert_eq!(pair.get_import_stats().operations, 1);
}

#[test]
fn fetch_that_has_started_falls_back_to_a_merge_despite_the_budget() {
    let mut pair = NodePair::start_synchronized();
    pair.start_operations_fetch();
    let now = pair.now().monotonic;
    pair.local.fleet.record_cpu_sample(OVERSPENT, now);

    pair.deliver(PeerResponse::Unavailable).unwrap();
    let request = pair.link.poll_request(now);
    assert!(matches!(request, Some(PeerRequest::State { .. })));
}
