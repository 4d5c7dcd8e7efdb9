//! The debug events with which an operator traces a repair or a change of readiness.

use std::time::Duration;

use r_fleet::{ConnectionFailure, PeerResponse};

use crate::event_capture::{assert_events, take_events};
use crate::harness::NodePair;

#[test]
fn heartbeats_with_equal_digests_log_nothing() {
    let mut pair = NodePair::start_synchronized();
    for _ in 0..20 {
        pair.grant_on_both_nodes();
        pair.run_heartbeats(1);
    }

    assert_events(&[]);
}

#[test]
fn operations_repair_logs_mismatch_fetch_and_result() {
    let mut pair = NodePair::start_synchronized();
    let request = pair.start_operations_fetch();
    let done = pair.deliver_chunks(&request);
    pair.uptime += Duration::from_millis(3);
    pair.deliver(done).unwrap();

    assert_events(&[
        "digest mismatch peer=127.0.0.1:2 digests_compared=1 age_us=200000",
        "fetch started peer=127.0.0.1:2 reason=digest_mismatch request=Operations*",
        "fetch completed peer=127.0.0.1:2 reason=digest_mismatch operations=1 stale_operations=0 \
         buckets=0 tokens=0 bytes=* duration_us=3000",
    ]);
}

#[test]
fn fallback_logs_state_merge_and_resync() {
    let mut pair = NodePair::start_synchronized();
    let request = pair.start_state_merge();
    let done = pair.deliver_chunks(&request);
    pair.deliver(done).unwrap();
    assert_events(&[
        "digest mismatch *",
        "fetch started * reason=digest_mismatch *",
        "fetch abandoned * cause=operations_unavailable * partial_merge=false",
        "falling back to a state merge peer=127.0.0.1:2 reason=operations_unavailable",
        "fetch started * reason=operations_unavailable request=State*",
        "fetch completed * reason=operations_unavailable * buckets=1 tokens=1 *",
    ]);

    pair.run_heartbeats(1);
    assert_events(&["resync scheduled peer=127.0.0.1:2 follows_gap_merge=true"]);

    pair.run_heartbeats(30);
    assert_events(&[
        "fetch started * reason=resync request=State*",
        "fetch completed * reason=resync * buckets=0 *",
    ]);
}

#[test]
fn abandoned_merge_logs_its_cause_once() {
    let mut pair = NodePair::start_synchronized();
    let request = pair.start_state_merge();
    pair.deliver_chunks(&request);
    take_events();

    pair.deliver(PeerResponse::Unavailable).unwrap_err();
    let now = pair.now().monotonic;
    pair.link
        .handle_failure(ConnectionFailure::Unreachable, now);

    assert_events(&["fetch abandoned * cause=unexpected_response * partial_merge=true"]);
}

#[test]
fn initial_synchronization_logs_each_readiness_reason() {
    let mut pair = NodePair::new();
    pair.local.fleet.finish_loading(false, pair.now().monotonic);
    pair.run_exchange();

    assert_events(&[
        "catch-up started cause=empty_start",
        "not ready cause=empty_start reason=peer_not_contacted",
        "not ready cause=empty_start reason=fetch_in_progress",
        "fetch started * reason=first_sync request=State*",
        "fetch completed * reason=first_sync *",
        "ready cause=empty_start reason=synced_with_serving_peer waited_us=0",
        "warm cause=empty_start reason=synced_with_warm_peer",
    ]);
}

#[test]
fn stall_logs_its_duration() {
    let mut pair = NodePair::start_synchronized();
    pair.uptime += Duration::from_millis(300);
    pair.local.fleet.tick(pair.now().monotonic);

    assert_events(&[
        "stall detected stall_us=300000",
        "catch-up started cause=missed_requests",
        "not ready cause=missed_requests reason=peer_not_contacted",
    ]);
}
