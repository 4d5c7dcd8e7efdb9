//! Resolves the configured peers to addresses, periodically.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use r_client::discovery::Discovery;
use r_fleet::Fleet;
use tokio::sync::mpsc;
use tracing::warn;

use super::membership::AddressReport;
use crate::config::NodeConfig;

/// The interval doubles after each lookup. It starts short so that nodes that start together find
/// each other quickly.
const INITIAL_LOOKUP_INTERVAL: Duration = Duration::from_millis(125);
const MAX_LOOKUP_INTERVAL: Duration = Duration::from_secs(4);

/// The configured source of peer addresses.
pub enum PeerSource {
    /// The values of `--peer`, each `IP:PORT` or `HOST:PORT`.
    List(Vec<String>),
    /// The SRV records of `--domain`.
    Srv {
        discovery: Discovery,
        /// Whether this node's own name server may respond. It omits peers that it has never reached.
        has_own_zone: bool,
    },
}

/// The result of one lookup. It can have both addresses and an error.
#[derive(Default)]
struct LookupResult {
    addresses: Vec<SocketAddr>,
    last_error: Option<String>,
}

impl PeerSource {
    pub fn from_config(config: &NodeConfig) -> Result<Self> {
        Ok(match config.create_srv_discovery()? {
            Some(discovery) => Self::Srv {
                discovery,
                has_own_zone: !config.dns_listen.is_empty(),
            },
            None => Self::List(config.peers.clone()),
        })
    }

    /// Whether some peers are known only by name.
    pub fn needs_lookup(&self) -> bool {
        match self {
            Self::List(entries) => self.get_literal_addresses().len() < entries.len(),
            Self::Srv { .. } => true,
        }
    }

    /// Returns the peers that are given as `IP:PORT`.
    pub fn get_literal_addresses(&self) -> Vec<SocketAddr> {
        match self {
            Self::List(entries) => entries
                .iter()
                .filter_map(|entry| entry.parse().ok())
                .collect(),
            Self::Srv { .. } => Vec::new(),
        }
    }

    /// Sends the result of each lookup to `address_sender`, until the receiver is dropped, and tells
    /// `fleet` whether it failed.
    ///
    /// Literal addresses are sent each time too, because membership removes an unreachable peer
    /// that is no longer listed.
    pub async fn run_lookup_loop(
        self,
        address_sender: mpsc::Sender<AddressReport>,
        fleet: Arc<Fleet>,
    ) {
        if matches!(&self, Self::List(entries) if entries.is_empty()) {
            return;
        }

        let has_own_zone = matches!(
            self,
            Self::Srv {
                has_own_zone: true,
                ..
            }
        );
        let mut interval = INITIAL_LOOKUP_INTERVAL;
        let mut was_failing = false;
        loop {
            let result = self.lookup_addresses().await;
            let has_failed = result.last_error.is_some();

            // Early errors are not logged, because a new fleet's records may not exist yet.
            let error = result
                .last_error
                .filter(|_| interval == MAX_LOOKUP_INTERVAL);
            if !was_failing && let Some(error) = &error {
                warn!(%error, "cannot resolve peer addresses");
            }
            was_failing = error.is_some();

            if !result.addresses.is_empty() {
                let report = AddressReport::Lookup {
                    addresses: result.addresses,
                    is_exhaustive: !has_failed && !has_own_zone,
                };
                if address_sender.send(report).await.is_err() {
                    return;
                }
            }

            // The fleet must have the addresses before it stops counting them as unresolved. The
            // whole capacity is free once membership has received them.
            drop(
                address_sender
                    .reserve_many(address_sender.max_capacity())
                    .await,
            );
            fleet.set_has_unresolved_peers(has_failed);

            tokio::time::sleep(interval).await;
            interval = (interval * 2).min(MAX_LOOKUP_INTERVAL);
        }
    }

    async fn lookup_addresses(&self) -> LookupResult {
        let mut result = LookupResult::default();
        match self {
            Self::List(entries) => {
                for entry in entries {
                    match tokio::net::lookup_host(entry).await {
                        Ok(addresses) => result.addresses.extend(addresses),
                        Err(error) => result.last_error = Some(format!("{entry}: {error}")),
                    }
                }
            }
            Self::Srv { discovery, .. } => match discovery.lookup_servers().await {
                Ok(servers) => {
                    let addresses = servers.iter().filter_map(|server| server.addresses.first());
                    result.addresses.extend(addresses);
                }
                Err(error) => result.last_error = Some(error.to_string()),
            },
        }
        result
    }
}
