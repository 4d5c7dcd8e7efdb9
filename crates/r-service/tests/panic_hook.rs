//! The panic hook, in a child process that runs this test executable again.

use std::env;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use r_service::logging::{LogFormat, init_logging, install_panic_hook};

const LINE_COUNT_VARIABLE: &str = "LINES_BEFORE_PANIC";

/// In the child process, logs the requested number of lines and panics. Otherwise returns the
/// command that starts the child for `test_name`.
fn panic_or_create_command(test_name: &str, line_count: u32) -> Command {
    if let Ok(line_count) = env::var(LINE_COUNT_VARIABLE) {
        install_panic_hook();
        init_logging(Some(LogFormat::Text), "info");
        for index in 0..line_count.parse::<u32>().unwrap() {
            tracing::info!("line {index:>100}");
        }
        panic!("expected panic");
    }

    let mut command = Command::new(env::current_exe().unwrap());
    command
        // With captured output, the default panic hook would not write to stderr at all.
        .args(["--exact", test_name, "--nocapture"])
        .env_clear()
        .env(LINE_COUNT_VARIABLE, line_count.to_string())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    command
}

#[test]
fn panic_message_follows_the_queued_lines() {
    let output = panic_or_create_command("panic_message_follows_the_queued_lines", 100)
        .output()
        .unwrap();

    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(log.matches("INFO line").count(), 100, "{log}");
    assert!(log.ends_with("expected panic\n"), "{log}");
}

#[test]
fn panic_does_not_hang_on_a_full_pipe() {
    // The pipe is never read.
    let mut child = panic_or_create_command("panic_does_not_hang_on_a_full_pipe", 20_000)
        .spawn()
        .unwrap();

    let deadline = Instant::now() + Duration::from_secs(30);
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(101));
}
