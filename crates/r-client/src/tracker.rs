//! Latency trackers, and the guards that compare them with a threshold.

use std::sync::Arc;
use std::time::Duration;

const DEFAULT_TTL: Duration = Duration::from_secs(10);
const DEFAULT_MAX_SAMPLES: u32 = 32;
const DEFAULT_MIN_SAMPLES: u32 = 5;
const DEFAULT_BUFFER_SIZE: u32 = 32;

/// Tracks the latency of a backend. Its value is the minimum of the recent samples that callers
/// have reported.
///
/// All callers that use the same name and settings share one tracker, including the vendor's
/// official clients.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tracker {
    pub(crate) name: Arc<[u8]>,
    pub(crate) ttl: Duration,
    pub(crate) max_samples: u32,
    pub(crate) min_samples: u32,
    pub(crate) buffer_size: u32,
}

/// Optional overrides of a [`Tracker`]'s default settings, as read from flags or a configuration
/// file. `None` keeps the default.
///
/// ```
/// # use r_client::{Tracker, TrackerSettings};
/// let settings = TrackerSettings { min_samples: Some(1), ..TrackerSettings::default() };
/// let tracker = Tracker::with_settings("database", settings);
/// assert_eq!(tracker, Tracker::new("database").min_samples(1));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TrackerSettings {
    /// See [`Tracker::ttl`]. Default: 10 s.
    pub ttl: Option<Duration>,
    /// See [`Tracker::max_samples`]. Default: 32.
    pub max_samples: Option<u32>,
    /// See [`Tracker::min_samples`]. Default: 5.
    pub min_samples: Option<u32>,
}

/// Refuses a request while a [`Tracker`]'s latency is at or above a threshold.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Guard {
    pub(crate) tracker: Tracker,
    pub(crate) threshold: Duration,
}

impl Tracker {
    /// Creates a tracker with the default settings: it uses the newest 32 samples of the last 10 s,
    /// and its latency is zero until it has 5.
    pub fn new(name: impl AsRef<[u8]>) -> Self {
        Self::with_settings(name, TrackerSettings::default())
    }

    /// Creates a tracker with `settings`, and the default for each setting that is `None`.
    pub fn with_settings(name: impl AsRef<[u8]>, settings: TrackerSettings) -> Self {
        Self {
            name: name.as_ref().into(),
            ttl: settings.ttl.unwrap_or(DEFAULT_TTL),
            max_samples: settings.max_samples.unwrap_or(DEFAULT_MAX_SAMPLES),
            min_samples: settings.min_samples.unwrap_or(DEFAULT_MIN_SAMPLES),
            buffer_size: DEFAULT_BUFFER_SIZE,
        }
    }

    /// Sets a sample's time to live. With no new samples, a guard that refuses passes again within
    /// this time.
    #[must_use]
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    /// Sets how many of the newest samples the minimum is taken over.
    #[must_use]
    pub fn max_samples(mut self, count: u32) -> Self {
        self.max_samples = count;
        self
    }

    /// Sets the number of samples below which the tracker's latency is zero.
    #[must_use]
    pub fn min_samples(mut self, count: u32) -> Self {
        self.min_samples = count;
        self
    }

    /// Sets the buffer size, 32 by default. It is part of the tracker's ID with a key of format 0,
    /// and has no effect on the latency.
    #[must_use]
    pub fn buffer_size(mut self, size: u32) -> Self {
        self.buffer_size = size;
        self
    }

    /// Returns the tracker's name.
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Creates a guard that passes while this tracker's latency is below `threshold`.
    pub fn below(&self, threshold: Duration) -> Guard {
        Guard {
            tracker: self.clone(),
            threshold,
        }
    }
}

impl Guard {
    /// Returns the tracker that this guard reads.
    pub fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    /// Returns the latency at or above which this guard refuses.
    pub fn threshold(&self) -> Duration {
        self.threshold
    }

    /// How long the tracker keeps a sample.
    pub fn sample_ttl(&self) -> Duration {
        self.tracker.ttl
    }
}
