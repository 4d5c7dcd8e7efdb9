//! Logs that authentic datagrams are dropped for their timestamps, off the packet path.

use std::sync::Arc;
use std::time::Duration;

use r_engine::{Engine, Outcome};
use tokio::time::sleep;
use tracing::warn;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MIN_LOG_INTERVAL: Duration = Duration::from_secs(60);

/// Logs the datagrams that `engine` has dropped as stale since the previous line, at most once per
/// `MIN_LOG_INTERVAL`. It never returns.
pub async fn run_skew_log_loop(engine: Arc<Engine>) {
    run_poll_loop(
        || engine.count_datagrams(Outcome::StaleTimestamp),
        |dropped_count| {
            warn!(
                dropped_count,
                last_skew_ms = engine.last_timestamp_skew_ms(),
                clock_tolerance_ms = engine.clock_tolerance_ms(),
                "dropped authentic datagrams because their timestamps differ from this node's \
                 clock; check NTP on the clients and on this node"
            );
        },
    )
    .await;
}

/// Calls `log_increase` with each increase of the counter that `read_count` returns.
async fn run_poll_loop(read_count: impl Fn() -> u64, mut log_increase: impl FnMut(u64)) {
    let mut logged_count = 0;
    loop {
        let count = read_count();
        if count > logged_count {
            log_increase(count - logged_count);
            logged_count = count;
            sleep(MIN_LOG_INTERVAL).await;
        } else {
            sleep(POLL_INTERVAL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn continuous_drops_are_logged_once_a_minute_and_none_is_omitted() {
        let started_at = Instant::now();
        let get_elapsed_secs = || started_at.elapsed().as_secs();
        let mut lines = Vec::new();

        // Ten datagrams are dropped in each of the first 100 seconds.
        let poll_loop = run_poll_loop(
            || 10 * get_elapsed_secs().min(100),
            |count| lines.push((get_elapsed_secs(), count)),
        );
        let _ = timeout(Duration::from_secs(600), poll_loop).await;

        assert_eq!(lines, [(1, 10), (61, 600), (121, 390)]);
    }
}
