//! The adaptive limit on requests in flight.

/// Each overloaded interval removes this fraction of the limit. Timeouts report shedding one
/// horizon late, so one or two decreases too many follow, and they must not leave the fleet idle.
const DECREASE_DIVISOR: usize = 4;

/// The limit never falls below this fraction of its maximum, so that the client keeps a share of a
/// fleet that is overloaded by clients that do not back off.
pub(super) const MINIMUM_DIVISOR: usize = 8;

/// The first increase is this fraction of the maximum, and each consecutive one doubles. The limit
/// then rises from its minimum to its maximum in four intervals, 240 ms by default.
const INCREASE_DIVISOR: usize = 16;

/// A limit that decreases multiplicatively under overload, and recovers in growing steps.
pub(super) struct InFlightLimit {
    maximum: usize,
    current: usize,
    next_increase: usize,
    is_backing_off: bool,
}

impl InFlightLimit {
    pub fn new(maximum: usize) -> Self {
        Self {
            maximum,
            current: maximum,
            next_increase: 0,
            is_backing_off: false,
        }
    }

    pub fn get(&self) -> usize {
        self.current
    }

    /// Returns true from a decrease until an increase has restored the maximum.
    pub fn is_backing_off(&self) -> bool {
        self.is_backing_off
    }

    pub fn decrease(&mut self) {
        let minimum = self.maximum.div_ceil(MINIMUM_DIVISOR);
        self.current = (self.current - self.current / DECREASE_DIVISOR).max(minimum);
        self.next_increase = self.maximum.div_ceil(INCREASE_DIVISOR);
        self.is_backing_off = true;
    }

    /// Applies one increase for each of `interval_count` intervals without overload.
    pub fn increase(&mut self, interval_count: u64) {
        for _ in 0..interval_count {
            if !self.is_backing_off {
                break;
            }
            self.current += self.next_increase.min(self.maximum - self.current);
            self.next_increase = self.next_increase.saturating_mul(2);
            self.is_backing_off = self.current < self.maximum;
        }
    }
}
