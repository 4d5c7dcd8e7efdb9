//! Counting, guards and failover in every protocol dialect, on a reliable and on a lossy network.

use std::thread;
use std::time::Duration;

use r_client::blocking::Client;
use r_client::{Bucket, ServerId, Source, Tracker};
use r_harness::{Fleet, HOUR, LossyRelay, generate_key_with, wait_until};
use r_wire::{AuthMethod, KeyFormat};

use super::helpers::{connect_client, count_concurrent_grants, wait_for_used_tokens};

const GUARD_THRESHOLD: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum NetworkQuality {
    Reliable,
    /// Datagrams are dropped, duplicated and reordered.
    Lossy,
}

fn assert_limit_is_enforced(fleet: &Fleet, client: &Client) {
    // The second bucket never fills, so it reveals a double charge that a full bucket would hide.
    let buckets = [
        Bucket::per_hour("api", 100),
        Bucket::per_hour("control", 1000),
    ];

    for _ in 0..2 {
        assert_eq!(count_concurrent_grants(client, &buckets, 50), 50);
    }
    wait_for_used_tokens(&fleet.key, &fleet.addresses(), &buckets[1], 100);

    assert_eq!(count_concurrent_grants(client, &buckets, 20), 0);
    wait_for_used_tokens(&fleet.key, &fleet.addresses(), &buckets[1], 100);
}

fn assert_guard_trips_and_recovers(client: &Client) {
    const MIN_SAMPLES: u32 = 3;
    let tracker = Tracker::new("database").ttl(HOUR).min_samples(MIN_SAMPLES);
    let is_granted = || {
        client
            .check(tracker.below(GUARD_THRESHOLD))
            .unwrap()
            .is_granted()
    };

    for _ in 0..MIN_SAMPLES {
        assert!(
            is_granted(),
            "the guard tripped with fewer than min_samples samples"
        );
        client.report(&tracker, GUARD_THRESHOLD).unwrap();
    }
    wait_until("the guard to trip", || !is_granted());

    client.report(&tracker, GUARD_THRESHOLD / 2).unwrap();
    wait_until("the guard to recover", is_granted);
}

fn assert_count_survives_failover(fleet: &mut Fleet, client: &Client) {
    let buckets = [Bucket::per_hour("failover", 10)];
    assert_eq!(count_concurrent_grants(client, &buckets, 4), 4);
    wait_for_used_tokens(&fleet.key, &fleet.addresses(), &buckets[0], 4);

    fleet.nodes[0].kill();

    assert_eq!(count_concurrent_grants(client, &buckets, 6), 6);
    wait_for_used_tokens(&fleet.key, &fleet.addresses()[1..], &buckets[0], 10);
    let refusal = client.check(&buckets).unwrap();
    assert!(!refusal.is_granted());
    assert_ne!(refusal.source(), Source::Server(ServerId(1)));
}

/// Starts a lossy relay in front of each node, and publishes the relays' addresses in DNS.
fn insert_lossy_relays(fleet: &Fleet) -> Vec<LossyRelay> {
    let mut relays = Vec::new();
    let mut servers = Vec::new();
    for (server_id, node_address) in fleet.servers() {
        let relay = LossyRelay::start(&fleet.key, node_address);
        servers.push((server_id, relay.address()));
        relays.push(relay);
    }
    fleet.dns.publish(&servers);
    relays
}

fn run_scenarios(auth: AuthMethod, format: KeyFormat, network: NetworkQuality) {
    let mut fleet = Fleet::start(&generate_key_with(auth, format));
    let relays = match network {
        NetworkQuality::Reliable => Vec::new(),
        NetworkQuality::Lossy => insert_lossy_relays(&fleet),
    };
    let client = connect_client(&fleet);

    assert_limit_is_enforced(&fleet, &client);
    assert_guard_trips_and_recovers(&client);
    assert_count_survives_failover(&mut fleet, &client);

    for stats in relays.iter().map(LossyRelay::stats) {
        assert!(
            stats.dropped > 0 && stats.duplicated > 0 && stats.reordered > 0,
            "{stats:?}"
        );
    }
    assert_eq!(client.stats().rejected_replies, 0);
}

/// Runs the scenarios for each key format, which selects the dialect. They run in parallel because
/// they spend most of their time waiting for retransmission timers.
fn run_scenarios_in_every_dialect(auth: AuthMethod, network: NetworkQuality) {
    thread::scope(|scope| {
        for format in KeyFormat::ALL {
            scope.spawn(move || run_scenarios(auth, format, network));
        }
    });
}

#[test]
fn aes_keys_work_on_reliable_network() {
    run_scenarios_in_every_dialect(AuthMethod::Aes, NetworkQuality::Reliable);
}

#[test]
fn cookie_keys_work_on_reliable_network() {
    run_scenarios_in_every_dialect(AuthMethod::Cookie, NetworkQuality::Reliable);
}

#[test]
fn aes_keys_work_on_lossy_network() {
    run_scenarios_in_every_dialect(AuthMethod::Aes, NetworkQuality::Lossy);
}

#[test]
fn cookie_keys_work_on_lossy_network() {
    run_scenarios_in_every_dialect(AuthMethod::Cookie, NetworkQuality::Lossy);
}
