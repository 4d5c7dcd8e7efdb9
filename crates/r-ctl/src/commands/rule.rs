//! `r-ctl rule`: reads or resets the buckets that an HTTP rule assigns to one caller.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use r_client::{Bucket, BucketStatus, Client, Reason};
use r_rules::Rules;
use r_rules::explain::read_buckets;

use super::reset::reset_buckets;
use crate::connection::{ConnectionArgs, finish_call};
use crate::key_parts::{KeyValue, read_stdin_values, to_pairs};
use crate::output::{format_bucket_usage, format_duration_ms, print_line};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a caller's remaining tokens without charging any.
    Peek(Args),
    /// Reset a caller's usage to zero, and end its lockout.
    Reset(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// The rules file. Overrides in environment variables apply, as they do in the service.
    file: PathBuf,

    /// The name of the rule.
    rule: String,

    /// The values of the rule's key parts, such as identity=42 or address=192.0.2.1, and plan=NAME
    /// if the caller has a plan. The value - is replaced by a line from stdin, which keeps a secret
    /// token off the command line.
    #[arg(value_name = "PART=VALUE")]
    parts: Vec<String>,

    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(command: Command) -> Result<()> {
    let (Command::Peek(args) | Command::Reset(args)) = &command;
    let rules = Rules::load(&args.file)?;

    let key_values = args.parts.iter().map(|argument| KeyValue::parse(argument));
    let mut key_values = key_values.collect::<Result<Vec<_>>>()?;
    read_stdin_values(&mut key_values)?;
    let (names, buckets): (Vec<String>, Vec<Bucket>) = rules
        .lookup_buckets(&args.rule, &to_pairs(&key_values))?
        .into_iter()
        .unzip();

    if buckets.is_empty() {
        return print_line(format_args!("{}: unlimited", args.rule));
    }

    let client = args.connection.build_client()?;
    match command {
        Command::Peek(_) => print_usage(&client, &names, &buckets).await,
        Command::Reset(_) => {
            // Freeing the slot of a running request would admit more than max_concurrent.
            let buckets: Vec<_> = buckets
                .into_iter()
                .filter(|bucket| !bucket.is_lease())
                .collect();
            ensure!(
                !buckets.is_empty(),
                "the caller has only slots under this rule, which are freed when its requests end"
            );
            reset_buckets(&client, &buckets).await
        }
    }
}

/// Reads `buckets` without charging them, and prints one line for each under its entry in `names`.
async fn print_usage(client: &Client, names: &[String], buckets: &[Bucket]) -> Result<()> {
    let statuses = finish_call(client, read_buckets(client, buckets).await).await?;

    for ((name, bucket), status) in names.iter().zip(buckets).zip(&statuses) {
        print_line(format_args!("{name}: {}", format_status(bucket, status)))?;
    }
    Ok(())
}

fn format_status(bucket: &Bucket, status: &BucketStatus) -> String {
    let limit = bucket.limit();
    if bucket.is_lease() {
        return format!("{} of {limit} slots free", status.remaining);
    }

    let empty_after_ms = status.empty_after.unwrap_or_default().as_millis() as u64;
    let mut text = format_bucket_usage(status.remaining, limit, empty_after_ms);
    if status.used > limit {
        text += &format!(", {} over the limit", status.used - limit);
    }
    if status.refused == Some(Reason::LockedOut) {
        let lockout_ms = status.retry_after.unwrap_or_default().as_millis() as u64;
        text += &format!(", locked out for {}", format_duration_ms(lockout_ms));
    }
    text
}
