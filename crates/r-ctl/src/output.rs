//! Writing to stdout and stderr, formatting of values, and exit codes.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use r_service::status::NodeState;

/// The process's exit code. The values are documented, and scripts depend on them.
#[derive(Clone, Copy)]
pub enum ExitStatus {
    Success = 0,
    /// `check` or `record` was refused, or `status` or `doctor` found a fault.
    RefusedOrUnhealthy = 1,
    /// An argument, key or setting is invalid, or the output cannot be written.
    UsageError = 2,
    /// No server replied, or DNS listed none.
    NoDecision = 3,
}

/// Writes `line` to stdout. A broken pipe is ignored, so that it does not change the exit code.
pub fn print_line(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to stdout"),
    }
}

/// Writes an error, a warning or a prompt to stderr, after the program's name.
pub fn print_to_stderr(message: impl Display) {
    let _ = writeln!(io::stderr(), "r-ctl: {message}");
}

/// Escapes control characters, bidi overrides and everything else that is not printable. Quotes and
/// backslashes are unchanged, so that text that is quoted for a shell can be pasted.
pub fn escape_text(text: &str) -> String {
    const QUOTING_CHARACTERS: [char; 3] = ['\'', '"', '\\'];
    let mut escaped = String::new();
    for segment in text.split_inclusive(QUOTING_CHARACTERS) {
        let unquoted = segment.trim_end_matches(QUOTING_CHARACTERS);
        escaped.extend(unquoted.escape_debug());
        escaped += &segment[unquoted.len()..];
    }
    escaped
}

/// Formats `state` as words, such as `catching up`.
pub fn format_state(state: NodeState) -> String {
    state.as_str().replace('_', " ")
}

/// Formats a duration in the syntax that the flags accept, such as `3d 4h`. Days are formatted here
/// because humantime would convert them to months of 30.44 days.
pub fn format_duration_ms(duration_ms: u64) -> String {
    const DAY_MS: u64 = 24 * 60 * 60 * 1000;
    let days = duration_ms / DAY_MS;
    let remainder_ms = duration_ms % DAY_MS;
    let remainder = humantime::format_duration(Duration::from_millis(remainder_ms));

    match (days, remainder_ms) {
        (0, _) => remainder.to_string(),
        (_, 0) => format!("{days}d"),
        _ => format!("{days}d {remainder}"),
    }
}

/// Formats a bucket's remaining tokens, and the time until all of its usage expires unless that is
/// 0.
pub fn format_bucket_usage(remaining: u64, limit: u64, empty_after_ms: u64) -> String {
    let usage = format!("{remaining} of {limit} left");
    match empty_after_ms {
        0 => usage,
        _ => format!(
            "{usage}, all back in {}",
            format_duration_ms(empty_after_ms)
        ),
    }
}
