//! The round-trip time to one server when it has no queue.

use std::time::Duration;

/// A minimum is kept for one to two of these, so that it follows a route change.
const WINDOW_DURATION: Duration = Duration::from_secs(5);

/// The first replies may already include a queue, so the minimum is taken as zero for this long.
const WARM_UP_DURATION: Duration = Duration::from_millis(60);

#[derive(Clone, Default)]
pub(super) struct MinRttFilter {
    current_minimum: Duration,
    previous_minimum: Duration,
    window_end: Duration,
    /// The highest sequence number that the server has replied to, or 0.
    last_sequence_number: u64,
}

impl MinRttFilter {
    /// Records a valid reply, and returns the minimum round-trip time. Returns `None` if the reply
    /// is out of order, because it then probably answers a retransmission.
    pub fn record_rtt(
        &mut self,
        now: Duration,
        sequence_number: u64,
        rtt: Duration,
    ) -> Option<Duration> {
        if sequence_number <= self.last_sequence_number {
            return None;
        }

        if self.last_sequence_number == 0 {
            self.current_minimum = rtt;
            self.window_end = now + WARM_UP_DURATION;
        } else if now >= self.window_end {
            self.previous_minimum = std::mem::replace(&mut self.current_minimum, rtt);
            self.window_end = now + WINDOW_DURATION;
        }
        self.last_sequence_number = sequence_number;
        self.current_minimum = self.current_minimum.min(rtt);
        Some(self.current_minimum.min(self.previous_minimum))
    }
}
