//! Estimates the offset between this node's monotonic clock and a peer's.
//!
//! The peer reads its clock after a request is sent and before the response is received. Each
//! round trip therefore bounds the offset from both sides, and successive bounds are intersected.

use r_engine::{ClockOffset, LocalTime, PeerTime};

/// Two NTP-disciplined clocks drift apart by less than 1 µs in this many microseconds (200 ppm).
const ELAPSED_US_PER_DRIFT_US: u64 = 5000;

/// A lower and an upper bound on local time minus peer time.
#[derive(Clone, Copy)]
pub struct OffsetBounds {
    lower: ClockOffset,
    upper: ClockOffset,
    measured_at: LocalTime,
}

impl OffsetBounds {
    /// Returns the bounds from one round trip, during which the peer's clock read `peer_time`.
    pub fn from_round_trip(
        sent_at: LocalTime,
        peer_time: PeerTime,
        received_at: LocalTime,
    ) -> Self {
        Self {
            lower: ClockOffset::between(sent_at, peer_time),
            upper: ClockOffset::between(received_at, peer_time),
            measured_at: received_at,
        }
    }

    /// Intersects these bounds with `previous`, widened by the drift that is possible since then.
    ///
    /// An empty intersection means that one clock stopped, as in a paused virtual machine.
    /// `previous` is then ignored.
    pub fn intersect(self, previous: Self) -> Self {
        let elapsed_us = self
            .measured_at
            .saturating_micros_since(previous.measured_at);
        let drift_us = elapsed_us.div_ceil(ELAPSED_US_PER_DRIFT_US) as i64;
        let lower = self.lower.max(previous.lower.saturating_sub(drift_us));
        let upper = self.upper.min(previous.upper.saturating_add(drift_us));

        if lower <= upper {
            Self {
                lower,
                upper,
                ..self
            }
        } else {
            self
        }
    }

    /// The offset to use for imports. With the lower bound a converted time is never too late, so
    /// a token that is copied back and forth between nodes does not expire later each time.
    pub fn lower(&self) -> ClockOffset {
        self.lower
    }

    /// The distance between the bounds: how much too early a converted time can be.
    pub fn uncertainty_us(&self) -> u64 {
        self.upper.abs_diff(self.lower)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure_round_trip(sent_us: u64, peer_us: u64, received_us: u64) -> OffsetBounds {
        OffsetBounds::from_round_trip(
            LocalTime::from_micros(sent_us),
            PeerTime::from_micros(peer_us),
            LocalTime::from_micros(received_us),
        )
    }

    #[test]
    fn slow_round_trip_keeps_the_bounds_of_a_fast_one() {
        let fast = measure_round_trip(10_000, 1_050, 10_100);
        let combined = measure_round_trip(20_000, 411_000, 420_100).intersect(fast);

        let lower_us = combined.lower().as_micros();
        assert!((8_850..=9_000).contains(&lower_us), "{lower_us}");
    }

    #[test]
    fn paused_clock_discards_the_previous_bounds() {
        let before_pause = measure_round_trip(10_000, 1_050, 10_100);
        let after_pause = measure_round_trip(20_000, 5_011_050, 20_100).intersect(before_pause);

        assert_eq!(after_pause.lower().as_micros(), -4_991_050);
        assert_eq!(after_pause.uncertainty_us(), 100);
    }
}
