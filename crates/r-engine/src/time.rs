//! Time types that keep this node's monotonic clock apart from those of its peers.
//!
//! An instant is a [`LocalTime`] or a [`PeerTime`]. A duration is a `u64` whose name ends in its
//! unit, such as `window_us`.

use std::ops::{Add, AddAssign, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The [`LocalTime`] at which the monotonic clock reads zero. It exceeds the longest tracker TTL,
/// so an imported sample that predates the clock's origin is still representable.
const CLOCK_ORIGIN: LocalTime = LocalTime(1 << 42);

/// The cap on imported times. No real clock reaches it, and adding a duration to it cannot
/// overflow.
pub(crate) const MAX_IMPORTED_TIME_LOG2: u8 = 56;

/// One reading of the monotonic clock and the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Now {
    /// The monotonic clock, which measures windows and all other durations.
    pub monotonic: LocalTime,
    /// The wall clock, in milliseconds since the Unix epoch. It is used only for datagram
    /// timestamps.
    pub unix_ms: u64,
}

impl Now {
    /// Combines two clock readings. `monotonic` is measured from any fixed origin and must stay
    /// below 35 years, the range of a bucket's packed expiry time.
    #[inline]
    pub fn new(monotonic: Duration, unix_ms: u64) -> Self {
        Self {
            monotonic: CLOCK_ORIGIN + monotonic.as_micros() as u64,
            unix_ms,
        }
    }
}

/// An instant on this node's monotonic clock, in microseconds.
///
/// The `u64` operand of `+` and `-` is a duration in microseconds, and so is the difference of two
/// instants. The operators overflow as they do for `u64`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct LocalTime(u64);

impl LocalTime {
    /// Earlier than any clock reading.
    pub const ZERO: Self = Self(0);
    /// Later than any clock reading.
    pub const MAX: Self = Self(u64::MAX);

    /// Wraps a raw value, such as one from [`as_micros`](Self::as_micros).
    #[inline]
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    /// Returns the raw value, for atomics and packed fields.
    #[inline]
    pub const fn as_micros(self) -> u64 {
        self.0
    }

    /// Returns the instant `span_us` earlier, or [`ZERO`](Self::ZERO) on underflow.
    #[inline]
    pub const fn saturating_sub(self, span_us: u64) -> Self {
        Self(self.0.saturating_sub(span_us))
    }

    /// Returns the microseconds from `earlier` to `self`, or 0 if `earlier` is later.
    #[inline]
    pub const fn saturating_micros_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    /// Returns the same value as a [`PeerTime`], to put in a response to a peer or in a snapshot.
    #[inline]
    pub const fn to_peer_time(self) -> PeerTime {
        PeerTime(self.0)
    }
}

impl Add<u64> for LocalTime {
    type Output = Self;

    #[inline]
    fn add(self, span_us: u64) -> Self {
        Self(self.0 + span_us)
    }
}

impl AddAssign<u64> for LocalTime {
    #[inline]
    fn add_assign(&mut self, span_us: u64) {
        self.0 += span_us;
    }
}

impl Sub<u64> for LocalTime {
    type Output = Self;

    #[inline]
    fn sub(self, span_us: u64) -> Self {
        Self(self.0 - span_us)
    }
}

impl Sub for LocalTime {
    type Output = u64;

    #[inline]
    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}

/// An instant on the monotonic clock of a peer, or of the process that wrote a snapshot, in
/// microseconds.
///
/// A peer may send any value, so this type has no operation that can overflow. It is serialized
/// exactly as a `u64`. A [`ClockOffset`] converts it to a [`LocalTime`].
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[repr(transparent)]
#[serde(transparent)]
pub struct PeerTime(u64);

impl PeerTime {
    /// The earliest value.
    pub const ZERO: Self = Self(0);
    /// The latest value.
    pub const MAX: Self = Self(u64::MAX);

    /// Wraps a raw value, such as one read from a snapshot.
    #[inline]
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    /// Returns the raw value.
    #[inline]
    pub const fn as_micros(self) -> u64 {
        self.0
    }

    /// Returns the instant `span_us` earlier, or [`ZERO`](Self::ZERO) on underflow.
    #[inline]
    pub const fn saturating_sub(self, span_us: u64) -> Self {
        Self(self.0.saturating_sub(span_us))
    }

    /// Returns the microseconds from `earlier` to `self`, or 0 if `earlier` is later.
    #[inline]
    pub const fn saturating_micros_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    /// Returns the same value as a [`LocalTime`]. This is correct for a time in a peer's request,
    /// which is on the clock of the node that responds. The value is still untrusted: compare it,
    /// but do not add to it.
    #[inline]
    pub const fn assume_local(self) -> LocalTime {
        LocalTime(self.0)
    }
}

/// This node's monotonic clock minus a peer's, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct ClockOffset(i64);

impl ClockOffset {
    /// The offset between two equal clocks.
    pub const ZERO: Self = Self(0);

    /// Wraps a raw value.
    #[inline]
    pub const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    /// Returns the raw value.
    #[inline]
    pub const fn as_micros(self) -> i64 {
        self.0
    }

    /// Returns the offset at which `local` and `peer` are the same instant. Wraps on overflow.
    #[inline]
    pub const fn between(local: LocalTime, peer: PeerTime) -> Self {
        Self(local.0.wrapping_sub(peer.0).cast_signed())
    }

    /// Converts `time` to this node's clock. Saturates on overflow.
    #[inline]
    pub const fn to_local(self, time: PeerTime) -> LocalTime {
        LocalTime(time.0.saturating_add_signed(self.0))
    }

    /// Converts an untrusted `time` to one to which any duration can be added.
    #[inline]
    pub(crate) fn to_bounded_local(self, time: PeerTime) -> LocalTime {
        self.to_local(time)
            .min(LocalTime(1 << MAX_IMPORTED_TIME_LOG2))
    }

    /// Returns the offset increased by `span_us`. Saturates on overflow.
    #[inline]
    pub const fn saturating_add(self, span_us: i64) -> Self {
        Self(self.0.saturating_add(span_us))
    }

    /// Returns the offset decreased by `span_us`. Saturates on overflow.
    #[inline]
    pub const fn saturating_sub(self, span_us: i64) -> Self {
        Self(self.0.saturating_sub(span_us))
    }

    /// Returns the absolute difference between two offsets, in microseconds.
    #[inline]
    pub const fn abs_diff(self, other: Self) -> u64 {
        self.0.abs_diff(other.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offset_converts_peer_time_in_both_directions() {
        for (local_us, peer_us) in [(5000, 200), (200, 5000)] {
            let offset = ClockOffset::between(LocalTime(local_us), PeerTime(peer_us));

            assert_eq!(
                offset.to_local(PeerTime(peer_us + 7)),
                LocalTime(local_us + 7)
            );
        }
    }

    #[test]
    fn extreme_peer_times_do_not_overflow() {
        assert_eq!(
            ClockOffset::between(LocalTime(1), PeerTime::MAX),
            ClockOffset(2)
        );
        assert_eq!(ClockOffset(1).to_local(PeerTime::MAX), LocalTime::MAX);
        assert_eq!(ClockOffset(-1).to_local(PeerTime::ZERO), LocalTime::ZERO);
        assert_eq!(PeerTime::ZERO.saturating_sub(1), PeerTime::ZERO);
        assert_eq!(PeerTime::ZERO.saturating_micros_since(PeerTime::MAX), 0);
    }
}
