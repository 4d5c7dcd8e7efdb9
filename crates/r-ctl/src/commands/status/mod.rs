//! `r-ctl status`: prints each node's state, request rates and quota usage.

pub mod row;
mod sample;
mod table;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use r_service::duration::parse_duration;

use crate::inspect::InspectArgs;
use crate::output::{ExitStatus, print_line, print_to_stderr};
use row::NodeRow;
pub use sample::{FleetSample, sample_fleet};
use table::format_table;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes' `--http` addresses, used instead of DNS discovery and --http-port.
    #[arg(value_name = "IP:PORT", conflicts_with_all = ["servers", "http_port"])]
    http_addresses: Vec<SocketAddr>,

    /// The interval over which rates are measured.
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    interval: Duration,

    /// Print JSON, including each node's complete status.
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    inspect: InspectArgs,
}

pub async fn run(args: Args) -> Result<ExitStatus> {
    ensure!(
        !args.interval.is_zero(),
        "--interval must be greater than 0"
    );

    let sample = sample_fleet(&args.inspect, &args.http_addresses, Some(args.interval)).await?;
    print_sample(&sample, args.json)?;

    let rows = &sample.nodes;
    if rows.iter().all(|row| row.status.is_none()) {
        print_to_stderr("cannot read the status of any node; run `r-ctl doctor` to find the cause");
        Ok(ExitStatus::NoDecision)
    } else if sample.dns_problems.is_empty() && rows.iter().all(NodeRow::is_serving) {
        Ok(ExitStatus::Success)
    } else {
        Ok(ExitStatus::RefusedOrUnhealthy)
    }
}

fn print_sample(sample: &FleetSample, as_json: bool) -> Result<()> {
    for problem in &sample.dns_problems {
        print_to_stderr(problem);
    }
    if as_json {
        return print_line(serde_json::to_value(sample)?);
    }

    let rows = &sample.nodes;
    if !rows.is_empty() {
        print_line(format_table(rows)?.trim_end())?;
    }
    for error in rows.iter().filter_map(|row| row.error.as_ref()) {
        print_to_stderr(error);
    }
    Ok(())
}
