//! An open loop: requests are sent on a fixed schedule, whether or not earlier ones have replies.
//! Each latency is measured from the scheduled time, so a stall counts against every request that
//! it delays.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::connection::REPLY_TIMEOUT;
use super::latency::LatencyHistogram;
use super::udp::UdpConnection;
use crate::sample::{Metric, Sample};

/// The most overdue requests that are sent together before replies are read again.
const MAX_BATCH_SIZE: u64 = 64;

/// Sends `requests_per_second` on `connection` for `duration`, and returns the latencies and loss.
pub fn measure_open_loop(
    mut connection: UdpConnection,
    requests_per_second: f64,
    duration: Duration,
) -> Result<Sample> {
    let request_count = (duration.as_secs_f64() * requests_per_second) as u64;
    let mut sent_count = 0;
    let mut verified_count = 0;
    let mut latencies = LatencyHistogram::new();

    let started_at = Instant::now();
    while verified_count < request_count && started_at.elapsed() < duration + REPLY_TIMEOUT {
        let due_count = (started_at.elapsed().as_secs_f64() * requests_per_second) as u64 + 1;
        let end_serial = due_count
            .min(request_count)
            .min(sent_count + MAX_BATCH_SIZE);
        if end_serial > sent_count {
            connection.send_requests(sent_count..end_serial)?;
            sent_count = end_serial;
        }

        connection.receive_replies(|serial, _| {
            let scheduled_offset = Duration::from_secs_f64(serial as f64 / requests_per_second);
            latencies.record(started_at.elapsed().saturating_sub(scheduled_offset));
            verified_count += 1;
        })?;
    }
    ensure!(verified_count > 0, "the server sent no reply");

    // Omitting the lost requests would understate the tail latency.
    for _ in verified_count..request_count {
        latencies.record(REPLY_TIMEOUT);
    }
    let lost_fraction = 1.0 - verified_count as f64 / request_count as f64;
    Ok(latencies
        .add_percentiles(Sample::default())
        .with(Metric::PerSecond, requests_per_second)
        .with(Metric::Lost, lost_fraction))
}
