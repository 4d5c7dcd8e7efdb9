//! Builds and runs `r-ctl` commands, and checks their exit codes and output.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::{Command, Output};

use r_harness::{Fleet, create_command};
use serde_json::Value;

use crate::support::fleet::{format_policy_unit, set_fleet_env};

// The exit codes of r-ctl.
pub const EXIT_SUCCESS: i32 = 0;
/// A request was refused, or `status` or `doctor` found a fault.
pub const EXIT_NEGATIVE: i32 = 1;
/// Invalid arguments or input, or output that cannot be written.
pub const EXIT_USAGE: i32 = 2;
/// The fleet could not be reached.
pub const EXIT_NO_DECISION: i32 = 3;

/// Returns an `r-ctl` command with the whitespace-separated `args` and no fleet configured.
pub fn create_ctl_command(args: &str) -> Command {
    let mut command = create_command("r-ctl");
    command.args(args.split_whitespace());
    command
}

/// Returns an `r-ctl` command that discovers `fleet` through DNS and calls it over UDP.
pub fn create_call_command(fleet: &Fleet, args: &str) -> Command {
    let mut command = create_ctl_command(args);
    command.args(["--unit", &format_policy_unit()]);
    set_fleet_env(&mut command, fleet);
    command
}

/// Returns an `r-ctl` command that discovers `fleet` through DNS and reads its nodes' HTTP ports.
pub fn create_inspection_command(fleet: &Fleet, args: &str) -> Command {
    let http_port = fleet.nodes[0].wait_for_http_address().port();
    let mut command = create_ctl_command(&format!("{args} --http-port {http_port}"));
    set_fleet_env(&mut command, fleet);
    command
}

/// Adds a `--server` flag for each address, which replaces DNS discovery.
pub fn add_server_flags(command: &mut Command, addresses: &[SocketAddr]) {
    command.args(
        addresses
            .iter()
            .map(|address| format!("--server={address}")),
    );
}

/// Runs a command to completion and captures its output.
pub trait RunCommand {
    fn run_with_stdin(&mut self, input: &str) -> CommandOutput;

    fn run(&mut self) -> CommandOutput {
        self.run_with_stdin("")
    }
}

impl RunCommand for Command {
    fn run_with_stdin(&mut self, input: &str) -> CommandOutput {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(input.as_bytes()).unwrap();
        drop(writer);

        CommandOutput(self.stdin(reader).output().unwrap())
    }
}

/// The exit status and output of a finished command.
#[derive(Debug)]
pub struct CommandOutput(Output);

impl CommandOutput {
    pub fn exit_code(&self) -> Option<i32> {
        self.0.status.code()
    }

    pub fn is_success(&self) -> bool {
        self.0.status.success()
    }

    pub fn stdout(&self) -> &str {
        str::from_utf8(&self.0.stdout).unwrap()
    }

    pub fn stderr(&self) -> &str {
        str::from_utf8(&self.0.stderr).unwrap()
    }

    /// Asserts the exit code and returns stdout.
    #[track_caller]
    pub fn expect_exit(&self, expected_code: i32) -> String {
        assert_eq!(self.exit_code(), Some(expected_code), "{self:?}");
        self.stdout().to_owned()
    }

    /// Asserts the exit code and parses stdout as JSON.
    #[track_caller]
    pub fn expect_json(&self, expected_code: i32) -> Value {
        self.expect_exit(expected_code).parse().unwrap()
    }

    /// Asserts the exit code, that stdout is empty, and that stderr contains `expected_error`.
    #[track_caller]
    pub fn assert_error(&self, expected_code: i32, expected_error: &str) {
        assert_eq!(self.expect_exit(expected_code), "");
        let stderr = self.stderr();
        assert!(
            stderr.contains(expected_error),
            "stderr lacks `{expected_error}`: {stderr}"
        );
    }
}
