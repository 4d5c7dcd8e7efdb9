//! The checks that compare the observations of several nodes, and the findings for DNS problems.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use r_service::status::{NodeState, NodeStatus, PeerStatus};
use r_wire::KeyId;

use super::finding::{Cause, Finding};
use super::key_checks::check_keys;
use super::node_checks::check_node;
use super::observation::Observation;
use crate::inspect::{DnsProblem, Endpoint, find_unlisted_peers, iter_current_peers};
use crate::output::format_state;

pub fn convert_dns_problem(problem: &DnsProblem) -> Finding {
    let cause = match problem {
        DnsProblem::NoSrvRecords { .. } => Cause::NoSrvRecords,
        DnsProblem::LookupFailed { .. } => Cause::DnsFailure,
        DnsProblem::MisnamedTarget { .. } => Cause::MisnamedTarget,
        DnsProblem::TargetWithoutAddress { .. } => Cause::TargetWithoutAddress,
    };
    Finding::fault(cause, problem.to_string())
}

/// Runs the single-node checks on each observation, then the checks across nodes.
pub fn check_fleet(observations: &[Observation], key_id: KeyId, unit: Duration) -> Vec<Finding> {
    let mut findings = observations
        .iter()
        .flat_map(|observation| check_node(observation, key_id, unit))
        .collect();
    merge_unknown_key_findings(&mut findings, observations, key_id);

    findings.extend(check_duplicate_ids(observations));
    findings.extend(check_keys(&list_distinct_nodes(observations), key_id));
    findings.extend(check_peer_links(observations));
    findings.extend(check_unlisted_peers(observations));
    findings.extend(check_versions(observations));
    findings
}

/// If every node that is up rejects the key, replaces their findings with one for the fleet.
fn merge_unknown_key_findings(
    findings: &mut Vec<Finding>,
    observations: &[Observation],
    key_id: KeyId,
) {
    let unknown_key_count = count_by_cause(findings, Cause::KeyUnknownToNode);
    let down_count = count_by_cause(findings, Cause::NodeDown);
    if unknown_key_count == 0 || unknown_key_count + down_count != observations.len() {
        return;
    }

    let text = format!("no node knows key {key_id}");
    findings.retain(|finding| finding.cause != Cause::KeyUnknownToNode);
    findings.push(Finding::fault(Cause::KeyUnknownToFleet, text));
}

fn count_by_cause(findings: &[Finding], cause: Cause) -> usize {
    findings
        .iter()
        .filter(|finding| finding.cause == cause)
        .count()
}

/// Returns each node whose status is available. A process that was reached at several endpoints has
/// the same `incarnation` at each, and is returned once.
fn list_distinct_nodes(observations: &[Observation]) -> Vec<(&Endpoint, &NodeStatus)> {
    let mut seen_incarnations = BTreeSet::new();
    observations
        .iter()
        .filter_map(|observation| Some((&observation.endpoint, observation.status()?)))
        .filter(|(_, status)| seen_incarnations.insert(&status.incarnation))
        .collect()
}

fn check_duplicate_ids(observations: &[Observation]) -> Vec<Finding> {
    let mut endpoints_by_id = BTreeMap::<u64, Vec<String>>::new();
    for (endpoint, status) in list_distinct_nodes(observations) {
        endpoints_by_id
            .entry(status.server_id)
            .or_default()
            .push(endpoint.to_string());
    }

    endpoints_by_id
        .into_iter()
        .filter(|(_, endpoints)| endpoints.len() > 1)
        .map(|(id, endpoints)| {
            let text = format!(
                "{} are different nodes with the same ID {id}, so clients cannot distinguish \
                 their replies",
                endpoints.join(" and ")
            );
            Finding::fault(Cause::DuplicateId, text)
        })
        .collect()
}

