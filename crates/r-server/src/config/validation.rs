//! Checks the ranges of settings and the dependencies between them.

use std::net::SocketAddr;
use std::num::NonZero;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use r_engine::Settings;

use super::node_config::{MAX_PEERS, NodeConfig};

const MAX_WORKERS: usize = 1024;
const MIN_CLOCK_TOLERANCE: Duration = Duration::from_millis(100);
/// A smaller `--max-memory` is assumed to be a number that lacks its unit.
const MIN_MEMORY_LIMIT: ByteSize = ByteSize::mib(8);
/// Likewise for `--max-log-size`.
const MIN_LOG_SIZE: ByteSize = ByteSize::mib(1);

/// Returns an error that names the flag of the first invalid setting.
pub fn validate_node_config(config: &NodeConfig) -> Result<()> {
    validate_peer_settings(config)?;
    validate_dns_settings(config)?;
    validate_ranges(config)
}

fn validate_peer_settings(config: &NodeConfig) -> Result<()> {
    ensure!(
        config.has_peers || (config.peers.is_empty() && config.domain.is_none()),
        "--peer and --domain need --fleet-secret FILE; `r-ctl secret new` generates a secret"
    );
    ensure!(
        config.peers.len() <= MAX_PEERS,
        "--peer has {} entries, but a node has at most {MAX_PEERS} peers",
        config.peers.len()
    );
    for peer in &config.peers {
        ensure!(
            peer.parse::<SocketAddr>().is_ok() || is_host_and_port(peer),
            "--peer {peer:?} is not IP:PORT or HOST:PORT"
        );
    }

    config.create_srv_discovery()?;
    Ok(())
}

fn is_host_and_port(text: &str) -> bool {
    text.rsplit_once(':').is_some_and(|(host, port)| {
        !host.is_empty() && !host.contains([':', ' ']) && port.parse::<NonZero<u16>>().is_ok()
    })
}

fn validate_dns_settings(config: &NodeConfig) -> Result<()> {
    if config.dns_listen.is_empty() {
        return Ok(());
    }
    config.parse_zone_origin()?;

    let published_addresses = config.get_published_addresses(&config.listen);
    ensure!(
        !published_addresses.is_empty(),
        "--dns-listen needs an address to publish for this node, but --listen is a wildcard; \
         set --publish IP"
    );

    let has_ipv4_address = published_addresses
        .iter()
        .any(|address| address.ip().to_canonical().is_ipv4());
    ensure!(
        config.dns_ipv6 || has_ipv4_address,
        "this node has only IPv6 addresses to publish; add --dns-ipv6"
    );
    Ok(())
}

fn validate_ranges(config: &NodeConfig) -> Result<()> {
    ensure!(
        (1..=MAX_WORKERS).contains(&config.workers_per_address),
        "--workers must be from 1 to {MAX_WORKERS}, not {}",
        config.workers_per_address
    );
    if let Some(tolerance) = config.clock_tolerance {
        ensure!(
            (MIN_CLOCK_TOLERANCE..=Settings::MAX_CLOCK_TOLERANCE).contains(&tolerance),
            "--clock-tolerance must be from {MIN_CLOCK_TOLERANCE:?} to {:?}, not {tolerance:?}",
            Settings::MAX_CLOCK_TOLERANCE
        );
    }
    if let Some(size) = config.max_memory {
        ensure!(
            size >= MIN_MEMORY_LIMIT,
            "--max-memory must be at least {MIN_MEMORY_LIMIT}, not {size}; write a unit, as in 2GiB"
        );
    }
    if let Some(size) = config.max_log_size {
        ensure!(
            size >= MIN_LOG_SIZE,
            "--max-log-size must be at least {MIN_LOG_SIZE}, not {size}; write a unit, as in 2GiB"
        );
    }
    Ok(())
}
