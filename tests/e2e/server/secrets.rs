//! No output contains an API key or a fleet secret, and the files that a node writes are private.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use r_harness::{
    Fleet, HOUR, Node, Probe, create_command, create_resource, generate_key, http_get, wait_until,
};
use r_wire::{ApiKey, AuthMethod, KeyFormat, KeyId, Quotas};
use tempfile::TempDir;

use super::helpers::write_and_reload;
use crate::support::core_dumps::assert_core_dumps_disabled;

const KEY_SECRET: &[u8; 32] = b"Zq8WmXv3KdTy7LpRc2NbHs5JgFa9UeBo";

/// In the format of `openssl rand -base64 32`.
const FLEET_SECRET: &str = "/9fKw2Yx+Qm4TzLr7VbN/c1HdJs8PgEa5UoXi3RyCt0=";

/// Any substring of a secret with this many characters counts as a leak.
const MIN_LEAK_LENGTH: usize = 12;

/// Returns a key whose secret is [`KEY_SECRET`].
fn create_known_key(auth: AuthMethod) -> ApiKey {
    ApiKey::new(
        auth,
        KeyFormat::V1,
        KeyId(42),
        *KEY_SECRET,
        Quotas::default(),
    )
    .unwrap()
}

fn read_mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

/// Asserts that `content` contains no part of `key`, [`KEY_SECRET`] or [`FLEET_SECRET`], whether
/// as text, as hex or as a `Debug`-formatted byte slice. `source` names `content` in the failure.
#[track_caller]
fn assert_no_secret_leaked(key: &ApiKey, source: &str, content: impl AsRef<[u8]>) {
    let content = String::from_utf8_lossy(content.as_ref()).to_lowercase();

    // This range of the key's text encodes its secret.
    let mut encodings = vec![key.reveal()[28..76].to_owned()];
    for secret in [KEY_SECRET, FLEET_SECRET.as_bytes()] {
        encodings.push(str::from_utf8(secret).unwrap().to_lowercase());
        encodings.push(secret.iter().map(|byte| format!("{byte:02x}")).collect());

        let debug_prefix = format!("{:?}", &secret[..6]);
        assert!(
            !content.contains(debug_prefix.trim_end_matches(']')),
            "{source}: {content}"
        );
    }

    for encoding in encodings {
        for start in 0..=encoding.len() - MIN_LEAK_LENGTH {
            let fragment = &encoding[start..start + MIN_LEAK_LENGTH];
            assert!(
                !content.contains(fragment),
                "{source} contains {fragment}: {content}"
            );
        }
    }
}

#[test]
fn running_fleet_leaks_no_secret_and_keeps_state_private() {
    // A cookie key's secret is in every datagram, so logging a datagram would leak it.
    let key = create_known_key(AuthMethod::Cookie);
    let mut fleet = Fleet::start_with(&key, 2, |builder, peers| {
        builder
            .peers(peers)
            .file("secret", FLEET_SECRET)
            .flag("--http", 0)
            .env("RUST_LOG", "trace")
    });

    for node in &mut fleet.nodes {
        let probe = Probe::new(&key, node.address());
        probe.send(&probe.seal(&probe.create_header(), b"not a request"));
        probe.request_resources(&[create_resource("job", 9, HOUR)]);
        wait_until("the peers file", || node.path("state/peers").exists());

        for invalid_keys_file in [FLEET_SECRET, &key.reveal()[..80]] {
            assert!(!write_and_reload(node, "keys", invalid_keys_file));
            for path in ["/metrics", "/status", "/healthz", "/readyz"] {
                let (_, body) = http_get(node.wait_for_http_address(), path);
                assert_no_secret_leaked(&key, path, body);
            }
        }

        let command_line = fs::read(format!("/proc/{}/cmdline", node.id())).unwrap();
        assert_no_secret_leaked(&key, "the command line", command_line);
        assert_core_dumps_disabled(node.id());
    }

    for node in &mut fleet.nodes {
        assert!(node.terminate().success());
        assert_no_secret_leaked(&key, "the log", node.read_log());

        assert_eq!(read_mode(&node.path("state")), 0o700);
        assert!(node.path("state/snapshot").exists());
        for entry in fs::read_dir(node.path("state")).unwrap() {
            let path = entry.unwrap().path();
            assert_eq!(read_mode(&path), 0o600, "{path:?}");
            assert_no_secret_leaked(&key, &path.to_string_lossy(), fs::read(&path).unwrap());
        }
    }
}

