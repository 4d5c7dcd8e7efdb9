//! A known key keeps its tenant, and so its counts, unless the keys file moves it with `from=`.

use std::{fs, io};

use r_client::Bucket;
use r_harness::{
    Fleet, HOUR, Node, Probe, Process, create_command, create_resource, generate_key, http_get,
    wait_for, wait_until,
};
use r_wire::ApiKey;
use serde_json::Value;
use tempfile::TempDir;

use super::helpers::write_and_reload;
use crate::support::fleet::{connect_to_nodes, start_peer_fleet};
use crate::support::probe::charge_resource;

const CONFLICT_ERROR: &str = r#"belongs to tenant "test", not "tset""#;

/// Formats one line of a keys file. `words` follow the key.
fn format_line(key: &ApiKey, words: &str) -> String {
    format!("{} {words}\n", *key.reveal())
}

/// Starts a node without peers that has `keys_file` and an empty `node.toml`.
fn start_node(key: &ApiKey, keys_file: &str) -> Node {
    Node::builder(key)
        .file("keys", keys_file)
        .file("node.toml", "")
        .flag("--config", "node.toml")
        .flag("--http", 0)
        .start()
}

/// Charges one token on `node` alone, and returns the bucket's used token count.
fn charge_token(node: &Node, key: &ApiKey) -> u32 {
    let probe = Probe::new(key, node.address());
    charge_resource(&probe, create_resource("job", 100, HOUR))
}

/// Starts three peers, and spends all five tokens of the bucket that is returned.
fn start_fleet_with_spent_bucket() -> (Fleet, Bucket) {
    let fleet = start_peer_fleet();
    let bucket = Bucket::per_hour("login", 5);
    let client = connect_to_nodes(&fleet.key, &fleet.addresses());
    for _ in 0..5 {
        assert!(client.check(&bucket).unwrap().is_granted());
    }
    for address in fleet.addresses() {
        let client = connect_to_nodes(&fleet.key, &[address]);
        wait_until("the node to count every grant", || {
            client
                .peek(&bucket)
                .is_ok_and(|status| status.remaining() == 0)
        });
    }
    (fleet, bucket)
}

/// Asserts that the first decision of each node refuses `bucket`.
#[track_caller]
fn assert_every_node_refuses(fleet: &Fleet, bucket: &Bucket) {
    for address in fleet.addresses() {
        let client = connect_to_nodes(&fleet.key, &[address]);
        let decision = wait_for("a decision", || client.check(bucket).ok());
        assert!(!decision.is_granted(), "{address} granted the request");
    }
}

fn restart_with_keys(node: &mut Node, keys_file: &str) {
    assert!(node.terminate().success());
    fs::write(node.path("keys"), keys_file).unwrap();
    node.restart();
}

fn fetch_status(node: &Node) -> Value {
    let (_, body) = http_get(node.wait_for_http_address(), "/status");
    body.parse().unwrap()
}

#[track_caller]
fn assert_conflict_is_reported(node: &Node) {
    let status = fetch_status(node);
    let error = status["reload_error"].as_str().unwrap();
    assert!(error.contains(CONFLICT_ERROR), "{error}");
    assert_eq!(node.get_metric("r_server_last_reload_ok"), 0.0);
}

#[test]
fn count_holds_after_reload_with_mistyped_tenant() {
    let (mut fleet, bucket) = start_fleet_with_spent_bucket();

    let keys_file = format_line(&fleet.key, "tset");
    assert!(!write_and_reload(&mut fleet.nodes[0], "keys", &keys_file));

    assert_every_node_refuses(&fleet, &bucket);
    assert_conflict_is_reported(&fleet.nodes[0]);
}

#[test]
fn count_holds_after_restart_with_mistyped_tenant() {
    let key = generate_key();
    let new_key = generate_key();
    let mut node = start_node(&key, &format_line(&key, "test"));
    assert_eq!(charge_token(&node, &key), 1);

    let format_file = |tenant| format_line(&key, tenant) + &format_line(&new_key, tenant);
    fs::write(node.path("node.toml"), "tenant.test.labels = 8").unwrap();
    for expected_used in [2, 4] {
        restart_with_keys(&mut node, &format_file("tset"));
        assert_eq!(charge_token(&node, &key), expected_used);
        assert_eq!(charge_token(&node, &new_key), expected_used + 1);
        assert_conflict_is_reported(&node);
    }
    let series = r#"r_server_quota_limit{tenant="test",quota="labels"}"#;
    assert_eq!(node.get_metric(series), 8.0);

    assert!(write_and_reload(&mut node, "keys", &format_file("test")));
    assert_eq!(charge_token(&node, &key), 6);
    wait_until("the error to be cleared", || {
        fetch_status(&node)["reload_error"].is_null()
    });
}

