//! The tracker flags that `check` and `report` share.

use std::time::Duration;

use r_client::{Tracker, TrackerSettings};
use r_service::duration::parse_duration;

/// A tracker is identified by its name and these settings. An omitted flag has the client library's
/// default.
#[derive(clap::Args)]
#[command(next_help_heading = "Trackers")]
pub struct TrackerArgs {
    /// The age at which a sample expires [default: 10s].
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    sample_ttl: Option<Duration>,

    /// How many of the newest samples determine the latency [default: 32].
    #[arg(long, value_name = "N")]
    max_samples: Option<u32>,

    /// A tracker's latency is zero until it has this many samples [default: 5].
    #[arg(long, value_name = "N")]
    min_samples: Option<u32>,
}

impl TrackerArgs {
    pub fn build_tracker(&self, name: &str) -> Tracker {
        let settings = TrackerSettings {
            ttl: self.sample_ttl,
            max_samples: self.max_samples,
            min_samples: self.min_samples,
        };
        Tracker::with_settings(name, settings)
    }
}
