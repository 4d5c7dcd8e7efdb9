//! Argument parsing, dispatch to a subcommand, and the exit code.

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use r_client::NoDecision;
use r_service::arguments::ensure_no_key_in_arguments;

use crate::commands::{
    bench, check, console, credit, dns, doctor, explain, key, peek, record, report, reset, rule,
    secret, status, top,
};
use crate::output::{ExitStatus, print_to_stderr};

/// Manage keys, and query, diagnose and benchmark a RateLimitly fleet.
///
/// Commands that send requests to a fleet read the API key from RATELIMITLY_AUTH_KEY.
#[derive(Parser)]
#[command(name = "r-ctl", version)]
enum Command {
    /// Generate, inspect and convert API keys.
    #[command(subcommand)]
    Key(key::Command),
    /// Generate fleet secrets.
    #[command(subcommand)]
    Secret(secret::Command),
    /// Request a decision. Exits with 0 for a grant, 1 for a refusal and 3 for no decision.
    Check(check::Args),
    /// Print the usage of buckets and leases without charging them.
    Peek(peek::Args),
    /// Charge buckets, even past their limits.
    Record(record::Args),
    /// Return tokens to buckets, stopping at zero used tokens.
    Credit(credit::Args),
    /// Reset the usage of buckets and leases to zero.
    Reset(reset::Args),
    /// Show every limit in a rules file that applies to one caller, and whether it is throttled.
    Explain(explain::Args),
    /// Read or reset one caller's buckets for a rule in a rules file.
    #[command(subcommand)]
    Rule(rule::Command),
    /// Show the most refused and the busiest buckets, and the guards. Live in a terminal.
    Top(top::Args),
    /// Send latency samples to trackers.
    Report(report::Args),
    /// Print the DNS records that clients use to discover a fleet.
    Dns(dns::Args),
    /// Print each node's state, rates and quota usage. Exits with 0 only if all are serving.
    Status(status::Args),
    /// Diagnose why clients get late replies or none. Exits with 1 if it finds a fault.
    Doctor(doctor::Args),
    /// Serve a live dashboard on loopback, with a search for callers.
    Console(console::Args),
    /// Generate load on a fleet, and print the throughput and latency percentiles.
    Bench(bench::Args),
}

/// Returns the clap definition of `r-ctl`, for generating manual pages and shell completions.
pub fn command() -> clap::Command {
    Command::command()
}

/// Runs `r-ctl` with the process's arguments, and returns its exit code.
pub fn main() -> ExitCode {
    let exit_status = parse_and_run().unwrap_or_else(|error| {
        print_to_stderr(format_args!("{error:#}"));
        if error.is::<NoDecision>() {
            ExitStatus::NoDecision
        } else {
            ExitStatus::UsageError
        }
    });
    ExitCode::from(exit_status as u8)
}

fn parse_and_run() -> Result<ExitStatus> {
    ensure_no_key_in_arguments(
        "the `key` commands read it from stdin, and the others from RATELIMITLY_AUTH_KEY",
    )?;
    let command = Command::parse();

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(run_command(command))
}

async fn run_command(command: Command) -> Result<ExitStatus> {
    match command {
        Command::Check(args) => return check::run(args).await,
        Command::Record(args) => return record::run(args).await,
        Command::Status(args) => return status::run(args).await,
        Command::Doctor(args) => return doctor::run(args).await,
        Command::Key(command) => key::run(command)?,
        Command::Secret(command) => secret::run(command)?,
        Command::Peek(args) => peek::run(args).await?,
        Command::Credit(args) => credit::run(args).await?,
        Command::Reset(args) => reset::run(args).await?,
        Command::Explain(args) => explain::run(args).await?,
        Command::Rule(command) => rule::run(command).await?,
        Command::Top(args) => top::run(args).await?,
        Command::Report(args) => report::run(args).await?,
        Command::Dns(args) => dns::run(args).await?,
        Command::Console(args) => console::run(args).await?,
        Command::Bench(args) => bench::run(args).await?,
    }
    Ok(ExitStatus::Success)
}