#[test]
fn misplaced_secret_is_not_echoed_in_errors() {
    let key = create_known_key(AuthMethod::Aes);
    let key_text: &str = &key.reveal();
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("keys"), key_text).unwrap();
    // Runs `r-server check` with `args`, after writing `file_contents` to the file named `file`.
    let assert_rejected_without_leak = |args: &str, file_contents: &str| {
        fs::write(directory.path().join("file"), file_contents).unwrap();
        let output = create_command("r-server")
            .arg("check")
            .args(args.split(' '))
            .current_dir(&directory)
            .output()
            .unwrap();
        assert!(
            !output.status.success() && !output.stderr.is_empty(),
            "{args}: {output:?}"
        );
        assert_no_secret_leaked(&key, args, [output.stdout, output.stderr].concat());
    };

    for args in [
        &format!("--keys {key_text}"),
        &format!("--keys keys {key_text}"),
        &format!("--keys keys --peer {key_text}"),
        &format!("--keys keys --fleet-secret {FLEET_SECRET}"),
        "--config keys",
    ] {
        assert_rejected_without_leak(args, "");
    }

    for keys_file in [
        FLEET_SECRET,
        &format!("{key_text} {key_text}"),
        &format!("KEY={key_text}"),
        &format!("{}x", key_text.to_uppercase()),
    ] {
        assert_rejected_without_leak("--keys file", keys_file);
    }

    for secret_file in [&FLEET_SECRET[..30], key_text] {
        assert_rejected_without_leak("--keys keys --fleet-secret file", secret_file);
    }

    for config in [
        FLEET_SECRET,
        &format!("keys = ['{key_text}']"),
        &format!("[tenant.{key_text}]"),
    ] {
        assert_rejected_without_leak("--config file", config);
    }

    for config in [
        format!("fleet_secret = '{FLEET_SECRET}'"),
        format!("fleet_secret = '{}'", &FLEET_SECRET[1..]),
        format!("fleet_secret = ['{FLEET_SECRET}']"),
        format!("secret = '{FLEET_SECRET}'"),
    ] {
        assert_rejected_without_leak("--keys keys --config file", &config);
    }
}

#[test]
fn existing_files_and_symlinks_in_state_directory_are_not_written_through() {
    let key = generate_key();
    let state_directory = TempDir::new().unwrap();
    let state_path = state_directory.path();
    let link_target = state_path.join("unrelated");
    fs::write(&link_target, "original").unwrap();
    for file_name in ["lock", "server-id.new"] {
        symlink(&link_target, state_path.join(file_name)).unwrap();
    }
    let world_readable_file = state_path.join("snapshot.new");
    fs::write(&world_readable_file, "").unwrap();
    fs::set_permissions(&world_readable_file, Permissions::from_mode(0o644)).unwrap();

    let mut node = Node::builder(&key).symlink("state", state_path).start();
    Probe::new(&key, node.address()).request_resources(&[create_resource("job", 9, HOUR)]);
    assert!(node.terminate().success());

    assert_eq!(fs::read_to_string(link_target).unwrap(), "original");
    assert_eq!(read_mode(&state_path.join("snapshot")), 0o600);
}

/// The secret file has no comment syntax. A line that starts with `#` must be rejected, or else a
/// commented-out secret would become a valid secret that starts with `#`.
#[test]
fn commented_out_fleet_secret_is_rejected() {
    let mut node = Node::builder(&generate_key()).peers(&[]).start();
    let separator_line = "#".repeat(40);
    let random_line = "#k!3}x%Q@7v^Lp&0z(Rw)8c;Tn,5b?Hs";
    let valid_secret = "0123456789abcdef".repeat(4);

    for (secret_file, is_valid) in [
        (format!("#{FLEET_SECRET}\n{valid_secret}"), false),
        (format!("{FLEET_SECRET}\n#{valid_secret}"), false),
        (format!("{separator_line}\n{valid_secret}"), false),
        (format!("#\t{valid_secret}"), false),
        (format!("#{valid_secret}"), false),
        (format!("{random_line}\n{valid_secret}"), false),
        (format!("k{random_line}\n{valid_secret}"), true),
    ] {
        assert_eq!(
            write_and_reload(&mut node, "secret", &secret_file),
            is_valid,
            "{secret_file}"
        );
    }
}
