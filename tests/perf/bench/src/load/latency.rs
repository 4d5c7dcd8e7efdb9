//! A histogram of request latencies.

use std::time::Duration;

use hdrhistogram::Histogram;

use super::connection::REPLY_TIMEOUT;
use crate::sample::{Metric, Sample};

const SIGNIFICANT_DIGITS: u8 = 3;

/// Latencies in nanoseconds, capped at [`REPLY_TIMEOUT`].
pub struct LatencyHistogram(Histogram<u64>);

impl LatencyHistogram {
    pub fn new() -> Self {
        let histogram =
            Histogram::new_with_max(REPLY_TIMEOUT.as_nanos() as u64, SIGNIFICANT_DIGITS);
        Self(histogram.expect("the histogram's bounds are valid"))
    }

    pub fn record(&mut self, latency: Duration) {
        self.0.saturating_record(latency.as_nanos() as u64);
    }

    /// Returns `sample` with the p50, p99 and p99.9 latencies added.
    pub fn add_percentiles(&self, sample: Sample) -> Sample {
        sample
            .with(Metric::P50Us, self.get_quantile_us(0.5))
            .with(Metric::P99Us, self.get_quantile_us(0.99))
            .with(Metric::P999Us, self.get_quantile_us(0.999))
    }

    fn get_quantile_us(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e3
    }
}
