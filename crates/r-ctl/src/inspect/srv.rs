//! Lookup of a fleet's SRV records, including those that clients skip.

use std::time::Duration;

use anyhow::Result;
use r_client::delivery::MAX_SERVERS;
use r_client::discovery::{
    LookupError, Resolver, SrvName, TargetDetails, read_dns_server_from_env,
};

use super::endpoint::{DnsProblem, Endpoint, EndpointList};

/// One A record and one AAAA record for each server.
const MAX_ENDPOINTS: usize = 2 * MAX_SERVERS;

/// Resolves every SRV target of `domain`. A failed lookup is returned as a [`DnsProblem`].
///
/// # Errors
///
/// Fails if `domain` or the resolver's configuration is invalid.
pub async fn lookup_endpoints(domain: &str, timeout: Duration) -> Result<EndpointList> {
    let srv_name = SrvName::from_domain(domain)?;
    let resolver = Resolver::new(read_dns_server_from_env()?, timeout)?;

    let mut list = EndpointList::default();
    match resolver.inspect_srv_targets(&srv_name).await {
        Ok(targets) => {
            for target in targets {
                add_target(&mut list, target)?;
            }
        }
        Err(LookupError::NoRecords { name }) => {
            list.dns_problems.push(DnsProblem::NoSrvRecords { name });
        }
        Err(LookupError::Failed { name, cause }) => {
            list.dns_problems
                .push(DnsProblem::LookupFailed { name, cause });
        }
        Err(error) => return Err(error.into()),
    }

    list.endpoints.truncate(MAX_ENDPOINTS);
    Ok(list)
}

/// Adds the addresses of `target`, and any problems with its records, to `list`.
fn add_target(list: &mut EndpointList, target: TargetDetails) -> Result<()> {
    if !target.has_canonical_name {
        list.dns_problems.push(DnsProblem::MisnamedTarget {
            target: target.host.clone(),
        });
    }

    match target.addresses {
        Ok(addresses) => {
            for address in addresses {
                list.endpoints.push(Endpoint {
                    srv_target: Some(target.host.clone()),
                    advertised_id: target.id,
                    address,
                });
            }
        }
        Err(LookupError::NoRecords { .. }) => {
            list.dns_problems.push(DnsProblem::TargetWithoutAddress {
                target: target.host,
            });
        }
        Err(LookupError::Failed { name, cause }) => {
            list.dns_problems
                .push(DnsProblem::LookupFailed { name, cause });
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
