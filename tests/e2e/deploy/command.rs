//! Runs commands that must succeed.

use std::process::Command;

/// Runs `command`, asserts that it succeeds, and returns its trimmed stdout.
#[track_caller]
pub fn capture_stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?} failed:\n{stdout}\n{stderr}"
    );
    stdout.trim().to_owned()
}
