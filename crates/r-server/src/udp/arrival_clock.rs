//! Converts the kernel's receive timestamps, which are on the wall clock, to the monotonic clock.

use std::time::Duration;

use r_engine::LocalTime;

/// A larger change in the difference between the two clocks is a step of the wall clock. A smaller
/// one can be preemption between the two readings, and is a third of the default deadline at most.
const MIN_STEP_US: u64 = 20_000;
/// After a step, timestamps are ignored for this long: the queue may hold some from before it.
const STEP_RECOVERY_US: u64 = 250_000;

/// The relation between the two clocks, as of the last receive call.
#[derive(Default)]
pub struct ArrivalClock {
    monotonic: LocalTime,
    /// The wall clock at `monotonic`, or `None` before the first reading.
    wall_clock: Option<Duration>,
    is_trusted_from: LocalTime,
}

impl ArrivalClock {
    /// Records a reading of both clocks. Call it after each receive call.
    #[inline]
    pub fn record_reading(&mut self, monotonic: LocalTime, wall_clock: Duration) {
        if let Some(previous) = self.wall_clock {
            let expected = previous + Duration::from_micros(monotonic - self.monotonic);
            if wall_clock.abs_diff(expected) > Duration::from_micros(MIN_STEP_US) {
                self.is_trusted_from = monotonic + STEP_RECOVERY_US;
            }
        }
        self.monotonic = monotonic;
        self.wall_clock = Some(wall_clock);
    }

    /// Returns when a packet with `timestamp` arrived. If that is unknown, it returns the time of
    /// the last reading, so that the packet does not expire early.
    #[inline]
    pub fn to_arrival_time(&self, timestamp: Option<Duration>) -> LocalTime {
        match (timestamp, self.wall_clock) {
            (Some(timestamp), Some(wall_clock)) if self.monotonic >= self.is_trusted_from => {
                let waited = wall_clock.saturating_sub(timestamp);
                self.monotonic.saturating_sub(waited.as_micros() as u64)
            }
            _ => self.monotonic,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the queue delay of a packet that is received at the given times, in seconds.
    fn measure_delay(clock: &mut ArrivalClock, monotonic: u64, wall: u64, timestamp: u64) -> u64 {
        let now = LocalTime::from_micros(monotonic * 1_000_000);
        clock.record_reading(now, Duration::from_secs(wall));
        (now - clock.to_arrival_time(Some(Duration::from_secs(timestamp)))) / 1_000_000
    }

    #[test]
    fn pause_is_a_delay_but_a_wall_clock_step_is_not() {
        let clock = &mut ArrivalClock::default();
        assert_eq!(measure_delay(clock, 100, 5000, 5000), 0);
        assert_eq!(measure_delay(clock, 103, 5003, 5001), 2);

        assert_eq!(measure_delay(clock, 104, 5064, 5004), 0);
        assert_eq!(measure_delay(clock, 106, 5066, 5065), 1);

        assert_eq!(measure_delay(clock, 107, 4000, 5067), 0);
        assert_eq!(measure_delay(clock, 109, 4002, 4001), 1);
    }
}
