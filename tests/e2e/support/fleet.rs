//! Starts common fleet configurations, and connects clients and commands to them.

use std::cell::Cell;
use std::net::SocketAddr;
use std::process::Command;

use r_client::blocking::Client;
use r_harness::{
    DOMAIN, Fleet, NodeBuilder, POLICY_UNIT, create_command, create_relaxed_policy,
    find_free_address, generate_key,
};
use r_wire::ApiKey;

/// Starts a fleet of one node that has no peers.
pub fn start_single_node_fleet(key: &ApiKey) -> Fleet {
    Fleet::start_with(key, 1, |builder, _| builder)
}

/// Starts three peers that serve HTTP.
pub fn start_peer_fleet() -> Fleet {
    start_http_fleet(3, NodeBuilder::peers)
}

/// Starts `node_count` nodes that serve HTTP on the same port of their own IP addresses, as nodes
/// on separate hosts do. `configure` receives each node's builder and the addresses of all nodes.
pub fn start_http_fleet(
    node_count: usize,
    configure: impl Fn(NodeBuilder, &[SocketAddr]) -> NodeBuilder,
) -> Fleet {
    let http_port = find_free_address().port();
    let next_index = Cell::new(0);

    Fleet::start_with(&generate_key(), node_count, |builder, addresses| {
        let index = next_index.replace(next_index.get() + 1);
        let http_address = SocketAddr::new(addresses[index].ip(), http_port);
        configure(builder.flag("--http", http_address), addresses)
    })
}

/// Builds a client that sends only to `addresses`, without DNS discovery.
pub fn connect_to_nodes(key: &ApiKey, addresses: &[SocketAddr]) -> Client {
    r_client::Client::builder(key.clone())
        .servers(addresses)
        .policy(create_relaxed_policy())
        .build_blocking()
        .unwrap()
}

/// Returns a builder for a client that discovers `fleet` through the name server at `dns_server`.
pub fn create_discovery_builder(fleet: &Fleet, dns_server: SocketAddr) -> r_client::Builder {
    r_client::Client::builder(fleet.key.clone())
        .domain(DOMAIN)
        .dns_server(dns_server)
        .policy(create_relaxed_policy())
}

/// Sets the environment variables with which a client program discovers and calls `fleet`.
pub fn set_fleet_env(command: &mut Command, fleet: &Fleet) {
    command
        .env("RATELIMITLY_AUTH_KEY", &*fleet.key.reveal())
        .env("RATELIMITLY_TENANT", DOMAIN)
        .env("RCLIENT_DNS_SERVER", fleet.dns.address().to_string());
}

/// Returns a command that runs `program` as a client of `fleet`.
pub fn create_client_command(fleet: &Fleet, program: &str) -> Command {
    let mut command = create_command(program);
    set_fleet_env(&mut command, fleet);
    command
}

/// Formats [`POLICY_UNIT`] as the value of a `--unit` flag.
pub fn format_policy_unit() -> String {
    format!("{POLICY_UNIT:?}")
}
