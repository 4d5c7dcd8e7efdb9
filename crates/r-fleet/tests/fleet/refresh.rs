//! The refresh with which a node fetches its peers' latest operations after a short pause.

use std::task::{Context, Waker};
use std::time::Duration;

use r_fleet::{Phase, REFRESH_TIMEOUT_US};

use crate::harness::NodePair;

/// Returns a pair whose link has just completed a heartbeat, long after the last catch-up.
fn start_idle_pair() -> NodePair {
    let mut pair = NodePair::start_synchronized();
    pair.run_heartbeats(6);
    pair.uptime += Duration::from_millis(1);
    pair
}

#[test]
fn refresh_suspends_the_lease_until_the_latest_operations_are_fetched() {
    let mut pair = start_idle_pair();
    pair.grant_on_peer();
    let fleet = pair.local.fleet.clone();
    let now = pair.now().monotonic;
    let context = Context::from_waker(Waker::noop());
    assert!(fleet.get_synced_until() < now);
    assert!(pair.link.poll_refresh(&context).is_pending());

    assert!(fleet.start_refresh(now));
    assert_eq!(fleet.tick(now), Phase::Serving);
    assert!(!fleet.may_serve(now));
    assert!(pair.link.poll_refresh(&context).is_ready());

    pair.run_exchange();
    assert!(fleet.may_serve(now));
    assert_eq!(pair.get_import_stats().operations, 1);
    assert_eq!(fleet.get_synced_until(), now);
}

#[test]
fn refresh_times_out_and_is_not_repeated_immediately() {
    let pair = start_idle_pair();
    let fleet = &pair.local.fleet;
    let started_at = pair.now().monotonic;
    assert!(fleet.start_refresh(started_at));

    let now = started_at + REFRESH_TIMEOUT_US;
    fleet.tick(now);
    assert!(fleet.may_serve(now));
    assert!(fleet.get_synced_until() < started_at);
    assert!(!fleet.start_refresh(now));
}
