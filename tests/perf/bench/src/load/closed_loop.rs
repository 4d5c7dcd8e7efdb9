//! A closed loop: each connection sends its next batch when the previous one has all its replies.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use r_harness::read_cpu_time;

use super::connection::{Connection, REPLY_TIMEOUT};
use super::core_blocker::CoreBlocker;
use super::latency::LatencyHistogram;
use crate::sample::Sample;

/// How many requests are in flight, and how they are grouped.
#[derive(Clone, Copy)]
pub struct Concurrency {
    pub connection_count: usize,
    /// The number of requests that each connection sends together.
    pub batch_size: u64,
    /// Whether the server runs only after every connection has sent. See [`CoreBlocker`].
    pub in_bursts: bool,
}

impl Concurrency {
    pub const ROUND_TRIP: Self = Self::new(1, 1);
    pub const UNBATCHED: Self = Self::new(50, 1);
    pub const BURSTS: Self = Self {
        in_bursts: true,
        ..Self::UNBATCHED
    };
    pub const BATCHED: Self = Self::new(8, 64);
    /// For filling a server, where no request may be lost. The requests in flight fit in a socket
    /// buffer of the default size.
    pub const FILL: Self = Self::new(2, 64);

    const fn new(connection_count: usize, batch_size: u64) -> Self {
        Self {
            connection_count,
            batch_size,
            in_bursts: false,
        }
    }
}

pub struct ClosedLoop {
    connections: Vec<ConnectionState>,
    batch_size: u64,
    next_serial: u64,
    core_blocker: Option<CoreBlocker>,
}

/// A connection and its batch in flight.
struct ConnectionState {
    connection: Box<dyn Connection>,
    pending_count: u64,
    sent_at: Instant,
}

struct LoopStats {
    verified_count: u64,
    lost_count: u64,
    /// The time from sending each batch until its last reply.
    batch_latencies: LatencyHistogram,
}

impl ClosedLoop {
    /// Calls `connect` once for each connection.
    pub fn new<C: Connection + 'static>(
        concurrency: Concurrency,
        connect: impl Fn() -> Result<C>,
    ) -> Result<Self> {
        let mut connections = Vec::new();
        for _ in 0..concurrency.connection_count {
            connections.push(ConnectionState {
                connection: Box::new(connect()?),
                pending_count: 0,
                sent_at: Instant::now(),
            });
        }
        Ok(Self {
            connections,
            batch_size: concurrency.batch_size,
            next_serial: 0,
            core_blocker: None,
        })
    }

    /// Makes the loop send in bursts: on all connections while `core_blocker` blocks the server,
    /// and again only when all of them have their replies.
    pub fn with_bursts(self, core_blocker: CoreBlocker) -> Self {
        Self {
            core_blocker: Some(core_blocker),
            ..self
        }
    }

    /// Sends exactly `request_count` requests. It is an error if any is lost.
    pub fn complete_requests(mut self, request_count: u64) -> Result<()> {
        let lost_count = self.run_until(request_count, Duration::MAX)?.lost_count;
        ensure!(
            lost_count == 0,
            "{lost_count} of {request_count} requests were lost while filling a server"
        );
        Ok(())
    }

    /// Runs for `duration`, and returns the latencies and the rates of the process `server_pid`.
    pub fn take_sample(&mut self, server_pid: u32, duration: Duration) -> Result<Sample> {
        let started_at = Instant::now();
        let cpu_time_before = read_cpu_time(server_pid);
        let stats = self.run_until(u64::MAX, duration)?;
        let wall_time = started_at.elapsed();
        let cpu_time = read_cpu_time(server_pid) - cpu_time_before;
        ensure!(stats.verified_count > 0, "the server sent no reply");

        let sample =
            Sample::from_counts(stats.verified_count, stats.lost_count, wall_time, cpu_time);
        Ok(stats.batch_latencies.add_percentiles(sample))
    }

    /// Sends until `end_serial` is reached or `duration` has passed, and then waits for the
    /// requests in flight.
    fn run_until(&mut self, end_serial: u64, duration: Duration) -> Result<LoopStats> {
        let Self {
            connections,
            batch_size,
            next_serial,
            core_blocker,
        } = self;
        let mut stats = LoopStats {
            verified_count: 0,
            lost_count: 0,
            batch_latencies: LatencyHistogram::new(),
        };

        let started_at = Instant::now();
        loop {
            let now = Instant::now();
            let verified_before = stats.verified_count;
            let is_sending = now - started_at < duration;
            let mut send_if_idle = |state: &mut ConnectionState| {
                let count = (*batch_size).min(end_serial - *next_serial);
                if state.is_idle() && is_sending && count > 0 {
                    state.pending_count = count;
                    state.sent_at = Instant::now();
                    let serials = *next_serial..*next_serial + count;
                    *next_serial = serials.end;
                    state.connection.send_batch(serials)?;
                }
                Ok(())
            };

            for state in &mut *connections {
                state.poll_replies(now, &mut stats)?;
                if core_blocker.is_none() {
                    send_if_idle(state)?;
                }
            }
            if let Some(core_blocker) = core_blocker
                && connections.iter().all(ConnectionState::is_idle)
            {
                core_blocker
                    .run_while_blocked(|| connections.iter_mut().try_for_each(send_if_idle))?;
            }

            if connections.iter().all(ConnectionState::is_idle) {
                return Ok(stats);
            }
            if stats.verified_count == verified_before {
                // The unmeasured nodes of a fleet share this core.
                thread::yield_now();
            }
        }
    }
}

impl ConnectionState {
    fn is_idle(&self) -> bool {
        self.pending_count == 0
    }

    /// Adds new replies to `stats`, and counts the rest of the batch as lost once it has timed out.
    fn poll_replies(&mut self, now: Instant, stats: &mut LoopStats) -> Result<()> {
        if self.is_idle() {
            return Ok(());
        }

        let reply_count = self.connection.poll_replies()?;
        stats.verified_count += reply_count;
        self.pending_count -= reply_count;
        if self.is_idle() {
            stats.batch_latencies.record(self.sent_at.elapsed());
        } else if now.saturating_duration_since(self.sent_at) > REPLY_TIMEOUT {
            stats.lost_count += self.pending_count;
            self.pending_count = 0;
        }
        Ok(())
    }
}
