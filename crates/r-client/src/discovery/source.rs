//! Produces the server list from its configured source, once or continuously.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::address_cache::{AddressCache, MAX_REFRESH_INTERVAL, QUERY_TIMEOUT};
use super::error::LookupError;
use super::resolver::Resolver;
use super::retention::ServerRetention;
use super::target::{SrvName, Target};
use crate::driver::DriverHandle;
use crate::error::ConfigError;
use crate::server::{MAX_SERVERS, Server};

/// The minimum delay between two refreshes, and the initial backoff after a failed one.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(250);

const MAX_RETRY_BACKOFF: Duration = Duration::from_secs(4);

const MAX_ADDRESSES_PER_SERVER: usize = 8;

/// Finds a fleet's servers, from SRV records or from a configured list.
#[derive(Clone, Debug)]
pub struct Discovery {
    source: ServerSource,
    /// The name server to query instead of the system's.
    dns_server: Option<SocketAddr>,
}

#[derive(Clone, Debug)]
enum ServerSource {
    SrvRecords(SrvName),
    /// A configured list, divided into literal addresses and host names that need resolving.
    List {
        addresses: Vec<SocketAddr>,
        hosts: Vec<Target>,
    },
}

impl Discovery {
    /// Uses the SRV records of `_ratelimitly._udp.<domain>`. Queries go to `dns_server`, or to the
    /// system's name servers if that is `None`.
    ///
    /// # Errors
    ///
    /// [`ConfigError::Domain`] if `domain` is not an ASCII DNS name.
    pub fn from_domain(domain: &str, dns_server: Option<SocketAddr>) -> Result<Self, ConfigError> {
        Ok(Self {
            source: ServerSource::SrvRecords(SrvName::from_domain(domain)?),
            dns_server,
        })
    }

    /// Uses a fixed list, in which each entry is a socket address or `host:port`.
    pub(crate) fn from_server_list(
        entries: &[String],
        dns_server: Option<SocketAddr>,
    ) -> Result<Self, ConfigError> {
        if entries.len() > MAX_SERVERS {
            return Err(ConfigError::TooManyServers);
        }

        let mut addresses = Vec::new();
        let mut hosts = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            match entry.trim().parse() {
                Ok(address) => addresses.push(address),
                Err(_) => hosts.push(Target::parse(entry).ok_or(ConfigError::Server(index + 1))?),
            }
        }

        Ok(Self {
            source: ServerSource::List { addresses, hosts },
            dns_server,
        })
    }

    /// Looks up the servers once. SRV targets that are not named `s-<ID>` or that do not resolve
    /// are skipped.
    ///
    /// # Errors
    ///
    /// Fails only if no server is found.
    pub async fn lookup_servers(&self) -> Result<Vec<Server>, LookupError> {
        let mut cache = AddressCache::default();
        let result = self.refresh_cache(&mut cache).await;
        let servers = self.build_servers(&cache);

        match result {
            Err(error) if servers.is_empty() => Err(error),
            _ => Ok(servers),
        }
    }

    /// Returns the servers if they are all literal addresses, which need no DNS lookup.
    pub(crate) fn get_static_servers(&self) -> Option<Vec<Server>> {
        matches!(&self.source, ServerSource::List { hosts, .. } if hosts.is_empty())
            .then(|| self.build_servers(&AddressCache::default()))
    }

    /// Updates the driver's server list whenever the DNS records expire, and never returns. After a
    /// failure it keeps the last known servers, and retries with exponential backoff.
    pub(crate) async fn run_refresh_loop(self, driver: Arc<DriverHandle>) {
        let mut cache = AddressCache::default();
        let mut retention = ServerRetention::default();
        let mut backoff = MIN_REFRESH_INTERVAL;

        loop {
            let result = self.refresh_cache(&mut cache).await;
            let listed_servers = self.build_servers(&cache);
            let server_stats = driver.collect_stats().servers;
            driver.set_servers(&retention.merge_servers(
                listed_servers,
                &server_stats,
                driver.now(),
            ));
            driver.set_discovery_error(result.as_ref().err().map(ToString::to_string));

            let delay = match result {
                Ok(expires_at) => {
                    backoff = MIN_REFRESH_INTERVAL;
                    expires_at.saturating_duration_since(Instant::now())
                }
                Err(error) => {
                    let is_first_failure = backoff == MIN_REFRESH_INTERVAL;
                    if is_first_failure {
                        tracing::warn!(%error, "DNS discovery of the rate limit servers failed");
                    }
                    let delay = backoff;
                    backoff = (backoff * 2).min(MAX_RETRY_BACKOFF);
                    delay
                }
            };
            tokio::time::sleep(delay.clamp(MIN_REFRESH_INTERVAL, MAX_REFRESH_INTERVAL)).await;
        }
    }

    /// Updates `cache` with every lookup that succeeds, even if others fail. Returns the earliest
    /// expiry time of the records.
    async fn refresh_cache(&self, cache: &mut AddressCache) -> Result<Instant, LookupError> {
        // A new resolver rereads the system's configuration, and has no cached negative responses.
        let resolver = Resolver::new(self.dns_server, QUERY_TIMEOUT)?;

        let (targets, targets_expire_at) = match &self.source {
            ServerSource::SrvRecords(name) => lookup_server_targets(&resolver, name).await?,
            ServerSource::List { hosts, .. } => {
                (hosts.clone(), Instant::now() + MAX_REFRESH_INTERVAL)
            }
        };
        let addresses_expire_at = cache.resolve_targets(&resolver, targets).await?;
        Ok(targets_expire_at.min(addresses_expire_at))
    }

    /// Combines the literal addresses and the resolved targets in `cache` into a server list.
    fn build_servers(&self, cache: &AddressCache) -> Vec<Server> {
        let mut servers: Vec<Server> = match &self.source {
            ServerSource::SrvRecords(_) => Vec::new(),
            ServerSource::List { addresses, .. } => {
                addresses.iter().copied().map(Server::from).collect()
            }
        };

        // The entries are sorted by ID, so targets that belong to one server are adjacent.
        for (target, addresses) in cache.entries() {
            if target.id.is_none() {
                servers.extend(addresses.iter().copied().map(Server::from));
            } else if let Some(server) = servers.last_mut().filter(|last| last.id == target.id) {
                server.addresses.extend(addresses);
            } else {
                servers.push(Server {
                    id: target.id,
                    addresses: addresses.clone(),
                });
            }
        }

        for server in &mut servers {
            server.addresses.truncate(MAX_ADDRESSES_PER_SERVER);
        }
        servers
    }
}

/// Returns the oldest `MAX_SERVERS` targets of `name` that have a server ID, and their expiry time.
async fn lookup_server_targets(
    resolver: &Resolver,
    name: &SrvName,
) -> Result<(Vec<Target>, Instant), LookupError> {
    let (mut targets, expires_at) = resolver.lookup_srv_targets(name).await?;
    targets.retain(|target| target.id.is_some());
    targets.truncate(MAX_SERVERS);

    if targets.is_empty() {
        let name = name.to_string();
        return Err(LookupError::NoValidTarget { name });
    }
    Ok((targets, expires_at))
}