/// Reports each node that has no peers, and each pair of nodes that cannot synchronize.
fn check_peer_links(observations: &[Observation]) -> Vec<Finding> {
    let server_ids: BTreeSet<_> = observations
        .iter()
        .filter_map(Observation::server_id)
        .collect();
    let mut findings = Vec::new();
    let mut reported_pairs = BTreeSet::new();

    for (endpoint, status) in list_distinct_nodes(observations) {
        if status.peers.is_empty() && server_ids.len() > 1 {
            let text = format!(
                "{endpoint} has no peers, so it cannot recover the requests that it misses"
            );
            findings.push(Finding::fault(Cause::NoPeers, text));
        }

        for peer in iter_current_peers(status) {
            let peer_observation = observations
                .iter()
                .find(|other| other.endpoint.matches_peer(other.status(), peer));
            let Some(finding) = check_peer_link(endpoint, status, peer, peer_observation) else {
                continue;
            };

            // Both nodes usually see the same problem, so report each unordered pair once.
            let peer_address =
                peer_observation.map_or(peer.address, |other| other.endpoint.address);
            let mut pair = [endpoint.address, peer_address];
            pair.sort();
            if reported_pairs.insert(pair) {
                findings.push(finding);
            }
        }
    }
    findings
}

/// Checks the link from the node at `endpoint` to its `peer`. `peer_observation` is the direct
/// observation of that peer, if it is one of the probed endpoints.
fn check_peer_link(
    endpoint: &Endpoint,
    status: &NodeStatus,
    peer: &PeerStatus,
    peer_observation: Option<&Observation>,
) -> Option<Finding> {
    let peer_name = match peer_observation {
        Some(observation) => observation.endpoint.to_string(),
        None => peer.address.to_string(),
    };
    let protocol = status.peer_protocol;
    let peer_protocol = peer_observation
        .and_then(Observation::status)
        .map(|peer_status| peer_status.peer_protocol);
    let is_peer_up = peer_observation.and_then(Observation::server_id).is_some();

    let (cause, text) = match (peer.state, peer_protocol) {
        (NodeState::Rejected, Some(peer_protocol)) if peer_protocol != protocol => (
            Cause::ProtocolsDiffer,
            format!(
                "{endpoint} uses peer protocol {protocol} and {peer_name} uses {peer_protocol}, \
                 so they do not synchronize"
            ),
        ),
        (NodeState::Rejected, Some(_)) => (
            Cause::SecretsDiffer,
            format!(
                "{endpoint} and {peer_name} have different fleet secrets, so they do not \
                 synchronize"
            ),
        ),
        (NodeState::Rejected, None) => (
            Cause::SecretsDiffer,
            format!(
                "{endpoint} and {peer_name} have different fleet secrets or releases; their logs \
                 show which"
            ),
        ),
        // A peer that is down is reported separately, as `NodeDown`.
        (NodeState::Unreachable, _) if is_peer_up => (
            Cause::PeerUnreachable,
            format!(
                "{endpoint} cannot reach {peer_name} at TCP {}, although both are up",
                peer.address
            ),
        ),
        _ => return None,
    };
    Some(Finding::fault(cause, text))
}

/// Warns of each peer that the nodes know of but DNS omits.
fn check_unlisted_peers(observations: &[Observation]) -> Vec<Finding> {
    let listed: Vec<_> = observations
        .iter()
        .map(|observation| (&observation.endpoint, observation.status()))
        .collect();

    let mut findings = Vec::new();
    for PeerStatus { address, state, .. } in find_unlisted_peers(&listed) {
        match state {
            NodeState::Unreachable => {
                let text = format!(
                    "the peer at {address} is down or unreachable, and DNS omits it; nodes remove \
                     a peer one hour after it leaves"
                );
                findings.push(Finding::warning(Cause::NodeDown, text));
            }
            NodeState::Loading | NodeState::CatchingUp | NodeState::Serving => {
                let state = format_state(*state);
                let text = format!("the node at {address} is {state}, but DNS omits it");
                findings.push(Finding::warning(Cause::NotInDns, text));
            }
            // `check_peer_links` reports it.
            NodeState::Rejected => {}
        }
    }
    findings
}

/// Warns if the nodes run different releases.
fn check_versions(observations: &[Observation]) -> Option<Finding> {
    let nodes = list_distinct_nodes(observations);
    let versions: BTreeSet<_> = nodes.iter().map(|(_, status)| &status.version).collect();
    if versions.len() <= 1 {
        return None;
    }

    let descriptions: Vec<_> = nodes
        .iter()
        .map(|(endpoint, status)| format!("{endpoint} runs {}", status.version.escape_debug()))
        .collect();
    Some(Finding::warning(
        Cause::ReleasesDiffer,
        descriptions.join("; "),
    ))
}
