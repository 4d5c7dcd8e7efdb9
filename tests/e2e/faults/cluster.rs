//! The three-node cluster into which the fault tests inject their faults.

use std::net::SocketAddr;

use r_client::Builder;
use r_client::blocking::Client;
use r_harness::{DOMAIN, Fleet, NameServer, Node, NodeBuilder, generate_key, wait_until};
use r_wire::ServerId;

use super::reference_state::{self, ObservedState, read_node_state};
use crate::support::fleet::{connect_to_nodes, create_discovery_builder};

/// How nodes discover their peers.
#[derive(Clone, Copy)]
pub enum PeerDiscovery {
    /// From `--peer` flags.
    Static,
    /// From the SRV records of `--domain`.
    Dns,
}

impl PeerDiscovery {
    fn configure_node(
        self,
        builder: NodeBuilder,
        peers: &[SocketAddr],
        dns: &NameServer,
    ) -> NodeBuilder {
        let builder = builder.flag("--workers", 2).flag("--http", 0);
        match self {
            Self::Static => builder.peers(peers),
            Self::Dns => builder
                .peers(&[])
                .flag("--domain", DOMAIN)
                .env("RCLIENT_DNS_SERVER", dns.address()),
        }
    }
}

/// Three peers, and a name server that follows changes in membership.
pub struct TestCluster {
    /// The nodes. `fleet.dns` always lists the original three, like a stale DNS cache.
    pub fleet: Fleet,
    /// Lists the current nodes.
    current_dns: NameServer,
    discovery: PeerDiscovery,
}

impl TestCluster {
    /// Starts three empty peers.
    pub fn start(discovery: PeerDiscovery) -> Self {
        let current_dns = NameServer::start();
        let fleet = Fleet::start_with(&generate_key(), 3, |builder, addresses| {
            let servers: Vec<_> = (1..).map(ServerId).zip(addresses.iter().copied()).collect();
            current_dns.publish(&servers);
            discovery.configure_node(builder, addresses, &current_dns)
        });

        Self {
            fleet,
            current_dns,
            discovery,
        }
    }

    /// Starts three statically configured peers, and writes the reference state to them.
    pub fn start_with_reference_state() -> Self {
        let cluster = Self::start(PeerDiscovery::Static);
        cluster.write_reference_state();
        cluster
    }

    /// Starts an empty node at a new address. The other nodes' settings do not change, and DNS
    /// lists the new node only after it serves.
    pub fn add_node(&mut self, server_id: u64) {
        let builder = Node::builder(&self.fleet.key).flag("--server-id", server_id);
        let node = self
            .discovery
            .configure_node(builder, &self.fleet.addresses(), &self.current_dns)
            .start();

        self.fleet.nodes.push(node);
        self.fleet.nodes.sort_by_key(Node::server_id);
        self.current_dns.publish(&self.fleet.servers());
    }

    /// Terminates every node, and asserts that each exits successfully.
    pub fn stop_all_nodes(&mut self) {
        for node in &mut self.fleet.nodes {
            assert!(node.terminate().success());
        }
    }

    /// Returns a builder for a client that discovers the current nodes.
    pub fn create_client_builder(&self) -> Builder {
        create_discovery_builder(&self.fleet, self.current_dns.address())
    }

    /// Returns a builder for a client whose DNS records always list the original three nodes.
    pub fn create_stale_client_builder(&self) -> Builder {
        create_discovery_builder(&self.fleet, self.fleet.dns.address())
    }

    /// Builds a client of the current nodes.
    pub fn connect_client(&self) -> Client {
        self.create_client_builder().build_blocking().unwrap()
    }

    /// Builds a client of every node except the oldest.
    pub fn connect_to_younger_nodes(&self) -> Client {
        connect_to_nodes(&self.fleet.key, &self.fleet.addresses()[1..])
    }

    /// Returns the state in the first reply of the node at `index`.
    pub fn read_node_state(&self, index: usize) -> ObservedState {
        read_node_state(&self.fleet.key, self.fleet.nodes[index].address())
    }

    /// Writes the reference state, and waits until every node has it.
    pub fn write_reference_state(&self) {
        reference_state::write_reference_state(&self.connect_client());
        self.wait_for_state(&ObservedState::REFERENCE);
    }

    /// Waits until every node reports `expected`.
    #[track_caller]
    pub fn wait_for_state(&self, expected: &ObservedState) {
        for index in 0..self.fleet.nodes.len() {
            wait_until(&format!("node {index} to report {expected:?}"), || {
                self.read_node_state(index) == *expected
            });
        }
    }

    /// Asserts that each node's first reply has the reference state, and that the fleet then
    /// grants exactly the remaining tokens.
    #[track_caller]
    pub fn assert_reference_state_enforced(&self) {
        for index in 0..self.fleet.nodes.len() {
            assert_eq!(
                self.read_node_state(index),
                ObservedState::REFERENCE,
                "node {index}"
            );
        }
        reference_state::assert_reference_state_enforced(&self.connect_client());
    }
}
