//! Which nodes serve cold, and how they become warm.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use r_engine::Now;
use r_fleet::{ConnectionFailure, Link, Phase, ResponseStream, TICK_US};

use crate::harness::{Node, get_address};

use self::State::{Cold, NotServing, Warm};

const COLD_TIMEOUT_SECONDS: u64 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    NotServing,
    Cold,
    Warm,
}

/// Nodes with IDs from 1, each of which lists `addresses` as its peers.
struct Cluster {
    addresses: Vec<SocketAddr>,
    nodes: BTreeMap<u8, (Node, Vec<Link>)>,
    /// The pairs of nodes that cannot connect, lower ID first.
    blocked_pairs: BTreeSet<(u8, u8)>,
    /// Whether a connection attempt to an unreachable node stays pending instead of failing.
    is_dropping_packets: bool,
    uptime: Duration,
    start_count: u64,
}

impl Cluster {
    /// Returns a cluster in which no node runs.
    fn new(node_count: u8) -> Self {
        Self {
            addresses: (1..=node_count).map(get_address).collect(),
            nodes: BTreeMap::new(),
            blocked_pairs: BTreeSet::new(),
            is_dropping_packets: false,
            uptime: Duration::ZERO,
            start_count: 0,
        }
    }

    fn start_new_fleet(node_count: u8) -> Self {
        let mut cluster = Self::new(node_count);
        for id in 1..=node_count {
            cluster.start_node(id, false);
        }
        cluster.run_seconds(1);
        assert_eq!(cluster.list_states(), vec![Warm; node_count.into()]);
        cluster
    }

    fn now(&self) -> Now {
        Now::new(
            self.uptime,
            1_800_000_000_000 + self.uptime.as_millis() as u64,
        )
    }

    fn get_node(&self, id: u8) -> &Node {
        &self.nodes[&id].0
    }

    /// Starts or restarts node `id`. With a snapshot, it keeps the cold marker as `r-server` does.
    fn start_node(&mut self, id: u8, has_snapshot: bool) {
        self.start_node_with(id, has_snapshot, has_snapshot);
    }

    fn start_node_with(&mut self, id: u8, has_snapshot: bool, has_live_buckets: bool) {
        self.start_count += 1;
        let node = Node::with_incarnation(id, self.start_count);
        node.fleet
            .set_cold_timeout(Duration::from_secs(COLD_TIMEOUT_SECONDS));
        let previous = self.nodes.remove(&id);
        if has_snapshot && previous.is_some_and(|(node, _)| node.fleet.lacks_fleet_state()) {
            node.fleet.restore_empty_start();
        } else if has_snapshot {
            node.fleet.restore_kept_state();
        }

        let links = self
            .addresses
            .iter()
            .map(|&address| Link::new(address, node.engine.clone(), node.fleet.clone()))
            .collect();
        node.fleet
            .finish_loading(has_live_buckets, self.now().monotonic);
        self.nodes.insert(id, (node, links));
    }

    fn stall_node(&mut self, id: u8) {
        let stalled = self.nodes.remove(&id).unwrap();
        self.run_seconds(1);
        self.nodes.insert(id, stalled);
    }

    fn run_seconds(&mut self, seconds: u64) {
        for _ in 0..seconds * 1_000_000 / TICK_US {
            self.run_tick();
        }
    }

    fn run_tick(&mut self) {
        self.uptime += Duration::from_micros(TICK_US);
        for id in self.nodes.keys().copied().collect::<Vec<_>>() {
            let Node { engine, fleet } = self.get_node(id);
            fleet.tick(self.now().monotonic);
            fleet.advance_horizon_without_peers(engine, self.now().monotonic);
            let mut links = std::mem::take(&mut self.nodes.get_mut(&id).unwrap().1);
            for (link, &address) in links.iter_mut().zip(&self.addresses) {
                self.run_exchange(id, link, address);
            }
            self.nodes.get_mut(&id).unwrap().1 = links;
        }
    }

    fn run_exchange(&self, id: u8, link: &mut Link, address: SocketAddr) {
        let now = self.now();
        let peer = self.nodes.iter().find(|&(&peer_id, _)| {
            get_address(peer_id) == address
                && !self
                    .blocked_pairs
                    .contains(&(id.min(peer_id), id.max(peer_id)))
        });
        while let Some(request) = link.poll_request(now.monotonic) {
            let Some((_, (peer, _))) = peer else {
                if self.is_dropping_packets {
                    return;
                }
                link.handle_failure(ConnectionFailure::Unreachable, now.monotonic);
                continue;
            };
            let mut responses = ResponseStream::new(&request, &peer.engine, &peer.fleet, now);
            while let Some(response) = responses.next_response(&peer.engine, now) {
                link.handle_response(response, now).unwrap();
            }
        }
    }

    /// Returns the state of each running node, by ascending ID.
    fn list_states(&self) -> Vec<State> {
        self.nodes
            .values()
            .map(|(node, _)| match node.fleet.tick(self.now().monotonic) {
                Phase::Serving if node.fleet.is_cold() => Cold,
                Phase::Serving => Warm,
                Phase::Loading | Phase::CatchingUp => NotServing,
            })
            .collect()
    }

    #[track_caller]
    fn assert_states_after(&mut self, seconds: u64, expected: &[State]) {
        self.run_seconds(seconds);
        assert_eq!(self.list_states(), expected);
    }
}

