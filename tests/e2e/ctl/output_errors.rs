//! The exit code of `r-ctl` when its output cannot be written.

use std::fs::File;
use std::io;
use std::process::Stdio;

use r_harness::{Fleet, generate_key};

use super::runner::{
    EXIT_NEGATIVE, EXIT_SUCCESS, EXIT_USAGE, RunCommand, create_call_command, create_ctl_command,
};

/// Returns the write end of a pipe whose read end is closed.
fn create_broken_pipe() -> io::PipeWriter {
    let (_, writer) = io::pipe().unwrap();
    writer
}

#[test]
fn broken_pipe_does_not_change_exit_code() {
    let fleet = Fleet::start(&generate_key());
    let cases = [
        (create_ctl_command("key new"), EXIT_SUCCESS),
        (create_ctl_command("--help"), EXIT_SUCCESS),
        (create_ctl_command("key show"), EXIT_USAGE),
        (create_call_command(&fleet, "check job=1/1h"), EXIT_SUCCESS),
        (create_call_command(&fleet, "check job=1/1h"), EXIT_NEGATIVE),
    ];

    for (mut command, expected_code) in cases {
        let status = command
            .stdin(Stdio::null())
            .stdout(create_broken_pipe())
            .stderr(create_broken_pipe())
            .status()
            .unwrap();
        assert_eq!(
            status.code(),
            Some(expected_code),
            "{:?}",
            command.get_args()
        );
    }
}

#[test]
fn key_new_fails_when_stdout_is_full() {
    let full_device = File::options().write(true).open("/dev/full").unwrap();

    let output = create_ctl_command("key new").stdout(full_device).run();

    output.assert_error(EXIT_USAGE, "cannot write");
}
