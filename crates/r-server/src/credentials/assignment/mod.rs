//! The rules that keep a known key with its tenant. They do no I/O.
//!
//! A tenant's name identifies its state, so a key that is listed under another name would start
//! from zero. The name in the keys file is the key's *listed* tenant. The key uses its *assigned*
//! tenant, which is the first one that it had, until the file moves it with `from=`.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, HashSet};

use r_wire::KeyId;

use crate::storage::{Assignment, Assignments, Confidence};

/// The limit on the assignments of keys that are not in the keys file.
const MAX_UNLISTED_KEYS: usize = 1 << 16;

/// One line of the keys file, without its secret.
#[derive(Clone, Copy)]
pub struct ListedKey<'a> {
    pub id: KeyId,
    pub tenant: &'a str,
    /// The value of `from=`.
    pub previous_tenant: Option<&'a str>,
}

/// Applies each `from=` that names its key's assigned tenant, and assigns each new key with
/// `confidence`. Afterwards, every one of `keys` has an assignment.
pub fn assign_keys(
    assignments: &mut Assignments,
    keys: &[ListedKey<'_>],
    confidence: Confidence,
    now_unix_ms: u64,
) {
    for key in keys {
        if let Some(assignment) = assignments.get_mut(&key.id.0)
            && key.previous_tenant == Some(&assignment.tenant)
        {
            assignment.tenant = key.tenant.to_owned();
            assignment.confidence = Confidence::Pinned;
        }
    }

    let corrections = find_name_corrections(assignments, keys);
    for key in keys {
        assignments.entry(key.id.0).or_insert_with(|| Assignment {
            tenant: match corrections.get(key.tenant) {
                Some(tenant) => tenant.clone(),
                None => key.tenant.to_owned(),
            },
            first_seen_unix_ms: now_unix_ms,
            confidence,
        });
    }

    evict_unlisted_keys(assignments, keys);
}

/// Maps each listed name that is no key's assigned tenant to the tenant of a known key that is
/// listed under it. A new key under such a name must share the buckets of that known key.
fn find_name_corrections<'a>(
    assignments: &Assignments,
    keys: &[ListedKey<'a>],
) -> HashMap<&'a str, String> {
    let assigned_tenants: HashSet<&str> = assignments
        .values()
        .map(|assignment| assignment.tenant.as_str())
        .collect();
    keys.iter()
        .filter(|key| !assigned_tenants.contains(key.tenant))
        .filter_map(|key| Some((key.tenant, assignments.get(&key.id.0)?.tenant.clone())))
        .collect()
}

/// Removes the oldest assignments of unlisted keys beyond [`MAX_UNLISTED_KEYS`].
fn evict_unlisted_keys(assignments: &mut Assignments, keys: &[ListedKey<'_>]) {
    let listed_ids: HashSet<u64> = keys.iter().map(|key| key.id.0).collect();
    let mut unlisted_keys: Vec<(u64, u64)> = assignments
        .iter()
        .filter(|(id, _)| !listed_ids.contains(id))
        .map(|(&id, assignment)| (assignment.first_seen_unix_ms, id))
        .collect();
    unlisted_keys.sort_unstable();

    let excess_count = unlisted_keys.len().saturating_sub(MAX_UNLISTED_KEYS);
    for (_, id) in &unlisted_keys[..excess_count] {
        assignments.remove(id);
    }
}

/// Returns the index of each key that is listed under a tenant other than its assigned one.
pub fn find_conflicts(assignments: &Assignments, keys: &[ListedKey<'_>]) -> Vec<usize> {
    (0..keys.len())
        .filter(|&index| assignments[&keys[index].id.0].tenant != keys[index].tenant)
        .collect()
}

/// Uses the state that a starting node has loaded as evidence. `new_key_ids` are the keys that had
/// no stored assignment, which in a state directory of release 0.1.0 is all of them.
pub fn apply_loaded_state(
    assignments: &mut Assignments,
    keys: &[ListedKey<'_>],
    new_key_ids: &HashSet<KeyId>,
    tenants_with_state: &BTreeSet<String>,
) {
    for key in keys {
        let Some(assignment) = assignments.get_mut(&key.id.0) else {
            continue;
        };

        // A key that had no tenant name has its state under its ID.
        let id_text = key.id.to_string();
        let tenant_with_state = [key.tenant, &id_text]
            .into_iter()
            .find(|&tenant| tenants_with_state.contains(tenant));
        if new_key_ids.contains(&key.id)
            && let Some(tenant) = tenant_with_state
        {
            assignment.tenant = tenant.to_owned();
            assignment.confidence = Confidence::Pinned;
        } else if tenants_with_state.contains(&assignment.tenant) {
            assignment.confidence = assignment.confidence.max(Confidence::Confirmed);
        }
    }
}

/// Merges some of a peer's assignments into this node's.
pub fn merge_peer_assignments(
    assignments: &mut Assignments,
    keys: &[ListedKey<'_>],
    peer_assignments: Assignments,
) {
    let listed_tenants: HashMap<u64, &str> =
        keys.iter().map(|key| (key.id.0, key.tenant)).collect();

    for (id, mut peer) in peer_assignments {
        let is_listed = listed_tenants.get(&id) == Some(&peer.tenant.as_str());
        match assignments.get_mut(&id) {
            _ if !peer.is_valid() => {}
            Some(local) if local.tenant == peer.tenant => {
                local.first_seen_unix_ms = local.first_seen_unix_ms.min(peer.first_seen_unix_ms);
                local.confidence = local.confidence.max(Confidence::Confirmed);
            }
            Some(local) if !should_adopt(local, &peer, is_listed) => {}
            _ => {
                peer.confidence = peer.confidence.min(Confidence::Confirmed);
                assignments.insert(id, peer);
            }
        }
    }
}

/// Whether the `peer` assignment replaces a different `local` one. `is_listed` is whether this
/// node's keys file has the peer's tenant.
///
/// A node that has lost its state must take its peers' assignment, and they must not take its own.
fn should_adopt(local: &Assignment, peer: &Assignment, is_listed: bool) -> bool {
    let is_peer_older = peer.first_seen_unix_ms < local.first_seen_unix_ms;
    let is_peer_confirmed = peer.confidence >= Confidence::Confirmed;

    // This node missed a move, or its file has been corrected.
    if is_listed && peer.confidence == Confidence::Pinned {
        return true;
    }
    match local.confidence {
        Confidence::Unconfirmed => is_peer_confirmed || is_peer_older,
        Confidence::Confirmed => is_peer_confirmed && is_peer_older,
        Confidence::Pinned => is_peer_confirmed && is_peer_older && is_listed,
    }
}
