//! A bounded queue of log lines, which one thread writes to a sink that may block.
//!
//! `tracing-appender` has a similar queue, but it bounds lines and not bytes, flushes only by
//! dropping a guard, which an aborting panic never does, and prints to stdout if that times out.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

/// About 2,000 ordinary lines, and four times a pipe's default capacity.
const MAX_QUEUED_BYTES: usize = 256 << 10;

/// The lines that have not been written yet. The lock is never held during a write.
pub(super) struct LogQueue {
    state: Mutex<QueueState>,
    line_queued: Condvar,
    line_finished: Condvar,
    dropped_count: AtomicU64,
}

struct QueueState {
    lines: VecDeque<Box<[u8]>>,
    /// The size of `lines` and of the line that is being written.
    queued_bytes: usize,
    /// The lines that did not fit since the queue was last empty.
    overflow_count: u64,
    /// Whether the writer is about to queue the line that reports an overflow.
    is_reporting_overflow: bool,
}

impl QueueState {
    fn is_empty(&self) -> bool {
        self.queued_bytes == 0 && !self.is_reporting_overflow
    }
}

impl LogQueue {
    pub const fn new() -> Self {
        Self {
            state: Mutex::new(QueueState {
                lines: VecDeque::new(),
                queued_bytes: 0,
                overflow_count: 0,
                is_reporting_overflow: false,
            }),
            line_queued: Condvar::new(),
            line_finished: Condvar::new(),
            dropped_count: AtomicU64::new(0),
        }
    }

    /// Returns the number of lines that did not fit in the queue or could not be written.
    pub fn dropped_count(&self) -> u64 {
        self.dropped_count.load(Relaxed)
    }

    /// Queues `line`, or drops it if the queue is full and `is_fatal` is false.
    pub fn push_line(&self, line: &[u8], is_fatal: bool) {
        let mut state = self.state.lock();
        if state.queued_bytes >= MAX_QUEUED_BYTES && !is_fatal {
            state.overflow_count += 1;
            self.dropped_count.fetch_add(1, Relaxed);
            return;
        }

        state.queued_bytes += line.len();
        state.lines.push_back(line.into());
        drop(state);
        self.line_queued.notify_one();
    }

    /// Waits up to `timeout` for the queue to become empty. Returns whether it did.
    pub fn wait_until_empty(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        self.line_finished
            .wait_while_for(&mut state, |state| !state.is_empty(), timeout);
        state.is_empty()
    }

    /// Writes queued lines to `sink`, and never returns. When the queue has overflowed and then
    /// drained, it calls `report_overflow` with the number of lines that were dropped.
    pub fn run_writer(&self, mut sink: impl Write, report_overflow: impl Fn(u64)) -> ! {
        loop {
            let line = self.wait_for_line();
            if sink.write_all(&line).is_err() {
                self.dropped_count.fetch_add(1, Relaxed);
            }

            let mut state = self.state.lock();
            state.queued_bytes -= line.len();
            if state.lines.is_empty() {
                let overflow_count = std::mem::take(&mut state.overflow_count);
                if overflow_count > 0 {
                    state.is_reporting_overflow = true;
                    MutexGuard::unlocked(&mut state, || report_overflow(overflow_count));
                    state.is_reporting_overflow = false;
                }
                self.line_finished.notify_all();
            }
        }
    }

    fn wait_for_line(&self) -> Box<[u8]> {
        let mut state = self.state.lock();
        loop {
            if let Some(line) = state.lines.pop_front() {
                return line;
            }
            self.line_queued.wait(&mut state);
        }
    }
}

/// Queues each write as one line. The subscriber formats a whole event before it writes.
pub(super) struct LineWriter {
    pub queue: &'static LogQueue,
    pub is_fatal: bool,
}

impl Write for LineWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.queue.push_line(line, self.is_fatal);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    const TEST_TIMEOUT: Duration = Duration::from_secs(30);

    #[test]
    fn full_queue_drops_and_reports_the_excess_but_keeps_order_and_fatal_lines() {
        static QUEUE: LogQueue = LogQueue::new();
        const LINE_COUNT: u64 = 2000;
        let format_line = |index| format!("{index:01023}");
        let (reader, writer) = io::pipe().unwrap();

        // No line is written until the writer starts, so exactly the first 256 lines of 1 KiB fit.
        for index in 0..LINE_COUNT {
            QUEUE.push_line((format_line(index) + "\n").as_bytes(), false);
        }
        QUEUE.push_line(b"first fatal\n", true);
        QUEUE.push_line(b"second fatal\n", true);
        assert_eq!(QUEUE.dropped_count(), LINE_COUNT - 256);
        assert!(!QUEUE.wait_until_empty(Duration::from_millis(10)));

        thread::spawn(|| {
            QUEUE.run_writer(writer, |count| {
                QUEUE.push_line(format!("dropped {count}\n").as_bytes(), false);
            })
        });

        let lines: Vec<_> = BufReader::new(reader)
            .lines()
            .map(Result::unwrap)
            .take(256 + 3)
            .collect();
        assert_eq!(lines[..256], (0..256).map(format_line).collect::<Vec<_>>());
        assert_eq!(
            lines[256..],
            ["first fatal", "second fatal", "dropped 1744"]
        );
        assert!(QUEUE.wait_until_empty(TEST_TIMEOUT));
    }

    #[test]
    fn flush_waits_for_the_overflow_report() {
        static QUEUE: LogQueue = LogQueue::new();
        QUEUE.push_line(&[b'\n'; MAX_QUEUED_BYTES], false);
        QUEUE.push_line(b"dropped\n", false);
        let (started_sender, started_receiver) = mpsc::channel();
        let (resume_sender, resume_receiver) = mpsc::channel();
        thread::spawn(move || {
            QUEUE.run_writer(io::sink(), |_| {
                started_sender.send(()).unwrap();
                resume_receiver.recv().unwrap()
            })
        });

        started_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        assert!(!QUEUE.wait_until_empty(Duration::ZERO));
        resume_sender.send(()).unwrap();
        assert!(QUEUE.wait_until_empty(TEST_TIMEOUT));
    }

    #[test]
    fn lines_that_cannot_be_written_are_counted() {
        static QUEUE: LogQueue = LogQueue::new();
        let (_, writer) = io::pipe().unwrap();
        thread::spawn(|| QUEUE.run_writer(writer, |_| ()));

        QUEUE.push_line(b"line\n", false);
        assert!(QUEUE.wait_until_empty(TEST_TIMEOUT));
        assert_eq!(QUEUE.dropped_count(), 1);
    }
}
