//! `r-server check`, the config file, and settings that depend on the host.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use r_harness::{
    Node, NodeBuilder, Process, create_command, find_free_address, generate_key, http_get,
    read_total_memory_bytes, wait_until, wrap_command,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::full_pipe::FullPipe;
use crate::support::log_messages::SERVING;
use crate::support::repository::{read_first_code_block, read_repository_file};

const CONFIGURATION_PAGE: &str = "docs/reference/configuration.md";

/// Creates a directory with three files: `node.toml` with `config`, a fleet secret in `secret`,
/// and two keys in `keys`, the first of which has the tenant `shop`.
fn create_config_directory(config: &str) -> TempDir {
    let directory = TempDir::new().unwrap();
    let keys = format!(
        "{} shop\n{}",
        *generate_key().reveal(),
        *generate_key().reveal()
    );
    fs::write(directory.path().join("keys"), keys).unwrap();
    fs::write(directory.path().join("secret"), "s".repeat(32)).unwrap();
    fs::write(directory.path().join("node.toml"), config).unwrap();
    directory
}

/// Like [`create_config_directory`], for a node without peers. `extra_config` is appended.
fn create_standalone_directory(extra_config: &str) -> TempDir {
    let address = find_free_address();
    create_config_directory(&format!(
        "keys = 'keys'\nstate_dir = 'state'\nlisten = '{address}'\n{extra_config}"
    ))
}

fn create_server_command(subcommand: &str, directory: &TempDir) -> Command {
    let mut command = create_command("r-server");
    command
        .args([subcommand, "--config"])
        .arg(directory.path().join("node.toml"));
    command
}

/// Runs `r-server check` on `config`. Returns stdout if it is valid, and stderr if it is not.
fn check_config(config: &str) -> Result<String, String> {
    let directory = create_config_directory(config);

    let output = create_server_command("check", &directory).output().unwrap();

    assert_eq!(
        fs::read_dir(&directory).unwrap().count(),
        3,
        "`check` created a file"
    );
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("unexpected exit status: {output:?}"),
    }
}

/// Runs `setup_script` in the shell that the command line `shell` starts, then replaces that
/// shell with `r-server run`.
fn spawn_server_after_script(shell: &[&str], setup_script: &str, directory: &TempDir) -> Process {
    let server = create_server_command("run", directory);
    let mut command = Command::new(shell[0]);
    command
        .args(&shell[1..])
        .args(["-ec", &format!("{setup_script}; exec \"$@\""), "sh"])
        .arg(server.get_program())
        .args(server.get_args());
    Process::spawn(&mut command)
}

#[test]
fn documented_config_is_valid_with_unix_and_windows_line_endings() {
    let config = read_first_code_block(CONFIGURATION_PAGE, "toml");
    let windows_config = format!("\u{feff}{}", config.replace('\n', "  \r\n\r\n\t"));

    for text in [config, windows_config] {
        assert_eq!(
            check_config(&text).unwrap(),
            "ok keys=2 tenants=2 fleet_secrets=1\n"
        );
    }
}

#[test]
fn check_flushes_its_warnings_before_it_prints_the_summary() {
    let directory = create_config_directory("keys = 'keys'\ntenant.unknown.grant_all = true");
    let pipe = FullPipe::new();
    let command = create_server_command("check", &directory);

    // The warning cannot be written, so the flush lasts until its timeout of 1 s.
    let started_at = Instant::now();
    let mut process = Process::spawn(&mut wrap_command(&pipe.create_launcher(), &command));
    process.wait_for_log("ok keys=");

    assert!(started_at.elapsed() >= Duration::from_secs(1));
}

#[test]
fn documented_dns_config_is_valid() {
    let config = read_first_code_block("docs/operations/dns.md", "toml");

    check_config(&format!("keys = 'keys'\n{config}")).unwrap();
}

#[test]
fn every_flag_has_documented_config_key() {
    let page = read_repository_file(CONFIGURATION_PAGE);
    // The error for an unknown key lists the valid ones.
    let unknown_key_error = check_config("unknown = 1").unwrap_err();
    let command = r_server::command();
    let flags: Vec<_> = command
        .find_subcommand("run")
        .unwrap()
        .get_arguments()
        .filter_map(|argument| argument.get_long())
        .filter(|&flag| flag != "config")
        .collect();
    assert!(flags.contains(&"listen"));

    for flag in flags {
        let config_key = format!("`{}`", flag.replace('-', "_"));
        assert!(
            unknown_key_error.contains(&config_key),
            "{config_key} is not a config key"
        );
        assert!(page.contains(&config_key), "{config_key} is not documented");
    }
}

#[test]
fn check_names_cause_of_each_config_error() {
    let dns_config = "fleet_secret = 'secret'\ndomain = 'a.test'\ndns_listen = '127.0.0.1:53'";
    let cases = [
        ("wrokers = 2", "line 2: unknown field `wrokers`"),
        ("listen = ['127.0.0.1']", "line 2: invalid socket address"),
        ("workers =\u{a0}2", "line 2: replace the no-break space"),
        ("workers\u{a0}= 2", "line 2: replace the no-break space"),
        ("max_memory = 512", "write a unit"),
        ("max_log_size = 512", "--max-log-size must be at least"),
        ("max_memory = '2 gallons'", "line 2"),
        ("server_id = 's-2'", "line 2: expected an integer or"),
        ("log_format = 'xml'", "line 2: unknown variant"),
        ("fleet_secret = 'absent'", "/absent: No such file"),
        ("fleet_secret = 'keys'", "an API key, not a fleet secret"),
        ("fleet_secret = '/dev/zero'", "over 64 MiB"),
        ("peer = 'a.test:1'", "--fleet-secret"),
        ("[tenant]\ngrant_all = true", "line 3"),
        ("[tenant.shop]\nbuckets = -1", "line 3"),
        ("[tenant.shop]\nwindow = 30", "line 3: time unit needed"),
        (
            "[tenant.shop]\nwindow = '30M'",
            "line 3: the unit M is ambiguous",
        ),
        ("[tenant.shop]\nworkers = 1", "line 3: unknown field"),
        ("dns_listen = '127.0.0.1:53'", "--domain"),
        (dns_config, "--publish"),
        (
            &format!("{dns_config}\npublish = '2001:db8::1'"),
            "--dns-ipv6",
        ),
    ];

    for (config, expected_error) in cases {
        let error = check_config(&format!("keys = 'keys'\n{config}")).unwrap_err();
        assert!(error.contains(expected_error), "{config}: {error}");
    }
}

