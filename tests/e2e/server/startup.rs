//! Starting and stopping a node, with valid and invalid settings.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use r_harness::{
    HOUR, Node, NodeBuilder, Probe, Process, create_command, create_resource, generate_key,
    generate_key_with,
};
use r_wire::{ApiKey, AuthMethod, KeyFormat};
use tempfile::TempDir;

use crate::support::log_messages;
use crate::support::probe::{charge_resource, send_request_once};

/// Asserts that `log` does not contain a sample of the characters that encode the secret of `key`.
#[track_caller]
fn assert_key_not_logged(key: &ApiKey, log: &str) {
    assert!(!log.to_lowercase().contains(&key.reveal()[30..42]));
}

/// Asserts that the node exits with an error code, logs each of `expected_errors`, and does not
/// log `key`.
#[track_caller]
fn assert_startup_fails(key: &ApiKey, builder: NodeBuilder, expected_errors: &[&str]) {
    let mut node = builder.spawn();
    let status = node.wait_for_exit();
    assert!(!status.success() && status.signal().is_none(), "{status}");

    let log = node.read_log();
    for expected_error in expected_errors {
        assert!(
            log.contains(expected_error),
            "the log lacks `{expected_error}`"
        );
    }
    assert_key_not_logged(key, &log);
}

#[test]
fn sigterm_exits_cleanly_and_server_id_persists() {
    let key = generate_key();
    let mut node = Node::start(&key);
    let server_id = node.server_id();

    assert_eq!(node.terminate().code(), Some(0));
    assert_key_not_logged(&key, &node.read_log());

    node.restart();
    let reply =
        Probe::new(&key, node.address()).request_resources(&[create_resource("job", 5, HOUR)]);
    assert_eq!(reply.header.sender, server_id.0);
}

#[test]
fn resumed_node_handles_queued_request() {
    let key = generate_key();
    let mut node = Node::start(&key);
    let probe = Probe::new(&key, node.address());
    let resource = create_resource("job", 5, HOUR);

    node.suspend();
    send_request_once(&probe, resource);
    node.resume();

    assert_eq!(charge_resource(&probe, resource), 2);
}

#[test]
fn keys_file_with_bom_and_crlf_is_accepted() {
    let keys = [
        generate_key(),
        generate_key_with(AuthMethod::Cookie, KeyFormat::V0),
        generate_key(),
    ];
    let [old_shop_key, new_shop_key, blog_key] =
        keys.each_ref().map(|key| key.reveal().to_string());
    let new_shop_key = new_shop_key.to_uppercase();
    let keys_file = format!(
        "\u{feff}{old_shop_key} shop\r\n\r\n# rotated in May\r\n  \
         {new_shop_key}\tshop  # new\r\n{blog_key} blog"
    );

    let node = Node::builder(&keys[0]).file("keys", keys_file).start();

    // The first two keys belong to one tenant, so they share the bucket.
    let resource = create_resource("job", 5, HOUR);
    let used_counts = keys.map(|key| charge_resource(&Probe::new(&key, node.address()), resource));
    assert_eq!(used_counts, [1, 2, 1]);
}

#[test]
fn keys_file_errors_name_line_and_cause() {
    let key = generate_key();
    let key_text = key.reveal().to_string();
    let listed_key = generate_key().reveal().to_string();
    let cases = [
        (key_text[..key_text.len() - 1].to_owned(), "checksum"),
        (format!("\"{key_text}\""), "starts with rl-aes1"),
        (format!("shop {key_text}"), "starts with rl-aes1"),
        (format!("{key_text},shop"), "character"),
        (format!("{listed_key} {key_text}"), "two keys"),
        (format!("{key_text} my shop"), "one word"),
        (format!("{listed_key} blog"), "already listed"),
    ];

    for (invalid_line, expected_error) in cases {
        let keys_file = format!("# keys\n{listed_key} shop\n\n{invalid_line}\n");
        let builder = Node::builder(&key).file("keys", keys_file);
        assert_startup_fails(&key, builder, &["keys, line 4", expected_error]);
    }
}

#[test]
fn utf16_keys_file_is_rejected_with_encoding_hint() {
    let key = generate_key();

    for byte_order_mark in ["\u{feff}", ""] {
        let text = format!("{byte_order_mark}{} shop\r\n", *key.reveal());
        let bytes: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let builder = Node::builder(&key).file("keys", bytes);
        assert_startup_fails(&key, builder, &["keys", "as UTF-8 (not UTF-16)"]);
    }
}

#[test]
fn keys_file_without_keys_is_rejected() {
    let key = generate_key();
    let builder = Node::builder(&key).file("keys", "# none yet\n");

    assert_startup_fails(&key, builder, &["no keys"]);
}

#[test]
fn flag_errors_name_flag() {
    let key = generate_key();
    let cases = [
        ("--workers", "0"),
        ("--workers", "many"),
        ("--server-id", "9007199254740992"),
        ("--listen", "127.0.0.1"),
        ("--no-such-flag", "1"),
    ];

    for (flag, value) in cases {
        assert_startup_fails(&key, Node::builder(&key).flag(flag, value), &[flag]);
    }
}

#[test]
fn config_file_errors_name_line() {
    let key = generate_key();

    for invalid_line in ["wrokers = 2", "workers = \"two\"", &key.reveal()] {
        let builder = Node::builder(&key)
            .file("node.toml", format!("# settings\n{invalid_line}\n"))
            .flag("--config", "node.toml");
        assert_startup_fails(&key, builder, &["node.toml, line 2"]);
    }
}

/// `30M` could mean 30 minutes or 30 months.
#[test]
fn ambiguous_tenant_window_unit_is_rejected() {
    let key = generate_key();
    let create_builder = |window: &str| {
        Node::builder(&key)
            .file(
                "node.toml",
                format!("[tenant.test]\nwindow = \"{window}\"\n"),
            )
            .flag("--config", "node.toml")
    };

    let expected_errors = [
        "node.toml, line 2",
        "the unit M is ambiguous",
        "m for minutes",
    ];
    assert_startup_fails(&key, create_builder("30M"), &expected_errors);

    // The suggested unit sets a limit of 30 minutes.
    let node = create_builder("30m").start();
    let probe = Probe::new(&key, node.address());
    assert!(
        probe
            .request_resources(&[create_resource("job", 1, HOUR / 2)])
            .is_grant()
    );
    assert!(
        !probe
            .request_resources(&[create_resource("job", 1, HOUR)])
            .is_grant()
    );
}

#[test]
#[ignore = "needs strace"]
fn capped_receive_buffer_is_logged() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("keys"), &*generate_key().reveal()).unwrap();
    // `net.core.rmem_max` applies to the whole host, so the test does not lower it. Instead,
    // strace skips the `setsockopt` call that enlarges the buffer.
    let mut command = Command::new("strace");
    command
        .args(["-D", "-o/dev/null", "-einject=setsockopt:retval=0:when=1"])
        .arg(create_command("r-server").get_program())
        .args([
            "run",
            "--listen=127.0.0.1:0",
            "--keys=keys",
            "--state-dir=state",
        ])
        .current_dir(&directory);

    let mut node = Process::spawn(&mut command);

    node.wait_for_log(log_messages::SERVING);
    assert!(node.read_log().contains("the receive buffer is capped"));
}
