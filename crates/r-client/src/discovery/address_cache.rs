//! The last known addresses of each target, which survive DNS failures.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use hickory_resolver::TokioResolver;
use hickory_resolver::net::NetError;
use hickory_resolver::proto::rr::RecordType;
use tokio::task::JoinSet;

use super::error::LookupError;
use super::resolver::Resolver;
use super::target::Target;

/// The maximum time for which DNS records are used before they are looked up again.
pub(super) const MAX_REFRESH_INTERVAL: Duration = Duration::from_mins(1);

/// The timeout of one DNS query, within which it is transmitted up to three times.
///
/// Some firewalls drop AAAA queries. Such a query must time out while the client's first calls are
/// still in the send queue, where they wait for 2 s by default.
pub(super) const QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// The addresses that each target had when it last resolved.
#[derive(Default)]
pub(super) struct AddressCache {
    /// Sorted by target. No entry has an empty address list.
    entries: Vec<(Target, Vec<SocketAddr>)>,
}

impl AddressCache {
    pub fn entries(&self) -> &[(Target, Vec<SocketAddr>)] {
        &self.entries
    }

    /// Resolves `targets` concurrently and replaces the cache's entries with them. Returns the
    /// earliest expiry time of their records, or the first error.
    ///
    /// A target that fails to resolve keeps its cached addresses. If no target has any address, the
    /// cache is left unchanged.
    pub async fn resolve_targets(
        &mut self,
        resolver: &Resolver,
        targets: Vec<Target>,
    ) -> Result<Instant, LookupError> {
        let mut tasks = JoinSet::new();
        for target in targets {
            let resolver = resolver.clone();
            let cached_addresses = self.get_addresses(&target).to_vec();
            tasks.spawn(async move {
                let result = resolver
                    .query_name_servers(|name_server| {
                        resolve_target(name_server, target.clone(), cached_addresses.clone())
                    })
                    .await;
                (target, result)
            });
        }

        let mut new_entries = Vec::new();
        let mut earliest_expiry = Instant::now() + MAX_REFRESH_INTERVAL;
        let mut first_error = None;
        while let Some(Ok((target, result))) = tasks.join_next().await {
            let addresses = match result {
                Ok((addresses, expires_at)) => {
                    earliest_expiry = earliest_expiry.min(expires_at);
                    addresses
                }
                Err(error) => {
                    first_error.get_or_insert(LookupError::from_query_error(&target.host, &error));
                    self.get_addresses(&target).to_vec()
                }
            };
            if !addresses.is_empty() {
                new_entries.push((target, addresses));
            }
        }

        if !new_entries.is_empty() {
            new_entries.sort();
            self.entries = new_entries;
        }
        first_error.map_or(Ok(earliest_expiry), Err)
    }

    fn get_addresses(&self, target: &Target) -> &[SocketAddr] {
        self.entries
            .iter()
            .find(|(cached_target, _)| cached_target == target)
            .map_or(&[], |(_, addresses)| addresses)
    }
}

/// Resolves `target` with one name server. Returns its sorted addresses and their expiry time.
async fn resolve_target(
    name_server: TokioResolver,
    target: Target,
    cached_addresses: Vec<SocketAddr>,
) -> Result<(Vec<SocketAddr>, Instant), NetError> {
    let lookup = name_server.lookup_ip(target.host).await?;

    // `lookup_ip` succeeds if either the A or the AAAA query does. If a cached IP version is
    // missing, it is queried again: only a negative response, not a failure, may remove its
    // addresses.
    let missing_address = cached_addresses
        .iter()
        .find(|cached| lookup.iter().all(|ip| ip.is_ipv4() != cached.is_ipv4()));
    if let Some(missing_address) = missing_address {
        let record_type = match missing_address.ip() {
            IpAddr::V4(_) => RecordType::A,
            IpAddr::V6(_) => RecordType::AAAA,
        };
        match name_server
            .lookup(lookup.query().name.clone(), record_type)
            .await
        {
            Err(error) if error.is_no_records_found() => {}
            Err(error) => return Err(error),
            // The records exist after all. An immediate expiry makes the next refresh fetch them.
            Ok(_) => return Ok((cached_addresses, Instant::now())),
        }
    }

    let mut addresses: Vec<SocketAddr> = lookup
        .iter()
        .map(|ip| SocketAddr::new(ip, target.port))
        .collect();
    addresses.sort();
    Ok((addresses, lookup.valid_until()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU8, Ordering};

    use hickory_resolver::config::ResolverOpts;
    use hickory_resolver::proto::op::ResponseCode;

    use super::*;
    use crate::discovery::mock_dns::spawn_name_server;
    use crate::discovery::resolver::build_resolver_config;

    /// Resolves one host into `cache`. Returns whether that succeeded, and the number of addresses
    /// that the host has afterwards.
    async fn resolve_host(name_servers: &[SocketAddr], cache: &mut AddressCache) -> (bool, usize) {
        let config = build_resolver_config(name_servers);
        let resolver =
            Resolver::from_config(&config, ResolverOpts::default(), QUERY_TIMEOUT).unwrap();
        let target = Target::parse("node.test.:1").unwrap();

        let result = cache.resolve_targets(&resolver, vec![target.clone()]).await;
        (result.is_ok(), cache.get_addresses(&target).len())
    }

    #[tokio::test]
    async fn only_a_negative_response_removes_the_addresses_of_one_ip_version() {
        let mut cache = AddressCache::default();
        for (ipv4_code, expected) in [
            (ResponseCode::NoError, (true, 2)),
            (ResponseCode::ServFail, (false, 2)),
            (ResponseCode::NXDomain, (true, 1)),
        ] {
            let server_without_zone = spawn_name_server(|_| Some(ResponseCode::NXDomain)).await;
            let server_with_zone = spawn_name_server(move |query| match query.query_type {
                RecordType::A => Some(ipv4_code),
                _ => Some(ResponseCode::NoError),
            })
            .await;

            let name_servers = [server_without_zone, server_with_zone];
            assert_eq!(resolve_host(&name_servers, &mut cache).await, expected);
        }
    }

    #[tokio::test]
    async fn fast_error_response_does_not_override_a_slower_success() {
        for error_code in [
            ResponseCode::NXDomain,
            ResponseCode::Refused,
            ResponseCode::FormErr,
        ] {
            let fast_server = spawn_name_server(move |_| Some(error_code)).await;
            // It drops the first A and AAAA queries, and responds to their retransmissions.
            let mut query_count = 0;
            let slow_server = spawn_name_server(move |_| {
                query_count += 1;
                (query_count > 2).then_some(ResponseCode::NoError)
            })
            .await;

            let result =
                resolve_host(&[fast_server, slow_server], &mut AddressCache::default()).await;
            assert_eq!(result, (true, 2), "{error_code}");
        }
    }

    #[tokio::test]
    async fn dropped_query_is_not_retried_after_its_timeout() {
        let dropped_count = Arc::new(AtomicU8::new(0));
        let server_dropped_count = dropped_count.clone();
        let name_server = spawn_name_server(move |query| {
            if query.query_type == RecordType::AAAA {
                server_dropped_count.fetch_add(1, Ordering::Relaxed);
            }
            (query.query_type == RecordType::A).then_some(ResponseCode::NoError)
        })
        .await;

        let result = resolve_host(&[name_server], &mut AddressCache::default()).await;
        assert_eq!(result, (true, 1));

        let dropped_count = dropped_count.load(Ordering::Relaxed);
        assert!(
            (1..=3).contains(&dropped_count),
            "{dropped_count} AAAA queries"
        );
    }
}
