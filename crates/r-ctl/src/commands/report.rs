//! `r-ctl report`: sends latency samples to trackers.

use anyhow::Result;

use crate::connection::{ConnectionArgs, finish_call};
use crate::tracker_args::TrackerArgs;
use crate::value_parsers::{TrackerLatency, parse_tracker_latency};

#[derive(clap::Args)]
pub struct Args {
    /// The samples, oldest first, such as database=250ms.
    #[arg(value_name = "NAME=TIME", value_parser = parse_tracker_latency, required = true)]
    samples: Vec<TrackerLatency>,

    #[command(flatten)]
    trackers: TrackerArgs,

    #[command(flatten)]
    connection: ConnectionArgs,
}

/// Servers do not reply to reports, so success means only that the samples were sent.
pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.build_client()?;
    for sample in &args.samples {
        let tracker = args.trackers.build_tracker(&sample.tracker_name);
        client.report(&tracker, sample.latency)?;
    }
    finish_call(&client, Ok(())).await
}
