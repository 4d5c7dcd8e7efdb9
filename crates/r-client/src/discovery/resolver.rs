//! DNS queries, sent to all configured name servers concurrently.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig, ResolverOpts};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::{Name, RData};
use hickory_resolver::system_conf::read_system_conf;
use tokio::task::JoinSet;

use super::error::LookupError;
use super::target::{SrvName, Target};

/// A DNS resolver that tolerates name servers that are down, refuse this host or lack the zone.
///
/// Each query goes to all name servers concurrently. The result is the first success or, if all
/// fail, the error of the name server that is listed first.
#[derive(Clone)]
pub struct Resolver {
    /// One hickory resolver for each name server. A single resolver for all of them would return
    /// the fastest response, even if that is a refusal and a slower name server has the records.
    name_servers: Vec<TokioResolver>,
}

impl Resolver {
    /// Creates a resolver that queries `dns_server`, or the system's name servers if that is
    /// `None`. Each query fails after `timeout`.
    ///
    /// # Errors
    ///
    /// [`LookupError::Settings`] if the system's DNS configuration cannot be loaded.
    pub fn new(dns_server: Option<SocketAddr>, timeout: Duration) -> Result<Self, LookupError> {
        let settings = match dns_server {
            Some(address) => Ok((build_resolver_config(&[address]), ResolverOpts::default())),
            None => read_system_conf(),
        };

        settings
            .and_then(|(config, options)| Self::from_config(&config, options, timeout))
            .map_err(|error| LookupError::Settings {
                cause: error.to_string(),
            })
    }

    pub(super) fn from_config(
        config: &ResolverConfig,
        mut options: ResolverOpts,
        timeout: Duration,
    ) -> Result<Self, NetError> {
        options.timeout = timeout;
        // No retry after a timeout, so that `timeout` bounds the whole query.
        options.attempts = 0;
        options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;

        let name_servers = config
            .name_servers
            .iter()
            .map(|name_server| {
                let mut config = config.clone();
                config.name_servers = vec![name_server.clone()];
                TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
                    .with_options(options.clone())
                    .build()
            })
            .collect::<Result<_, _>>()?;
        Ok(Self { name_servers })
    }

    /// Returns the IPv4 and IPv6 addresses of `host`, sorted.
    ///
    /// # Errors
    ///
    /// [`LookupError::NoRecords`] if `host` has no address, or [`LookupError::Failed`].
    pub async fn lookup_ips(&self, host: Name) -> Result<Vec<IpAddr>, LookupError> {
        let query_name = host.clone();
        let lookup = self
            .query_name_servers(
                |name_server| async move { name_server.lookup_ip(query_name).await },
            )
            .await
            .map_err(|error| LookupError::from_query_error(&host, &error))?;

        let mut ips: Vec<IpAddr> = lookup.iter().collect();
        ips.sort();
        Ok(ips)
    }

    /// Returns the sorted targets of all SRV records of `name`, and the records' expiry time.
    pub(super) async fn lookup_srv_targets(
        &self,
        name: &SrvName,
    ) -> Result<(Vec<Target>, Instant), LookupError> {
        let query_name = name.0.clone();
        let lookup = self
            .query_name_servers(
                |name_server| async move { name_server.srv_lookup(query_name).await },
            )
            .await
            .map_err(|error| LookupError::from_query_error(&name.0, &error))?;

        let mut targets: Vec<Target> = lookup
            .answers()
            .iter()
            .filter_map(|record| match &record.data {
                RData::SRV(srv) => Some(Target::from_srv_record(srv)),
                _ => None,
            })
            .collect();
        targets.sort();
        Ok((targets, lookup.valid_until()))
    }

    /// Runs `query` on every name server concurrently. Returns the first success, or else the error
    /// of the name server that is listed first.
    pub(super) async fn query_name_servers<T: Send + 'static, F>(
        &self,
        query: impl FnOnce(TokioResolver) -> F + Clone,
    ) -> Result<T, NetError>
    where
        F: Future<Output = Result<T, NetError>> + Send + 'static,
    {
        let mut tasks = JoinSet::new();
        for (index, name_server) in self.name_servers.iter().enumerate() {
            let future = query.clone()(name_server.clone());
            tasks.spawn(async move { (index, future.await) });
        }

        let mut primary_error = NetError::NoConnections;
        while let Some(Ok((index, result))) = tasks.join_next().await {
            match result {
                Ok(response) => return Ok(response),
                Err(error) if index == 0 => primary_error = error,
                Err(_) => {}
            }
        }
        Err(primary_error)
    }
}

/// Builds a configuration that queries the name servers at `addresses` over UDP and TCP.
pub(super) fn build_resolver_config(addresses: &[SocketAddr]) -> ResolverConfig {
    let name_servers = addresses
        .iter()
        .map(|address| {
            let mut name_server = NameServerConfig::udp_and_tcp(address.ip());
            for connection in &mut name_server.connections {
                connection.port = address.port();
            }
            name_server
        })
        .collect();
    ResolverConfig::from_name_servers(name_servers)
}

#[cfg(test)]
mod tests {
    use hickory_resolver::proto::op::ResponseCode;

    use super::*;
    use crate::discovery::mock_dns::spawn_name_server;

    #[tokio::test]
    async fn unresponsive_name_server_does_not_delay_the_search_list() {
        let unresponsive_server = spawn_name_server(|_| None).await;
        let working_server = spawn_name_server(|query| match query.name.num_labels() {
            1 => Some(ResponseCode::NoError),
            _ => Some(ResponseCode::NXDomain),
        })
        .await;

        let search_list = ["a.test.", "b.test."].map(|domain| Name::from_ascii(domain).unwrap());
        let name_servers =
            build_resolver_config(&[unresponsive_server, working_server]).name_servers;
        let config = ResolverConfig::from_parts(None, search_list.into(), name_servers);
        let query_timeout = Duration::from_hours(1);
        let resolver =
            Resolver::from_config(&config, ResolverOpts::default(), query_timeout).unwrap();

        let lookup = resolver.lookup_ips(Name::from_ascii("node").unwrap());
        let ips = tokio::time::timeout(Duration::from_secs(30), lookup).await;
        assert_eq!(ips.unwrap().unwrap().len(), 2);
    }
}
