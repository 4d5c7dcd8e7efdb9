//! Starts the nodes of the development fleet on loopback.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::Path;

use anyhow::Result;
use r_engine::TenantKey;
use r_wire::{ApiKey, ServerId};

use crate::config::{HttpAddress, NodeConfig};
use crate::credentials::{Credentials, FleetSecret, KeysFile};
use crate::node::Node;
use crate::udp::BoundSockets;

/// `.test` is reserved (RFC 6761), so no public DNS server has this domain.
pub const DOMAIN: &str = "fleet.test";

const NODE_COUNT: u64 = 3;
const ANY_LOOPBACK_PORT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0));

/// Starts the nodes, each with a state directory under `state_root`. The first is also the DNS
/// server for [`DOMAIN`]. Neither `key` nor the fleet secret is written to disk.
pub async fn start_nodes(key: &ApiKey, state_root: &Path) -> Result<Vec<Node>> {
    let mut fleet_secret = FleetSecret::default();
    getrandom::fill(&mut *fleet_secret)?;

    // Every port is bound first, because each node needs the addresses of the others.
    let configs: Vec<NodeConfig> = (1..=NODE_COUNT)
        .map(|server_id| build_node_config(server_id, state_root))
        .collect();
    let sockets_by_node: Vec<BoundSockets> = configs
        .iter()
        .map(BoundSockets::bind_for_clients)
        .collect::<Result<_>>()?;
    let peers: Vec<String> = sockets_by_node
        .iter()
        .map(|sockets| sockets.addresses[0].to_string())
        .collect();

    let mut nodes = Vec::new();
    for (mut config, sockets) in configs.into_iter().zip(sockets_by_node) {
        config.peers.clone_from(&peers);
        let credentials = Credentials {
            keys: KeysFile::from_key(TenantKey::new(key.clone(), Some("dev"))),
            fleet_secrets: Some(vec![fleet_secret.clone()]),
        };
        nodes.push(Node::start(&config, credentials, sockets).await?);
    }
    Ok(nodes)
}

fn build_node_config(server_id: u64, state_root: &Path) -> NodeConfig {
    let dns_listen = match server_id {
        1 => vec![ANY_LOOPBACK_PORT],
        _ => Vec::new(),
    };
    NodeConfig {
        listen: vec![ANY_LOOPBACK_PORT],
        state_dir: Some(state_root.join(server_id.to_string())),
        server_id: Some(ServerId(server_id)),
        workers_per_address: 1,
        has_peers: true,
        domain: Some(DOMAIN.into()),
        dns_listen,
        http: Some(HttpAddress(ANY_LOOPBACK_PORT)),
        ..NodeConfig::default()
    }
}
