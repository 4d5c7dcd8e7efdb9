//! The definition of a benchmark: its name, its sampling schedule and how it starts.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::context::BenchContext;
use crate::sample::Sample;

/// The longest sample with `--quick`.
pub const QUICK_SAMPLE_DURATION: Duration = Duration::from_millis(250);

/// A started benchmark, which owns its servers. Each call takes a sample of about the given
/// duration.
pub type Sampler<'a> = Box<dyn FnMut(Duration) -> Result<Sample> + 'a>;

type StartFn = dyn for<'a> Fn(&'a BenchContext) -> Result<Sampler<'a>> + Sync;

/// One program under one load.
pub struct Benchmark {
    /// `group/comparison/benchmark`, such as `competitors/unbatched/echo`.
    pub name: String,
    pub schedule: Schedule,
    start: Box<StartFn>,
}

/// How many samples a benchmark takes, and how long each is.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub round_count: u32,
    pub sample_duration: Duration,
}

/// The error of a benchmark that cannot run on this machine, with the reason. It is not a failure.
#[derive(Debug)]
pub struct Skipped(pub &'static str);

impl Benchmark {
    /// `start` and the sampler that it returns are called on the load core.
    pub fn new(
        name: impl Into<String>,
        schedule: Schedule,
        start: impl for<'a> Fn(&'a BenchContext) -> Result<Sampler<'a>> + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            schedule,
            start: Box::new(start),
        }
    }

    /// Starts the benchmark's servers and load.
    pub fn start<'a>(&self, context: &'a BenchContext) -> Result<Sampler<'a>> {
        (self.start)(context)
    }

    /// The `group/comparison` part of the name.
    pub fn comparison_name(&self) -> &str {
        self.name.rsplit_once('/').map_or("", |(prefix, _)| prefix)
    }

    /// Whether `path` names this benchmark, its comparison or its group.
    pub fn is_within(&self, path: &str) -> bool {
        Path::new(&self.name).starts_with(path)
    }
}

/// Splits `benchmarks` into comparisons. The benchmarks of one comparison must be adjacent.
pub fn split_comparisons(benchmarks: &[Benchmark]) -> impl Iterator<Item = &[Benchmark]> {
    benchmarks.chunk_by(|previous, next| previous.comparison_name() == next.comparison_name())
}

impl Schedule {
    /// For benchmarks whose background work is equal or irrelevant.
    pub const SHORT: Self = Self {
        round_count: 7,
        sample_duration: Duration::from_millis(200),
    };
    /// Under heavy load a node writes a snapshot every 4 s, so each sample includes the cost of
    /// one.
    pub const WITH_SNAPSHOT: Self = Self {
        round_count: 3,
        sample_duration: Duration::from_secs(4),
    };
    /// For a measurement that has no noise: one sample, with no duration and no warm-up.
    pub const ONCE: Self = Self {
        round_count: 1,
        sample_duration: Duration::ZERO,
    };

    /// Applies `--rounds` and `--quick`. Neither changes [`Schedule::ONCE`].
    pub fn apply_flags(&mut self, round_count: Option<u32>, is_quick: bool) {
        if !self.sample_duration.is_zero() {
            self.round_count = round_count.unwrap_or(self.round_count);
        }
        if is_quick {
            self.sample_duration = self.sample_duration.min(QUICK_SAMPLE_DURATION);
        }
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "skipped: {}", self.0)
    }
}

impl std::error::Error for Skipped {}
