//! Statistics of the calls of a load.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use r_harness::{Call, Outcome};

/// The latencies of a set of calls, sorted.
pub struct Latencies(Vec<Duration>);

impl Latencies {
    pub fn from_calls<'a>(calls: impl IntoIterator<Item = &'a Call>) -> Self {
        let mut latencies: Vec<_> = calls.into_iter().map(|call| call.latency).collect();
        latencies.sort();
        Self(latencies)
    }

    /// Returns the latencies of the `calls` that started in any of `periods`.
    pub fn from_calls_during(calls: &[Call], periods: &[Range<Instant>]) -> Self {
        Self::from_calls(calls.iter().filter(|call| {
            periods
                .iter()
                .any(|period| period.contains(&call.started_at))
        }))
    }

    /// Returns the nearest-rank percentile, or `None` if there are no calls.
    pub fn get_percentile(&self, percent: usize) -> Option<Duration> {
        let rank = (self.0.len() * percent).div_ceil(100);
        self.0.get(rank.saturating_sub(1)).copied()
    }
}

impl fmt::Display for Latencies {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, percent) in [("p50", 50), ("p99", 99), ("max", 100)] {
            if let Some(latency) = self.get_percentile(percent) {
                write!(formatter, "{name} {:.2} ms, ", latency.as_secs_f64() * 1e3)?;
            }
        }
        write!(formatter, "{} calls", self.0.len())
    }
}

/// Finds the peak window: the period of one window's length in which the most tokens were granted.
pub struct PeakWindow {
    window: Duration,
    /// The time and tokens of each grant within one window of the latest.
    recent_grants: VecDeque<(Instant, u32)>,
    recent_tokens: u32,
    peak_tokens: u32,
}

impl PeakWindow {
    pub fn new(window: Duration) -> Self {
        Self {
            window,
            recent_grants: VecDeque::new(),
            recent_tokens: 0,
            peak_tokens: 0,
        }
    }

    /// Adds one token for each granted call, at its start time. `calls` must be sorted by that
    /// time.
    pub fn from_calls(calls: &[Call], window: Duration) -> Self {
        let mut peak_window = Self::new(window);
        for call in calls.iter().filter(|call| call.outcome == Outcome::Granted) {
            peak_window.add_grant(call.started_at, 1);
        }
        peak_window
    }

    /// Adds a grant. Grants must be added in order of `time`.
    pub fn add_grant(&mut self, time: Instant, tokens: u32) {
        while let Some((_, expired_tokens)) = self
            .recent_grants
            .pop_front_if(|(granted_at, _)| *granted_at + self.window <= time)
        {
            self.recent_tokens -= expired_tokens;
        }

        self.recent_grants.push_back((time, tokens));
        self.recent_tokens += tokens;
        self.peak_tokens = self.peak_tokens.max(self.recent_tokens);
    }

    /// Returns the tokens of the peak window as a multiple of `limit`.
    pub fn ratio_to(&self, limit: u32) -> f64 {
        ratio(self.peak_tokens, limit)
    }
}

pub fn ratio(numerator: u32, denominator: u32) -> f64 {
    f64::from(numerator) / f64::from(denominator)
}

/// Returns the median of `values`, which must not be empty. Of two, it returns the higher.
pub fn find_median(values: &[f64]) -> f64 {
    let mut sorted_values = values.to_vec();
    sorted_values.sort_by(f64::total_cmp);
    sorted_values[values.len() / 2]
}

pub fn bytes_to_mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peak_window_slides_and_excludes_a_grant_exactly_one_window_old() {
        let start = Instant::now();
        let mut peak_window = PeakWindow::new(Duration::from_secs(1));
        for (offset_ms, tokens) in [(0, 5), (900, 3), (1000, 4), (1899, 2), (3000, 8)] {
            peak_window.add_grant(start + Duration::from_millis(offset_ms), tokens);
        }
        assert_eq!(peak_window.peak_tokens, 9);
    }

    #[test]
    fn percentiles_cover_only_calls_that_started_in_the_periods() {
        let start = Instant::now();
        let calls: Vec<_> = (1..=300)
            .map(Duration::from_millis)
            .map(|offset| Call {
                started_at: start + offset,
                latency: offset,
                outcome: Outcome::Granted,
            })
            .collect();

        let period = start..start + Duration::from_millis(201);
        let latencies = Latencies::from_calls_during(&calls, &[period]);
        assert_eq!(
            latencies.get_percentile(99),
            Some(Duration::from_millis(198))
        );
        let no_latencies = Latencies::from_calls_during(&calls, &[]);
        assert_eq!(no_latencies.get_percentile(99), None);
    }
}
