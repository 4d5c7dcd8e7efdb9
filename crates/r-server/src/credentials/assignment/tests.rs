use Confidence::{Confirmed, Pinned, Unconfirmed};

use super::*;

fn list_key(id: u64, tenant: &str) -> ListedKey<'_> {
    ListedKey {
        id: KeyId(id),
        tenant,
        previous_tenant: None,
    }
}

fn list_moved_key<'a>(id: u64, tenant: &'a str, previous_tenant: &'a str) -> ListedKey<'a> {
    ListedKey {
        previous_tenant: Some(previous_tenant),
        ..list_key(id, tenant)
    }
}

/// Returns assignments that have only key 1.
fn assign_first_key(tenant: &str, confidence: Confidence, now_unix_ms: u64) -> Assignments {
    let mut assignments = Assignments::new();
    let keys = [list_key(1, tenant)];
    assign_keys(&mut assignments, &keys, confidence, now_unix_ms);
    assignments
}

/// Applies `keys`, and returns the assigned tenant of each.
fn apply_keys(assignments: &mut Assignments, keys: &[ListedKey<'_>]) -> Vec<String> {
    assign_keys(assignments, keys, Pinned, 100);
    keys.iter()
        .map(|key| assignments[&key.id.0].tenant.clone())
        .collect()
}

#[test]
fn known_key_keeps_its_tenant_even_after_removal() {
    let mut assignments = assign_first_key("shop", Unconfirmed, 0);
    assert_eq!(apply_keys(&mut assignments, &[list_key(2, "a")]), ["a"]);

    for listed_tenant in ["shpo", "a", "1"] {
        let keys = [list_key(2, "a"), list_key(1, listed_tenant)];
        assert_eq!(apply_keys(&mut assignments, &keys), ["a", "shop"]);
        assert_eq!(find_conflicts(&assignments, &keys), [1]);
    }
}

#[test]
fn new_key_under_mistyped_name_joins_the_known_key() {
    let mut assignments = assign_first_key("shop", Pinned, 0);
    let keys = [list_key(2, "shpo"), list_key(1, "shpo")];
    assert_eq!(apply_keys(&mut assignments, &keys), ["shop", "shop"]);
}

#[test]
fn new_key_of_existing_tenant_ignores_a_conflicting_key() {
    let mut assignments = assign_first_key("shop", Pinned, 0);
    apply_keys(&mut assignments, &[list_key(2, "billing")]);

    let keys = [list_key(1, "billing"), list_key(3, "billing")];
    assert_eq!(apply_keys(&mut assignments, &keys), ["shop", "billing"]);
}

#[test]
fn key_moves_only_from_its_assigned_tenant() {
    let mut assignments = assign_first_key("shop", Pinned, 0);
    for (key, expected_tenant) in [
        (list_moved_key(1, "billing", "shpo"), "shop"),
        (list_moved_key(1, "billing", "shop"), "billing"),
        (list_moved_key(1, "biling", "shop"), "billing"),
        (list_key(1, "shop"), "billing"),
    ] {
        assert_eq!(apply_keys(&mut assignments, &[key]), [expected_tenant]);
    }
}

#[test]
fn only_the_oldest_unlisted_keys_are_evicted() {
    let mut assignments = assign_first_key("shop", Pinned, 0);
    assign_keys(&mut assignments, &[list_key(u64::MAX, "a")], Pinned, 1);
    let keys: Vec<_> = (2..2 + MAX_UNLISTED_KEYS as u64)
        .map(|id| list_key(id, "b"))
        .chain([list_key(1, "shop")])
        .collect();
    apply_keys(&mut assignments, &keys);
    assert!(assignments.contains_key(&u64::MAX));

    apply_keys(&mut assignments, &[list_key(1, "shop")]);

    assert_eq!(assignments.len(), MAX_UNLISTED_KEYS + 1);
    assert!(assignments.contains_key(&1) && !assignments.contains_key(&u64::MAX));
}

#[test]
fn loaded_state_is_evidence_for_the_listed_name_and_then_the_key_id() {
    for (is_new_key, tenants_with_state, expected) in [
        (true, &["shop", "1"][..], ("shop", Pinned)),
        (true, &["1"], ("1", Pinned)),
        (true, &["other"], ("shop", Unconfirmed)),
        (false, &["shop"], ("shop", Confirmed)),
        (false, &["1"], ("shop", Unconfirmed)),
    ] {
        let mut assignments = assign_first_key("shop", Unconfirmed, 0);
        apply_loaded_state(
            &mut assignments,
            &[list_key(1, "shop")],
            &is_new_key.then_some(KeyId(1)).into_iter().collect(),
            &tenants_with_state.iter().map(ToString::to_string).collect(),
        );
        let assignment = &assignments[&1];
        assert_eq!((&*assignment.tenant, assignment.confidence), expected);
    }
}

#[test]
fn wiped_node_adopts_the_assignment_of_a_peer_and_never_the_reverse() {
    // Two wiped nodes that have the same mistyped file confirm each other.
    for (wiped_confidence, peer_confidence) in [
        (Unconfirmed, Unconfirmed),
        (Unconfirmed, Confirmed),
        (Unconfirmed, Pinned),
        (Confirmed, Confirmed),
        (Confirmed, Pinned),
    ] {
        let wiped = assign_first_key("shpo", wiped_confidence, 20);
        let peer = assign_first_key("shop", peer_confidence, 10);

        // The peer's own file may be mistyped too.
        for listed_tenant in ["shop", "shpo"] {
            for (mut local, remote) in [(wiped.clone(), &peer), (peer.clone(), &wiped)] {
                merge_peer_assignments(&mut local, &[list_key(1, listed_tenant)], remote.clone());
                assert_eq!(local[&1].tenant, "shop");
            }
        }
    }
}

#[test]
fn older_unconfirmed_assignment_loses_to_nodes_that_agree() {
    let keys = [list_key(1, "shop")];
    let mut isolated = assign_first_key("shpo", Unconfirmed, 10);
    let mut local = assign_first_key("shop", Unconfirmed, 20);
    merge_peer_assignments(&mut local, &keys, assign_first_key("shop", Unconfirmed, 30));

    merge_peer_assignments(&mut local, &keys, isolated.clone());
    merge_peer_assignments(&mut isolated, &[list_key(1, "shpo")], local.clone());

    assert_eq!(local[&1].tenant, "shop");
    assert_eq!(isolated[&1].tenant, "shop");
}

#[test]
fn pinned_assignment_changes_only_if_the_keys_file_agrees_with_the_peer() {
    for listed_tenant in ["shop", "billing"] {
        let mut local = assign_first_key("shop", Pinned, 20);
        let peer = assign_first_key("billing", Pinned, 10);
        merge_peer_assignments(&mut local, &[list_key(1, listed_tenant)], peer);
        assert_eq!(local[&1].tenant, listed_tenant);
    }
}

#[test]
fn unlisted_key_is_learned_from_a_peer_unless_its_tenant_is_invalid() {
    let mut assignments = Assignments::new();
    merge_peer_assignments(&mut assignments, &[], assign_first_key("", Pinned, 0));
    assert!(assignments.is_empty());

    merge_peer_assignments(&mut assignments, &[], assign_first_key("shop", Pinned, 0));
    let keys = [list_key(1, "shpo")];
    assert_eq!(apply_keys(&mut assignments, &keys), ["shop"]);
}
