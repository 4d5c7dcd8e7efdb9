//! Sends the fleet the names that its tables of heavy hitters lack.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::limiter::RemoteLimiter;

/// The time between two queries while the client has recent calls.
const QUERY_INTERVAL: Duration = Duration::from_secs(2);
/// How long a call is recent, and the time between two queries afterwards. Those queries name a
/// bucket that is listed only after its calls have stopped. They end when the table is empty.
const IDLE_QUERY_INTERVAL: Duration = Duration::from_secs(10);

impl RemoteLimiter {
    /// Runs until it is aborted. It has no timer while the table of names is empty.
    pub async fn run_name_reporter(self) {
        loop {
            self.names.wait_for_first_sample().await;
            let mut active_at = Instant::now();
            let mut queried_at = active_at;
            loop {
                sleep(QUERY_INTERVAL).await;
                let now = Instant::now();
                if self.names.start_interval(now) {
                    active_at = now;
                }
                if self.names.is_empty() {
                    break;
                }

                let is_due = now < active_at + IDLE_QUERY_INTERVAL
                    || now >= queried_at + IDLE_QUERY_INTERVAL;
                if is_due && self.driver.is_native_supported() {
                    queried_at = now;
                    self.send_missing_names().await;
                }
            }
        }
    }

    /// A failed query or a lost name needs no retry, because the next query lists it again.
    async fn send_missing_names(&self) {
        let subjects = self.list_unnamed().await.unwrap_or_default();
        let names: Vec<_> = subjects
            .into_iter()
            .filter_map(|subject| Some((subject, self.names.format_name(subject)?)))
            .collect();
        self.send_names(&names);
    }
}
