//! Logging to stderr, as text, as JSON or for the systemd journal.
//!
//! Logging never waits for stderr. Lines go through a bounded queue to a writer thread, and are
//! dropped and counted while that queue is full.

mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt;
use std::fs::File;
use std::io::{IsTerminal, Write, stderr};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use serde::Deserialize;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use queue::{LineWriter, LogQueue};

/// How long an exiting process waits for its queued lines. A working stderr takes milliseconds.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: LogQueue = LogQueue::new();

/// Whether the writer thread runs. The first use starts it.
static HAS_WRITER_THREAD: LazyLock<bool> = LazyLock::new(|| {
    let report_overflow = |dropped_lines| {
        tracing::warn!(
            dropped_lines,
            "log lines were dropped while stderr was blocked"
        );
    };
    thread::Builder::new()
        .name("log".into())
        .spawn(move || QUEUE.run_writer(stderr(), report_overflow))
        .is_ok()
});

/// Set while a fatal error is logged, so that it is queued even if the queue is full.
static IS_LOGGING_FATAL_ERROR: AtomicBool = AtomicBool::new(false);

/// The format of a log line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    /// Time, level, message and fields.
    Text,
    /// A syslog priority prefix, message and fields. The journal adds the time.
    Journal,
    /// One JSON object a line.
    Json,
}

/// Installs the process's logger, and returns the format in use.
///
/// Without a `format`, it is `Journal` if stderr is the journal and `Text` otherwise. `RUST_LOG`
/// replaces `default_filter`. Call [`flush_log`] or [`report_fatal_error`] before exiting.
pub fn init_logging(format: Option<LogFormat>, default_filter: &str) -> LogFormat {
    let format = format.unwrap_or(match is_stderr_journal() {
        Some(true) => LogFormat::Journal,
        _ => LogFormat::Text,
    });
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| default_filter.into());
    // If the thread cannot be started, the queue fills and further lines are counted as dropped.
    LazyLock::force(&HAS_WRITER_THREAD);
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(|| LineWriter {
            queue: &QUEUE,
            is_fatal: IS_LOGGING_FATAL_ERROR.load(Relaxed),
        })
        .with_ansi(format == LogFormat::Text && stderr().is_terminal())
        .with_target(false)
        // Internal errors would be written to stderr directly, which can block or panic.
        .log_internal_errors(false);

    match format {
        LogFormat::Text => subscriber.init(),
        LogFormat::Journal => subscriber.event_format(JournalFormat).init(),
        LogFormat::Json => subscriber.json().flatten_event(true).init(),
    }
    format
}

/// Waits until the queued lines have been written, but at most for one second.
pub fn flush_log() {
    if *HAS_WRITER_THREAD {
        QUEUE.wait_until_empty(FLUSH_TIMEOUT);
    }
}

/// Returns the number of log lines that were dropped because stderr was blocked or failed.
pub fn get_dropped_line_count() -> u64 {
    QUEUE.dropped_count()
}

/// Replaces the default panic hook, which waits for stderr without a timeout, by one that queues
/// the message after the earlier lines and flushes them.
pub fn install_panic_hook() {
    std::panic::set_hook(Box::new(|panic_info| {
        let thread = thread::current();
        let mut message = format!(
            "thread '{}' {panic_info}\n",
            thread.name().unwrap_or("<unnamed>")
        );
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            message += &backtrace.to_string();
        }
        write_fatal_message(&message);
    }));
}

/// Formats an error and its causes on one line.
///
/// Control characters become spaces, so that text quoted from a file can neither forge a log line
/// nor send escape sequences to a terminal.
pub fn format_error(error: &anyhow::Error) -> String {
    format!("{error:#}").replace(char::is_control, " ")
}

/// Reports the error that ends `program`, and returns the exit code for it.
///
/// It flushes the log. With [`LogFormat::Text`] it also works before [`init_logging`].
pub fn report_fatal_error(program: &str, error: &anyhow::Error, format: LogFormat) -> ExitCode {
    let message = format_error(error);
    match format {
        LogFormat::Text => write_fatal_message(&format!("{program}: {message}\n")),
        LogFormat::Journal | LogFormat::Json => {
            IS_LOGGING_FATAL_ERROR.store(true, Relaxed);
            tracing::error!("{message}");
            IS_LOGGING_FATAL_ERROR.store(false, Relaxed);
            flush_log();
        }
    }
    ExitCode::FAILURE
}

/// Queues `message` even if the queue is full, and flushes the log.
fn write_fatal_message(message: &str) {
    if *HAS_WRITER_THREAD {
        QUEUE.push_line(message.as_bytes(), true);
        flush_log();
    } else {
        let _ = stderr().write_all(message.as_bytes());
    }
}

/// A process inherits `JOURNAL_STREAM` even if its stderr is redirected, so systemd.exec(5) says to
/// compare the variable with the device and inode of stderr.
fn is_stderr_journal() -> Option<bool> {
    let stream = std::env::var("JOURNAL_STREAM").ok()?;
    let file = File::from(stderr().as_fd().try_clone_to_owned().ok()?);
    let metadata = file.metadata().ok()?;
    Some(stream == format!("{}:{}", metadata.dev(), metadata.ino()))
}

/// Writes [`LogFormat::Journal`].
struct JournalFormat;

impl<S, N> FormatEvent<S, N> for JournalFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let priority = match *event.metadata().level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        write!(writer, "<{priority}>")?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
