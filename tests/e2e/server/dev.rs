//! `r-server dev`, and the shell snippets that it prints.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use r_harness::{Process, create_command, wait_for, wait_until};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::fleet::format_policy_unit;
use crate::support::python::install_python_client;
use crate::support::repository::resolve_repository_path;

/// Links the programs into `bin_directory` as if installed, starts `r-server dev`, and waits for
/// its last snippet. `home_directory` is every directory to which it could write.
fn start_dev_server(bin_directory: &TempDir, home_directory: &TempDir) -> Process {
    for program in ["r-server", "r-ctl"] {
        symlink(
            create_command(program).get_program(),
            bin_directory.path().join(program),
        )
        .unwrap();
    }

    let mut command = Command::new(bin_directory.path().join("r-server"));
    command
        .arg("dev")
        .current_dir(home_directory)
        .env_clear()
        .env("HOME", home_directory.path())
        .env("TMPDIR", home_directory.path());
    let mut server = Process::spawn(&mut command);
    server.wait_for_log("println!");
    server
}

#[test]
fn printed_snippets_run_in_shell() {
    // The space tests that the snippets quote their paths.
    let bin_directory = TempDir::with_prefix("my programs").unwrap();
    let home_directory = TempDir::new().unwrap();
    let python = install_python_client();
    let server = start_dev_server(&bin_directory, &home_directory);
    let startup_output = server.read_log();
    for decision in ["granted, 2 left", "granted, 0 left", "refused, retry in"] {
        assert!(
            startup_output.contains(decision),
            "the output lacks `{decision}`"
        );
    }

    let find_snippet = |title: &str| {
        startup_output
            .split("\n\n")
            .find(|snippet| snippet.starts_with(title))
            .unwrap()
    };
    let run_snippet = |title: &str| {
        let script = format!("{}\n{}", find_snippet("# Paste"), find_snippet(title));
        let output = Command::new("/bin/sh")
            .env_clear()
            .env("PATH", python.parent().unwrap())
            .args(["-c", &script])
            .output()
            .unwrap();
        println!("{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };

    // The snippets are retried because their default timeouts can expire on a busy machine.
    wait_until("a decision for the Python snippet", || {
        run_snippet("# Python").starts_with("granted: ")
    });
    let ctl_output = wait_for("a decision for the r-ctl snippet", || {
        let output = run_snippet("# r-ctl");
        (output.starts_with("granted") || output.starts_with("refused")).then_some(output)
    });
    assert!(ctl_output.contains("p99"), "{ctl_output}");
    wait_until("the shared bucket to fill", || {
        run_snippet("# Python") == "granted: False\n"
    });
    assert_eq!(
        server.read_log(),
        startup_output,
        "unexpected output after startup"
    );
}

/// For each subcommand of `r-ctl`: its name, its arguments, and text that it prints. The shell has
/// the variables `RULES`, `NODE`, `HTTP` and `UNIT`.
#[rustfmt::skip]
const CTL_CASES: &[(&str, &str, &str)] = &[
    ("key", "new", "rl-"),
    ("secret", "new", "\n"),
    ("check", "a=1000/1h --unit $UNIT", "granted"),
    ("peek", "login:alice=3/1m --unit $UNIT", "of 3 left"),
    ("record", "a=1000/1h --unit $UNIT", "recorded"),
    ("credit", "a=1000/1h --unit $UNIT", "tokens freed: 1"),
    ("reset", "a=1000/1h --unit $UNIT", "tokens freed: "),
    ("report", "db=1ms --unit $UNIT", ""),
    ("rule", "peek \"$RULES\" api identity=1 --unit $UNIT", "60 of 60 left"),
    ("explain", "\"$RULES\" identity=1 --unit $UNIT", "Not throttled"),
    ("dns", "--server $NODE --unit $UNIT", " s-1.fleet.test."),
    ("status", "--interval 10ms", "serving, oldest"),
    ("status", "--interval 10ms $HTTP", "serving, oldest"),
    ("doctor", "--unit $UNIT", "faults: 0, warnings: 0"),
    ("bench", "--duration 100ms --concurrency 4 --unit $UNIT", "p99"),
    ("top", "--json --unit $UNIT", "\"busiest\":"),
];

#[test]
fn every_ctl_command_works_from_the_pasted_exports() {
    let bin_directory = TempDir::new().unwrap();
    let home_directory = TempDir::new().unwrap();
    let server = start_dev_server(&bin_directory, &home_directory);
    let startup_output = server.read_log();
    let exports = startup_output
        .split("\n\n")
        .find(|snippet| snippet.starts_with("# Paste"))
        .unwrap();
    let first_node_line = startup_output
        .lines()
        .find(|line| line.contains(" udp "))
        .unwrap();
    let [_, _, udp_address, metrics_url] =
        first_node_line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        panic!("unexpected line: {first_node_line}");
    };
    let create_shell = |subcommand: &str, args: &str| {
        let mut shell = Command::new("/bin/sh");
        shell
            .env_clear()
            .env("PATH", bin_directory.path())
            .env(
                "RULES",
                resolve_repository_path("crates/r-tower/examples/saas.toml"),
            )
            .env("NODE", udp_address)
            .env("HTTP", metrics_url.split('/').nth(2).unwrap())
            .env("UNIT", format_policy_unit())
            .args(["-c", &format!("{exports}\nexec r-ctl {subcommand} {args}")]);
        shell
    };

    for subcommand in r_ctl::command().get_subcommands() {
        let name = subcommand.get_name();
        if name == "console" {
            Process::spawn(&mut create_shell(name, "")).wait_for_log("http://127.0.0.1:");
            continue;
        }

        let cases: Vec<_> = CTL_CASES.iter().filter(|case| case.0 == name).collect();
        assert!(!cases.is_empty(), "CTL_CASES lacks `r-ctl {name}`");
        for (_, args, expected_text) in cases {
            wait_until(
                &format!("`r-ctl {name}` to print {expected_text:?}"),
                || {
                    let output = create_shell(name, args).output().unwrap();
                    println!("{output:?}");
                    output.status.success()
                        && String::from_utf8_lossy(&output.stdout).contains(expected_text)
                },
            );
        }
    }
}

#[test]
fn signal_stops_server_without_leaving_files() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let bin_directory = TempDir::new().unwrap();
        let home_directory = TempDir::new().unwrap();
        let mut server = start_dev_server(&bin_directory, &home_directory);
        let startup_output = server.read_log();
        assert!(startup_output.starts_with("Three nodes are up."));

        server.send_signal(signal);

        assert!(server.wait_for_exit().success());
        assert_eq!(server.read_log(), startup_output);
        assert_eq!(fs::read_dir(&home_directory).unwrap().count(), 0);
    }
}
