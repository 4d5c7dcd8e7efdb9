//! Sends sample requests to the development fleet, and prints the results with the guide.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use r_client::discovery::Discovery;
use r_client::{Bucket, Client, Policy};
use r_wire::ApiKey;
use tokio::time::{sleep, timeout};

use super::fleet::DOMAIN;
use super::guide::format_guide;
use crate::node::Node;

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(30);
const DISCOVERY_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Exhausts a small bucket, so that the output shows both grants and a refusal.
pub async fn run_demo(key: &ApiKey, nodes: &[Node]) -> Result<()> {
    let dns_address = nodes[0].dns_addresses()[0];
    timeout(
        DISCOVERY_TIMEOUT,
        wait_for_srv_records(dns_address, nodes.len()),
    )
    .await
    .with_context(|| {
        format!("the nodes did not all appear in DNS within {DISCOVERY_TIMEOUT:?}")
    })??;

    // A machine that has just compiled this program may be too busy for the default 20 ms.
    let policy = Policy {
        unit: Duration::from_millis(500),
        ..Policy::default()
    };
    let client = Client::builder(key.clone())
        .domain(DOMAIN)
        .dns_server(dns_address)
        .policy(policy)
        .build()?;

    // The first call includes DNS discovery, so it is not timed.
    let bucket = Bucket::per_minute("login:alice", 3);
    client.peek(&bucket).await?;

    let mut timed_decisions = Vec::new();
    for _ in 0..=bucket.limit() {
        let started_at = Instant::now();
        let decision = client.check(&bucket).await?;
        timed_decisions.push((decision, started_at.elapsed()));
    }

    let guide = format_guide(key, nodes, &bucket, &timed_decisions)?;
    io::stdout().write_all(guide.as_bytes())?;
    Ok(())
}

/// Waits until the DNS server at `dns_address` lists `node_count` nodes.
async fn wait_for_srv_records(dns_address: SocketAddr, node_count: usize) -> Result<()> {
    let discovery = Discovery::from_domain(DOMAIN, Some(dns_address))?;
    loop {
        if let Ok(servers) = discovery.lookup_servers().await
            && servers.len() >= node_count
        {
            return Ok(());
        }
        sleep(DISCOVERY_POLL_INTERVAL).await;
    }
}
