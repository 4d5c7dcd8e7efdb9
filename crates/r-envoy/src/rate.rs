//! A number of hits for each window, and the bucket that counts them.

use std::time::Duration;

use r_client::{Bucket, OnOutage, Period, TimeZone};

use crate::proto::Unit;

const DAY: Duration = Duration::from_hours(24);

/// The longest window of a limit or an override.
pub const MAX_WINDOW: Duration = Duration::from_hours(366 * 24);

/// A limit that is not `unlimited`.
#[derive(Clone, Debug)]
pub struct Rate {
    pub requests_per_unit: u64,
    /// The window's length. For a calendar month or year, it is 30 or 365 days.
    pub window: Duration,
    pub reset: Reset,
    pub on_outage: OnOutage,
    /// `None` counts only a descriptor's own `hits_addend` when the request is refused.
    pub count_refused: Option<bool>,
}

/// When counted hits expire.
#[derive(Clone, Debug, PartialEq)]
pub enum Reset {
    /// One window after each hit.
    Sliding,
    /// At each multiple of the window since the Unix epoch.
    Fixed,
    /// At the end of the calendar period.
    Calendar(Period, TimeZone),
}

impl Rate {
    /// Creates a rate with the default settings for `window`.
    pub fn new(requests_per_unit: u64, window: Duration) -> Self {
        Self {
            requests_per_unit,
            window,
            reset: if window >= DAY {
                Reset::Fixed
            } else {
                Reset::Sliding
            },
            on_outage: OnOutage::default(),
            count_refused: None,
        }
    }

    /// Returns the bucket with `name` and a cost of `tokens`, at the Unix time `now`. Its count
    /// survives a change of `requests_per_unit`.
    pub fn build_bucket(&self, name: &[u8], tokens: u64, now: Duration) -> Bucket {
        let limit = self.requests_per_unit;
        let bucket = match &self.reset {
            Reset::Sliding => Bucket::new(name, limit, self.window),
            Reset::Fixed if self.window == DAY => Bucket::calendar(name, limit, Period::Day),
            // No calendar period starts at these times. Each window has a bucket of its own, in
            // which no token expires before the window ends.
            Reset::Fixed => {
                let window_index = now.as_nanos() / self.window.as_nanos();
                let name = [name, format!("|{window_index}").as_bytes()].concat();
                Bucket::new(name, limit, self.window)
            }
            Reset::Calendar(period, time_zone) => {
                Bucket::calendar(name, limit, *period).time_zone(*time_zone)
            }
        };
        bucket
            .keep_count_across_limits()
            .hide_name()
            .on_outage(self.on_outage)
            .tokens(tokens)
    }

    /// Returns whether `self` and `other` would count one descriptor in the same bucket.
    pub fn has_same_window(&self, other: &Self) -> bool {
        // A fixed day is the calendar day in UTC.
        let periods = [self, other].map(|rate| rate.build_bucket(b"", 0, Duration::ZERO).period());
        match periods {
            [None, None] => self.window == other.window && self.reset == other.reset,
            [period, other_period] => period == other_period,
        }
    }

    /// Returns the time from the Unix time `now` to the end of a fixed window, or `None` for other
    /// windows.
    pub fn compute_time_to_reset(&self, now: Duration) -> Option<Duration> {
        (self.reset == Reset::Fixed).then(|| {
            self.window - Duration::from_nanos_u128(now.as_nanos() % self.window.as_nanos())
        })
    }

    /// Returns the window as a unit and a multiplier. The unit is `Unknown` unless the window is a
    /// whole number of seconds.
    pub fn split_window(&self) -> (Unit, u32) {
        use Unit::{Day, Hour, Minute, Month, Second, Week, Year};

        let window_ms = self.window.as_millis();
        [Year, Month, Week, Day, Hour, Minute, Second]
            .into_iter()
            .find_map(|unit| {
                let unit_ms = get_unit_length(unit)?.as_millis();
                window_ms
                    .is_multiple_of(unit_ms)
                    .then(|| (unit, (window_ms / unit_ms) as u32))
            })
            .unwrap_or((Unit::Unknown, 1))
    }
}

/// Returns the length that envoyproxy/ratelimit gives `unit`.
pub fn get_unit_length(unit: Unit) -> Option<Duration> {
    match unit {
        Unit::Unknown => None,
        Unit::Second => Some(Duration::from_secs(1)),
        Unit::Minute => Some(Duration::from_mins(1)),
        Unit::Hour => Some(Duration::from_hours(1)),
        Unit::Day => Some(DAY),
        Unit::Week => Some(DAY * 7),
        Unit::Month => Some(DAY * 30),
        Unit::Year => Some(DAY * 365),
    }
}