#[test]
fn json_log_format_applies_to_every_line_including_fatal_errors() {
    let directory = create_standalone_directory("log_format = 'json'");
    let mut node = Process::spawn(&mut create_server_command("run", &directory));
    wait_until("the node to serve", || {
        node.read_log().contains("\"serving\"")
    });

    let mut conflicting_node = Process::spawn(&mut create_server_command("run", &directory));
    assert!(!conflicting_node.wait_for_exit().success());
    assert!(node.terminate().success());

    let log = node.read_log() + &conflicting_node.read_log();
    let records: Vec<Value> = log.lines().map(|line| line.parse().unwrap()).collect();
    assert!(records.iter().any(|record| record["server_id"].is_string()));
    assert_eq!(records.last().unwrap()["level"], "ERROR");
}

#[test]
fn syslog_priority_prefix_is_written_only_to_journald() {
    // `JOURNAL_STREAM` holds the device and inode of the stream that journald reads.
    for (journal_stream, is_journald) in [("$(stat -Lc %d:%i /dev/stderr)", true), ("1:1", false)] {
        let directory = create_standalone_directory("");
        let setup_script = format!("export JOURNAL_STREAM={journal_stream}");

        let mut node = spawn_server_after_script(&["sh"], &setup_script, &directory);

        node.wait_for_log(SERVING);
        assert_eq!(
            node.read_log().contains(&format!("\n<6>{SERVING}")),
            is_journald
        );
    }
}

/// The memory limit defaults to half of the machine's memory, and state may use half of the limit.
#[test]
fn memory_limit_comes_from_flag_or_machine_memory() {
    let get_state_limit_bytes = |builder: NodeBuilder| {
        builder
            .flag("--http", 0)
            .start()
            .get_metric("r_server_max_memory_bytes") as u64
    };

    let builder = Node::builder(&generate_key()).flag("--max-memory", "64MiB");
    assert_eq!(get_state_limit_bytes(builder), 32 << 20);

    let default_limit_bytes = get_state_limit_bytes(Node::builder(&generate_key()));
    assert!((1..=read_total_memory_bytes() / 4).contains(&default_limit_bytes));
}

/// A kernel has the memory controller in only one cgroup version, so the test mocks the files.
#[test]
#[ignore = "needs root"]
fn memory_limit_follows_cgroup_v1_and_v2() {
    let prelude = r#"
        mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup
        write() { mkdir -p $(dirname $1); echo $2 >$1; }
        join() { printf '%s\n' "$@" >self; mount --bind self /proc/$$/cgroup; }
        low=268435456 high=536870912"#;
    let cgroup_scripts = [
        // Version 2: a service with `memory.max`, one with `memory.high`, and one whose parent
        // slice has a lower limit.
        "write a/memory.max max; write a/b/memory.max $low; join 0::/a/b",
        "write a/memory.max $high; write a/memory.high $low; join 0::/a",
        "write a/memory.max $low; write a/b/memory.max $high; join 0::/a/b",
        // Version 2: a cgroup without its own memory controller, and a container.
        "write a/memory.max $low; mkdir a/b; join 0::/a/b",
        "write memory.max $low; join 0::/",
        // Version 1: a service, and a container.
        "write memory/a/memory.limit_in_bytes $low; join 5:cpu:/b 4:memory:/a 0::/",
        "write memory/memory.limit_in_bytes $low; join 4:memory:/docker/a",
    ];

    for cgroup_script in cgroup_scripts {
        let http_address = find_free_address();
        let directory = create_standalone_directory(&format!("http = '{http_address}'"));
        let setup_script = format!("{prelude}\n{cgroup_script}");
        let mut node =
            spawn_server_after_script(&["unshare", "--mount", "sh"], &setup_script, &directory);
        node.wait_for_log(SERVING);

        // A quarter of `$low`, which is 256 MiB.
        let status: Value = http_get(http_address, "/status").1.parse().unwrap();
        assert_eq!(status["memory"]["limit"], 64 << 20, "{cgroup_script}");
    }
}

#[test]
#[ignore = "needs root"]
fn server_id_is_derived_from_host_name() {
    let directory = create_standalone_directory("server_id = 'hostname'");
    let spawn_with_host_name = |host_name: &str| {
        spawn_server_after_script(
            &["unshare", "--uts", "sh"],
            &format!("hostname {host_name}"),
            &directory,
        )
    };

    assert_eq!(spawn_with_host_name("s-0").wait_for_log(SERVING), "0");

    let mut misnamed_node = spawn_with_host_name("web-2");
    assert!(!misnamed_node.wait_for_exit().success());
    assert!(misnamed_node.read_log().contains("\"web-2\""));
}
