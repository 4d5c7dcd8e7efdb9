//! Converts the statistics of the engine and the fleet to the types of `/status`.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use r_engine::{LocalTime, TenantStats, Verdict};
use r_fleet::{ConnectionFailure, Phase};
use r_service::status::{NodeState, PeerStatus, QuotaUsage, TenantStatus};
use r_wire::Dialect;

pub fn convert_phase(phase: Phase) -> NodeState {
    match phase {
        Phase::Loading => NodeState::Loading,
        Phase::CatchingUp => NodeState::CatchingUp,
        Phase::Serving => NodeState::Serving,
    }
}

pub fn convert_peer_status(peer: &r_fleet::PeerStatus, now: LocalTime) -> PeerStatus {
    let state = match (peer.phase, peer.failure) {
        (Some(phase), _) => convert_phase(phase),
        (None, Some(ConnectionFailure::Rejected | ConnectionFailure::RejectedByEmptyNode)) => {
            NodeState::Rejected
        }
        (None, _) => NodeState::Unreachable,
    };
    PeerStatus {
        address: peer.address,
        server_id: peer.identity.as_ref().map(|identity| identity.server_id.0),
        state,
        cold: peer.is_cold,
        synced_age_ms: peer.synced_at.map(|synced_at| get_age_ms(synced_at, now)),
    }
}

/// Gives each of `tenants` its display name. Returns the replaced name of each, if any.
///
/// A tenant that has no key is removed if its name is another's display name, because each name
/// must identify one metric series.
pub fn apply_display_names(
    tenants: &mut Vec<TenantStats>,
    display_names: &BTreeMap<String, String>,
) -> Vec<Option<String>> {
    let used_names: BTreeSet<&String> = display_names.values().collect();
    tenants.retain(|tenant| {
        !used_names.contains(&tenant.name) || display_names.contains_key(&tenant.name)
    });

    tenants
        .iter_mut()
        .map(|tenant| {
            let display_name = display_names.get(&tenant.name)?.clone();
            Some(mem::replace(&mut tenant.name, display_name))
        })
        .collect()
}

pub fn convert_tenant_stats(tenant: &TenantStats, stored_name: Option<String>) -> TenantStatus {
    let granted = count_decisions(tenant, Verdict::Granted);
    let total: u64 = Verdict::ALL
        .into_iter()
        .map(|verdict| count_decisions(tenant, verdict))
        .sum();
    let quotas = tenant.quota_usage().map(|(name, used, limit)| {
        let limit = limit.into();
        (name.into(), QuotaUsage { used, limit })
    });

    TenantStatus {
        name: tenant.name.clone(),
        stored_name,
        key_ids: tenant.key_ids.iter().map(ToString::to_string).collect(),
        granted,
        refused: total - granted,
        shed: tenant.shed_datagrams,
        admit_fraction: Some(tenant.admit_fraction),
        grants_all: tenant.grants_all,
        quotas: quotas.collect(),
    }
}

/// Returns the milliseconds from `time` to `now`, or zero if `time` is later.
pub fn get_age_ms(time: LocalTime, now: LocalTime) -> u64 {
    now.saturating_micros_since(time) / 1000
}

/// Sums the decisions of `tenant` with `verdict` over all dialects.
fn count_decisions(tenant: &TenantStats, verdict: Verdict) -> u64 {
    Dialect::ALL
        .into_iter()
        .map(|dialect| tenant.decision_count(dialect, verdict))
        .sum()
}