#[test]
fn wiped_node_with_mistyped_tenant_takes_the_tenant_of_its_peers() {
    let (mut fleet, bucket) = start_fleet_with_spent_bucket();

    let node = &mut fleet.nodes[0];
    node.kill();
    node.wipe_state();
    fs::write(node.path("keys"), format_line(&fleet.key, "tset")).unwrap();
    node.restart();

    assert_every_node_refuses(&fleet, &bucket);
    assert_conflict_is_reported(&fleet.nodes[0]);
    let keys_file = format_line(&fleet.key, "test");
    assert!(write_and_reload(&mut fleet.nodes[0], "keys", &keys_file));
    assert_every_node_refuses(&fleet, &bucket);
}

#[test]
fn assignments_that_need_several_peer_messages_are_all_transferred() {
    const KEY_COUNT: usize = 9000;
    let keys: Vec<ApiKey> = (0..KEY_COUNT).map(|_| generate_key()).collect();
    let format_file =
        |tenant| -> String { keys.iter().map(|key| format_line(key, tenant)).collect() };
    let mut fleet = Fleet::start_with(&keys[0], 2, |builder, addresses| {
        builder
            .file("keys", format_file("test"))
            .peers(addresses)
            .flag("--http", 0)
    });

    let node = &mut fleet.nodes[0];
    node.kill();
    node.wipe_state();
    fs::write(node.path("keys"), format_file("tset")).unwrap();
    node.restart();

    wait_until("every key to have its peer's tenant", || {
        let status = fetch_status(node);
        status["tenants"].as_array().unwrap().iter().any(|tenant| {
            tenant["name"] == "test" && tenant["key_ids"].as_array().unwrap().len() == KEY_COUNT
        })
    });
}

#[test]
fn adding_or_removing_a_tenant_name_is_refused() {
    for (initial_name, changed_name) in [("", "test"), ("test", "")] {
        let key = generate_key();
        let mut node = start_node(&key, &format_line(&key, initial_name));
        assert_eq!(charge_token(&node, &key), 1);

        let keys_file = format_line(&key, changed_name);
        assert!(!write_and_reload(&mut node, "keys", &keys_file));
        assert_eq!(charge_token(&node, &key), 2);
        restart_with_keys(&mut node, &keys_file);
        assert_eq!(charge_token(&node, &key), 3);
    }
}

#[test]
fn removed_key_keeps_its_tenant_across_a_restart() {
    let key = generate_key();
    let other_line = format_line(&generate_key(), "other");
    let mut node = start_node(&key, &format_line(&key, "test"));
    assert_eq!(charge_token(&node, &key), 1);
    assert!(write_and_reload(&mut node, "keys", &other_line));
    restart_with_keys(&mut node, &other_line);

    assert!(!write_and_reload(
        &mut node,
        "keys",
        &format_line(&key, "tset")
    ));
    assert!(write_and_reload(
        &mut node,
        "keys",
        &format_line(&key, "test")
    ));
    assert_eq!(charge_token(&node, &key), 2);
}

#[test]
fn key_moves_to_another_tenant_with_from() {
    let [moved_key, remaining_key, billing_key] = [(); 3].map(|()| generate_key());
    let format_file = |words| {
        format_line(&moved_key, words)
            + &format_line(&remaining_key, "test")
            + &format_line(&billing_key, "billing")
    };
    let mut node = start_node(&moved_key, &format_file("test"));
    assert_eq!(charge_token(&node, &billing_key), 1);
    for expected_used in 1..=3 {
        assert_eq!(charge_token(&node, &moved_key), expected_used);
    }

    for words in ["billing", "billing from=tset", "billing from="] {
        assert!(!write_and_reload(&mut node, "keys", &format_file(words)));
    }
    let keys_file = format_file("billing from=test");
    assert!(write_and_reload(&mut node, "keys", &keys_file));
    assert_eq!(charge_token(&node, &moved_key), 2);
    assert_eq!(charge_token(&node, &remaining_key), 4);

    restart_with_keys(&mut node, &format_file("billing"));
    assert_eq!(charge_token(&node, &moved_key), 3);
    assert!(fetch_status(&node)["reload_error"].is_null());
}

