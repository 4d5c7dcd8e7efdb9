//! The checks that every node has the same keys, under the same tenants.

use std::collections::{BTreeMap, BTreeSet};

use r_service::status::NodeStatus;
use r_wire::KeyId;

use super::finding::{Cause, Finding};
use crate::inspect::Endpoint;

/// A finding names at most this many keys, and counts the rest.
const MAX_NAMED_KEYS: usize = 5;

/// The indexes of the nodes that have one key, by the tenant under which they have it.
type NodesByTenant<'a> = BTreeMap<&'a str, BTreeSet<usize>>;

/// Compares the keys of `nodes`. The single-node checks report a node that lacks `probe_key_id`.
pub fn check_keys(nodes: &[(&Endpoint, &NodeStatus)], probe_key_id: KeyId) -> Vec<Finding> {
    let mut keys = BTreeMap::<&str, NodesByTenant<'_>>::new();
    for (node_index, (_, status)) in nodes.iter().enumerate() {
        for tenant in &status.tenants {
            let tenant_name = tenant.stored_name.as_ref().unwrap_or(&tenant.name);
            for key_id in &tenant.key_ids {
                let nodes_by_tenant = keys.entry(key_id).or_default();
                let node_indexes = nodes_by_tenant.entry(tenant_name).or_default();
                node_indexes.insert(node_index);
            }
        }
    }

    let endpoints: Vec<&Endpoint> = nodes.iter().map(|&(endpoint, _)| endpoint).collect();
    let mut findings = Vec::new();
    findings.extend(check_tenants(&keys, &endpoints));
    keys.remove(probe_key_id.to_string().as_str());
    findings.extend(check_missing_keys(&keys, &endpoints));
    findings
}

/// Reports the keys that have different tenants on different nodes.
fn check_tenants(
    keys: &BTreeMap<&str, NodesByTenant<'_>>,
    endpoints: &[&Endpoint],
) -> Option<Finding> {
    let descriptions: Vec<String> = keys
        .iter()
        .filter(|(_, nodes_by_tenant)| nodes_by_tenant.len() > 1)
        .map(|(key_id, nodes_by_tenant)| {
            let tenants: Vec<String> = nodes_by_tenant
                .iter()
                .map(|(tenant, node_indexes)| {
                    let names: Vec<String> = node_indexes
                        .iter()
                        .map(|&index| endpoints[index].to_string())
                        .collect();
                    format!("tenant {tenant:?} on {}", names.join(" and "))
                })
                .collect();
            format!(
                "key {} has {}",
                key_id.escape_debug(),
                tenants.join(", but ")
            )
        })
        .collect();

    let text = join_first_items(&descriptions, "; ")?;
    Some(Finding::fault(Cause::TenantsDiffer, text))
}

/// Warns of each node that lacks keys that another node has.
fn check_missing_keys(
    keys: &BTreeMap<&str, NodesByTenant<'_>>,
    endpoints: &[&Endpoint],
) -> Vec<Finding> {
    let check_node = |(node_index, endpoint): (usize, &&Endpoint)| {
        let missing_key_ids: Vec<String> = keys
            .iter()
            .filter(|(_, nodes_by_tenant)| {
                !nodes_by_tenant
                    .values()
                    .any(|node_indexes| node_indexes.contains(&node_index))
            })
            .map(|(key_id, _)| key_id.escape_debug().to_string())
            .collect();

        let key_ids = join_first_items(&missing_key_ids, ", ")?;
        let text = format!("{endpoint} lacks keys that another node has: {key_ids}");
        Some(Finding::warning(Cause::KeySetsDiffer, text))
    };
    endpoints
        .iter()
        .enumerate()
        .filter_map(check_node)
        .collect()
}

/// Joins up to `MAX_NAMED_KEYS` of `items`, and counts the rest. Returns `None` if there are none.
fn join_first_items(items: &[String], separator: &str) -> Option<String> {
    let (named, omitted) = items.split_at(items.len().min(MAX_NAMED_KEYS));
    let mut text = named.join(separator);
    if !omitted.is_empty() {
        text += &format!("{separator}and {} more", omitted.len());
    }
    (!items.is_empty()).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_list_is_truncated_with_a_count() {
        let items: Vec<String> = (1..=7).map(|number| number.to_string()).collect();
        let join_items = |count| join_first_items(&items[..count], ", ");

        assert_eq!(join_items(0), None);
        assert_eq!(join_items(5).unwrap(), "1, 2, 3, 4, 5");
        assert_eq!(join_items(7).unwrap(), "1, 2, 3, 4, 5, and 2 more");
    }
}
