//! A diagnostic SRV lookup, which reports every target instead of skipping the unusable ones.

use std::net::SocketAddr;

use r_wire::ServerId;
use tokio::task::JoinSet;

use super::error::LookupError;
use super::resolver::Resolver;
use super::target::{SrvName, Target};
use crate::server::MAX_SERVERS;

/// The target of one SRV record, and the result of resolving it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TargetDetails {
    /// The target's fully qualified host name, in ASCII.
    pub host: String,
    /// The server ID in the first label of `host`. Clients skip a target that has none.
    pub id: Option<ServerId>,
    /// Whether the first label is exactly `s-<ID>`. The official Rust client also skips a target
    /// whose ID has a leading zero.
    pub has_canonical_name: bool,
    /// The host's addresses with the record's port, sorted, or why there are none.
    pub addresses: Result<Vec<SocketAddr>, LookupError>,
}

impl Resolver {
    /// Looks up the SRV records of `name`, and resolves their targets concurrently.
    ///
    /// The result includes targets that are misnamed or do not resolve. It is sorted by ID, host
    /// and port, and has between 1 and [`MAX_SERVERS`] entries.
    ///
    /// # Errors
    ///
    /// [`LookupError::NoRecords`] if `name` has no SRV records, or [`LookupError::Failed`] if the
    /// SRV query fails.
    pub async fn inspect_srv_targets(
        &self,
        name: &SrvName,
    ) -> Result<Vec<TargetDetails>, LookupError> {
        let (targets, _) = self.lookup_srv_targets(name).await?;
        if targets.is_empty() {
            let name = name.to_string();
            return Err(LookupError::NoRecords { name });
        }

        let mut tasks = JoinSet::new();
        for (index, target) in targets.into_iter().take(MAX_SERVERS).enumerate() {
            let resolver = self.clone();
            tasks.spawn(async move { (index, inspect_target(&resolver, target).await) });
        }

        let mut results = tasks.join_all().await;
        results.sort_by_key(|&(index, _)| index);
        Ok(results.into_iter().map(|(_, details)| details).collect())
    }
}

async fn inspect_target(resolver: &Resolver, target: Target) -> TargetDetails {
    let host = target.host.to_ascii();
    let first_label = host.split('.').next().unwrap_or_default();
    let has_canonical_name = target
        .id
        .is_some_and(|id| first_label.eq_ignore_ascii_case(&id.to_dns_label()));

    let addresses = resolver.lookup_ips(target.host).await.map(|ips| {
        ips.into_iter()
            .map(|ip| SocketAddr::new(ip, target.port))
            .collect()
    });

    TargetDetails {
        host,
        id: target.id,
        has_canonical_name,
        addresses,
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;
    use std::net::{Ipv4Addr, Ipv6Addr};
    use std::time::Duration;

    use hickory_resolver::proto::op::ResponseCode;

    use super::*;
    use crate::discovery::mock_dns::{SRV_PORT, spawn_name_server};

    async fn inspect_fleet(name_server: SocketAddr) -> Result<Vec<TargetDetails>, LookupError> {
        let resolver = Resolver::new(Some(name_server), Duration::from_secs(30)).unwrap();
        let name = SrvName::from_domain("fleet.test.").unwrap();
        resolver.inspect_srv_targets(&name).await
    }

    #[tokio::test]
    async fn misnamed_and_unresolvable_targets_are_reported() {
        let name_server = spawn_name_server(|query| match query.name.to_ascii().as_str() {
            "s-2.test." => Some(ResponseCode::NXDomain),
            "s-03.test." => Some(ResponseCode::ServFail),
            _ => Some(ResponseCode::NoError),
        })
        .await;

        let targets = inspect_fleet(name_server).await.unwrap();

        let names: Vec<_> = targets
            .iter()
            .map(|target| (target.host.as_str(), target.id, target.has_canonical_name))
            .collect();
        let expected_names = [
            ("web.test.", None, false),
            ("s-1.test.", Some(ServerId(1)), true),
            ("s-2.test.", Some(ServerId(2)), true),
            ("s-03.test.", Some(ServerId(3)), false),
        ];
        assert_eq!(names, expected_names);

        let expected_addresses = vec![
            SocketAddr::from((Ipv4Addr::LOCALHOST, SRV_PORT)),
            SocketAddr::from((Ipv6Addr::LOCALHOST, SRV_PORT)),
        ];
        assert_eq!(targets[1].addresses, Ok(expected_addresses));
        assert_matches!(targets[2].addresses, Err(LookupError::NoRecords { .. }));
        assert_matches!(targets[3].addresses, Err(LookupError::Failed { .. }));
    }

    #[tokio::test]
    async fn missing_srv_records_are_distinguished_from_a_failed_query() {
        let empty_server = spawn_name_server(|_| Some(ResponseCode::NXDomain)).await;
        assert_eq!(
            inspect_fleet(empty_server).await.unwrap_err().to_string(),
            "_ratelimitly._udp.fleet.test.: no such DNS records"
        );

        let failing_server = spawn_name_server(|_| Some(ResponseCode::ServFail)).await;
        assert_matches!(
            inspect_fleet(failing_server).await,
            Err(LookupError::Failed { .. })
        );
    }
}