#[test]
fn display_name_renames_a_tenant_and_keeps_its_counts() {
    let key = generate_key();
    let keys_file = format_line(&key, "") + &format_line(&generate_key(), "billing");
    let mut node = start_node(&key, &keys_file);
    assert_eq!(charge_token(&node, &key), 1);
    let format_config = |name: &str| format!("tenant.{}.display_name = '{name}'", key.id());

    for invalid_name in ["billing", "", "two words", &key.reveal()] {
        let config = format_config(invalid_name);
        assert!(!write_and_reload(&mut node, "node.toml", &config));
    }
    assert!(!node.read_log().contains(&*key.reveal()));
    assert!(write_and_reload(
        &mut node,
        "node.toml",
        &format_config("shop")
    ));

    assert_eq!(charge_token(&node, &key), 2);
    let series = r#"r_server_decisions_total{tenant="shop""#;
    assert_eq!(node.get_metric(series), 2.0);
    let tenant = &fetch_status(&node)["tenants"][0];
    assert_eq!(tenant["name"], "shop");
    assert_eq!(tenant["stored_name"], key.id().to_string());
}

/// Release 0.1.0 leaves such a directory.
#[test]
fn state_directory_without_assignments_is_matched_by_its_state() {
    let unnamed_key = generate_key();
    let key = generate_key();
    let format_file = |first, second| format_line(&unnamed_key, first) + &format_line(&key, second);
    let mut node = start_node(&key, &format_file("", "test"));
    assert_eq!(charge_token(&node, &unnamed_key), 1);
    assert_eq!(charge_token(&node, &key), 1);

    assert!(node.terminate().success());
    fs::remove_file(node.path("state/key-assignments")).unwrap();
    fs::write(node.path("keys"), format_file("shop", "tset")).unwrap();
    node.restart();

    assert_eq!(charge_token(&node, &unnamed_key), 2);
    let log = node.read_log();
    let warning = log
        .lines()
        .find(|line| line.contains("has state but no key"));
    assert!(warning.is_some_and(|line| line.contains("test")), "{log}");

    let keys_file = format_file("", "test from=tset");
    assert!(write_and_reload(&mut node, "keys", &keys_file));
    assert_eq!(charge_token(&node, &key), 2);
}

#[test]
fn check_command_compares_the_keys_file_with_the_state_of_a_running_node() {
    let key = generate_key();
    let node = start_node(&key, &format_line(&key, "test"));
    let check_line = |words| {
        fs::write(node.path("keys"), format_line(&key, words)).unwrap();
        create_command("r-server")
            .args(["check", "--keys", "keys", "--state-dir", "state"])
            .current_dir(node.path(""))
            .output()
            .unwrap()
    };

    assert!(check_line("tset from=test").status.success());
    assert!(check_line("test").status.success());
    let output = check_line("tset");
    assert_eq!(output.status.code(), Some(1));
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains("keys, line 1"), "{error}");
    assert!(error.contains(CONFLICT_ERROR), "{error}");
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn key_keeps_its_tenant_with_full_disk() {
    let mount_directory = TempDir::new().unwrap();
    let mount_point = mount_directory.path().display();
    let namespace_holder = Process::spawn_namespace_holder(
        "--mount",
        &format!("mount -t tmpfs -o size=1m none '{mount_point}'"),
    );
    let state_directory = format!("/proc/{}/root{mount_point}", namespace_holder.id());
    let filler_path = format!("{state_directory}/filler");
    let error = fs::write(&filler_path, vec![0; 2 << 20]).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);

    let key = generate_key();
    let new_key = generate_key();
    let mut node = Node::builder(&key)
        .symlink("state", &state_directory)
        .start();
    node.wait_for_log("cannot save the key assignments");
    assert_eq!(charge_token(&node, &key), 1);
    assert!(!write_and_reload(
        &mut node,
        "keys",
        &format_line(&key, "tset")
    ));
    assert!(write_and_reload(
        &mut node,
        "keys",
        &format_line(&new_key, "test")
    ));

    fs::remove_file(filler_path).unwrap();
    wait_until("the assignments file", || {
        node.path("state/key-assignments").exists()
    });
    restart_with_keys(&mut node, &format_line(&new_key, "tset"));
    assert_eq!(charge_token(&node, &new_key), 2);
}
