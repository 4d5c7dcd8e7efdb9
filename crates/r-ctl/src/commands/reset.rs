//! `r-ctl reset`: sets the usage of buckets to zero.

use anyhow::{Context, Result, ensure};
use r_client::top::{BucketRow, Top};
use r_client::{Bucket, Client};

use crate::bucket_args::{BUCKETS_ID, BucketArgs, LeaseArgs};
use crate::connection::{ConnectionArgs, finish_call};
use crate::output::print_line;

/// The fewest digits that select a bucket, so that a typing error is unlikely to select another.
const MIN_ID_DIGITS: usize = 8;

#[derive(clap::Args)]
#[command(mut_arg(BUCKETS_ID, |arg| arg.required_unless_present_any(["leases", "ids"])))]
pub struct Args {
    #[command(flatten)]
    buckets: BucketArgs,

    #[command(flatten)]
    leases: LeaseArgs,

    /// A bucket that `r-ctl top` lists, by at least the first 8 digits of its ID. Its lockout ends
    /// too. Repeatable.
    #[arg(long = "id", value_name = "ID", value_parser = parse_id_prefix)]
    #[arg(conflicts_with_all = [BUCKETS_ID, "leases"])]
    ids: Vec<String>,

    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let mut buckets = args.buckets.build_buckets(1)?;
    buckets.extend(args.leases.leases);

    let client = args.connection.build_client()?;
    if args.ids.is_empty() {
        reset_buckets(&client, &buckets).await
    } else {
        reset_listed_buckets(&client, &args.ids).await
    }
}

/// Resets `buckets`, and prints the number of tokens that were freed.
pub async fn reset_buckets(client: &Client, buckets: &[Bucket]) -> Result<()> {
    let freed_tokens = finish_call(client, client.reset(buckets).await).await?;
    print_line(format_args!("tokens freed: {freed_tokens}"))
}

/// Resets the listed bucket of each of `id_prefixes`, or none if any prefix does not select one.
async fn reset_listed_buckets(client: &Client, id_prefixes: &[String]) -> Result<()> {
    let top = finish_call(client, client.top().await).await?;
    let rows: Vec<_> = id_prefixes
        .iter()
        .map(|prefix| find_row(&top, prefix))
        .collect::<Result<_>>()?;

    let mut freed_tokens = 0;
    for row in rows {
        freed_tokens += finish_call(client, client.reset_row(row).await).await?;
    }
    print_line(format_args!("tokens freed: {freed_tokens}"))
}

fn find_row<'a>(top: &'a Top, id_prefix: &str) -> Result<&'a BucketRow> {
    let rows = top.refused.iter().chain(&top.busiest);
    let mut matches = rows.filter(|row| row.id.to_string().starts_with(id_prefix));
    let row = matches
        .next()
        .with_context(|| format!("`r-ctl top` lists no bucket with the ID {id_prefix}"))?;
    ensure!(
        matches.all(|other| other.id == row.id),
        "several IDs start with {id_prefix}: `r-ctl top --json` prints them in full"
    );
    Ok(row)
}

fn parse_id_prefix(text: &str) -> Result<String> {
    ensure!(
        (MIN_ID_DIGITS..=32).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_hexdigit()),
        "expected {MIN_ID_DIGITS} to 32 hexadecimal digits"
    );
    Ok(text.to_ascii_lowercase())
}
