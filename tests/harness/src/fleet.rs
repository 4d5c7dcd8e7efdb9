//! Several nodes on loopback, with a name server that lists them.

use std::net::SocketAddr;

use r_client::{Builder, Client};
use r_wire::{ApiKey, ServerId};

use crate::address::find_free_address;
use crate::name_server::NameServer;
use crate::node::{Node, NodeBuilder};

/// Nodes that serve one key, and a name server that lists them under [`DOMAIN`](crate::DOMAIN).
pub struct Fleet {
    /// The key that every node serves.
    pub key: ApiKey,
    /// The nodes, oldest (lowest server ID) first.
    pub nodes: Vec<Node>,
    /// Lists the initial nodes. Changes to `nodes` do not update it.
    pub dns: NameServer,
}

impl Fleet {
    /// Starts three nodes with server IDs 1 to 3 that are not peers of each other.
    pub fn start(key: &ApiKey) -> Self {
        Self::start_with(key, 3, |builder, _| builder)
    }

    /// Starts `node_count` nodes with server IDs from 1, and waits until all of them serve.
    ///
    /// `configure` receives each node's builder and the addresses of all nodes.
    pub fn start_with(
        key: &ApiKey,
        node_count: usize,
        configure: impl Fn(NodeBuilder, &[SocketAddr]) -> NodeBuilder,
    ) -> Self {
        let addresses: Vec<_> = (0..node_count).map(|_| find_free_address()).collect();
        let mut nodes = Vec::new();
        for (&address, server_id) in addresses.iter().zip(1..) {
            let builder = Node::builder(key)
                .listen(&[address])
                .flag("--server-id", server_id);
            nodes.push(configure(builder, &addresses).spawn());
        }
        nodes.iter_mut().for_each(Node::wait_until_serving);

        let fleet = Self {
            key: key.clone(),
            nodes,
            dns: NameServer::start(),
        };
        fleet.dns.publish(&fleet.servers());
        fleet
    }

    /// Each node's server ID and address, oldest first.
    pub fn servers(&self) -> Vec<(ServerId, SocketAddr)> {
        self.nodes
            .iter()
            .map(|node| (node.server_id(), node.address()))
            .collect()
    }

    /// Each node's address, oldest first.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.nodes.iter().map(Node::address).collect()
    }

    /// Returns a builder for a client that has the address of every node and does not use DNS.
    pub fn client_builder(&self) -> Builder {
        Client::builder(self.key.clone()).servers(self.addresses())
    }
}