#[test]
fn isolated_node_is_cold_after_a_wipe_a_restart_or_a_stall_until_it_synchronizes() {
    let faults: [fn(&mut Cluster); 3] = [
        |cluster| cluster.start_node(1, false),
        |cluster| cluster.start_node(1, true),
        |cluster| cluster.stall_node(1),
    ];
    for inject_fault in faults {
        let mut cluster = Cluster::start_new_fleet(3);
        cluster.blocked_pairs.extend([(1, 2), (1, 3)]);
        inject_fault(&mut cluster);
        cluster.assert_states_after(1, &[NotServing, Warm, Warm]);
        cluster.assert_states_after(2, &[Cold, Warm, Warm]);

        cluster.stall_node(1);
        cluster.assert_states_after(3, &[Cold, Warm, Warm]);

        cluster.blocked_pairs.remove(&(1, 2));
        cluster.assert_states_after(1, &[Warm; 3]);
    }
}

#[test]
fn wiped_nodes_do_not_warm_each_other_even_after_a_restart() {
    let mut cluster = Cluster::start_new_fleet(3);
    cluster.blocked_pairs.extend([(1, 3), (2, 3)]);
    for has_snapshot in [false, true] {
        cluster.start_node(1, has_snapshot);
        cluster.start_node(2, has_snapshot);
        cluster.assert_states_after(5, &[Cold, Cold, Warm]);
    }
}

#[test]
fn node_is_warm_only_when_it_has_the_state_that_its_peer_merged() {
    let mut cluster = Cluster::start_new_fleet(3);
    cluster.blocked_pairs.extend([(1, 3), (2, 3)]);
    cluster.get_node(3).grant_token(1, cluster.now());
    cluster.start_node(1, false);
    cluster.start_node(2, false);
    cluster.assert_states_after(20, &[Cold, Cold, Warm]);

    cluster.blocked_pairs.remove(&(2, 3));
    let has_warmed = (0..20).any(|_| {
        cluster.run_tick();
        cluster.list_states()[0] == Warm
    });
    assert!(has_warmed);
    assert_eq!(
        cluster.get_node(1).engine.collect_stats().tenants[0].buckets,
        1
    );
}

#[test]
fn restarted_majority_is_warm() {
    let mut cluster = Cluster::new(3);
    cluster.start_node(1, true);
    cluster.assert_states_after(3, &[Cold]);
    cluster.start_node(2, true);
    cluster.assert_states_after(1, &[Warm, Warm]);
}

#[test]
fn restarted_majority_is_warm_although_its_buckets_have_expired() {
    let mut cluster = Cluster::new(3);
    cluster.start_node_with(1, true, false);
    cluster.start_node_with(2, true, false);
    cluster.assert_states_after(3, &[Warm, Warm]);
}

#[test]
fn horizon_advances_without_an_exchange_only_if_the_node_has_no_peers() {
    for (node_count, has_unresolved_peers, expected) in
        [(1, false, true), (1, true, false), (2, false, false)]
    {
        let mut cluster = Cluster::new(node_count);
        cluster.start_node(1, true);
        let fleet = &cluster.get_node(1).fleet;
        fleet.set_has_unresolved_peers(has_unresolved_peers);
        cluster.assert_states_after(COLD_TIMEOUT_SECONDS + 3, &[Warm]);

        let horizon = cluster.get_node(1).engine.get_repair_horizon();
        assert_eq!(
            horizon == cluster.now().monotonic,
            expected,
            "node_count={node_count} has_unresolved_peers={has_unresolved_peers}"
        );
    }
}

#[test]
fn first_node_is_cold_until_its_peers_start() {
    let mut cluster = Cluster::new(2);
    cluster.start_node(1, false);
    cluster.assert_states_after(3, &[Cold]);
    cluster.start_node(2, false);
    cluster.assert_states_after(1, &[Warm, Warm]);
}

#[test]
fn lone_node_is_warm_once_its_peers_resolve_to_itself() {
    let mut cluster = Cluster::new(1);
    cluster.start_node(1, false);
    cluster.get_node(1).fleet.set_has_unresolved_peers(true);
    cluster.assert_states_after(3, &[Cold]);
    cluster.get_node(1).fleet.set_has_unresolved_peers(false);
    assert_eq!(cluster.list_states(), [Warm]);
}

#[test]
fn unused_ipv6_address_of_a_host_name_is_not_a_missing_peer() {
    let mut cluster = Cluster::new(2);
    cluster.addresses.push("[::1]:2".parse().unwrap());
    cluster.start_node(1, false);
    cluster.start_node(2, false);
    cluster.assert_states_after(3, &[Warm, Warm]);
}

#[test]
fn survivor_stays_warm_through_a_stall() {
    for is_dropping_packets in [false, true] {
        let mut cluster = Cluster::start_new_fleet(3);
        cluster.nodes.retain(|&id, _| id == 1);
        cluster.assert_states_after(1, &[Warm]);
        cluster.is_dropping_packets = is_dropping_packets;
        cluster.stall_node(1);
        cluster.assert_states_after(1, &[Warm]);
    }
}

#[test]
fn survivor_is_warm_after_a_timeout_that_a_foreign_decision_restarts() {
    let mut cluster = Cluster::new(3);
    cluster.start_node(1, false);
    cluster.assert_states_after(COLD_TIMEOUT_SECONDS, &[Cold]);

    cluster
        .get_node(1)
        .fleet
        .record_foreign_decision(cluster.now().monotonic);
    cluster.assert_states_after(COLD_TIMEOUT_SECONDS - 1, &[Cold]);
    cluster.assert_states_after(1, &[Warm]);
}
