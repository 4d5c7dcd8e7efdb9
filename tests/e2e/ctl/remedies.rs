//! Checks each command, flag, variable and setting in the remedies of `r-ctl doctor`.

use std::fs;

use r_harness::{create_command, generate_key};
use tempfile::TempDir;

use super::runner::{EXIT_USAGE, RunCommand, create_ctl_command};
use crate::support::repository::read_repository_file;

/// The quoted text that is not a setting, each with the file that defines it and text in that file.
#[rustfmt::skip]
const OTHER_NAMES: [(&str, &str, &str); 5] = [
    ("systemctl start r-server", SYSTEMD_UNIT, "ExecStart="),
    ("systemctl reload r-server", SYSTEMD_UNIT, "ExecReload="),
    ("peers", "crates/r-server/src/storage/peers_file.rs", "= \"peers\""),
    ("Policy::unit", "crates/r-client/src/delivery/policy.rs", "pub unit:"),
    ("KEY RIGHT_TENANT from=WRONG_TENANT", "docs/operations/rotating-keys.md", "from="),
];
const SYSTEMD_UNIT: &str = "deploy/debian/root/usr/lib/systemd/system/r-server.service";

/// Whether `r-server` knows the config file's `key`, which may be dotted.
fn is_config_key(key: &str) -> bool {
    let directory = TempDir::new().unwrap();
    // No setting takes this value, so the error is about the value unless the key is unknown.
    fs::write(
        directory.path().join("config.toml"),
        format!("{key} = [[]]"),
    )
    .unwrap();
    let output = create_command("r-server")
        .args(["check", "--config", "config.toml"])
        .current_dir(&directory)
        .run();
    let error = output.stderr();
    error.contains("config.toml, line 1") && !error.contains("unknown field")
}

fn has_flags<'a>(subcommand: &str, words: impl IntoIterator<Item = &'a str>) -> bool {
    let command = r_ctl::command();
    command
        .find_subcommand(subcommand)
        .is_some_and(|subcommand| {
            let mut flags = words.into_iter().filter_map(|word| word.strip_prefix("--"));
            flags.all(|flag| {
                subcommand
                    .get_arguments()
                    .any(|argument| argument.get_long() == Some(flag))
            })
        })
}

/// Whether `doctor` rejects an invalid value of the variable `name`, and so reads it.
fn is_client_variable(name: &str) -> bool {
    let output = create_ctl_command("doctor --timeout 1ms")
        .env("RATELIMITLY_AUTH_KEY", &*generate_key().reveal())
        .env("RATELIMITLY_TENANT", "fleet.test")
        // Nothing listens here.
        .env(
            "RCLIENT_DNS_SERVER",
            r_harness::find_free_address().to_string(),
        )
        .env(name, "not valid")
        .run();
    output.exit_code() == Some(EXIT_USAGE)
}

fn is_quoted_name_defined(name: &str) -> bool {
    if let Some((_, path, text)) = OTHER_NAMES.iter().find(|(other, ..)| *other == name) {
        return read_repository_file(path).contains(text);
    }
    match name.split(' ').collect::<Vec<_>>()[..] {
        ["r-ctl", subcommand, ref words @ ..] => has_flags(subcommand, words.iter().copied()),
        // These commands belong to systemd.
        ["timedatectl"] | ["journalctl", "-u", "r-server"] => true,
        [key] => is_config_key(key),
        _ => false,
    }
}

/// Returns the names in `remedy` that do not exist. An unquoted flag is one of `doctor`.
fn find_undefined_names(remedy: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for (index, text) in remedy.split('`').enumerate() {
        if index % 2 == 1 {
            names.extend(Some(text).filter(|name| !is_quoted_name_defined(name)));
            continue;
        }
        let words = text.split([' ', ',', '.', ';', '(', ')']);
        names.extend(words.filter(|word| {
            !has_flags("doctor", [*word]) || (word.contains('_') && !is_client_variable(word))
        }));
    }
    names
}

#[test]
fn every_name_in_a_remedy_exists() {
    let invalid_remedy = "Set `http_port`, `tenant.NAME.leases` or RCLIENT_TYPO, pass --port, or run `r-ctl dns --all`.";
    assert_eq!(
        find_undefined_names(invalid_remedy),
        [
            "http_port",
            "tenant.NAME.leases",
            "RCLIENT_TYPO",
            "--port",
            "r-ctl dns --all"
        ]
    );

    let remedies = r_ctl::list_remedies();
    assert!(remedies.len() > 20);
    for remedy in remedies {
        assert_eq!(find_undefined_names(remedy), [""; 0], "{remedy}");
    }
}
