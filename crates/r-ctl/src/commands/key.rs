//! `r-ctl key`: generates, inspects and converts API keys.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use r_service::duration::parse_duration;
use r_service::secret_file::{parse_single_key, read_secret_stdin};
use r_wire::{ApiKey, AuthMethod, KeyFormat, Quotas};
use serde_json::json;
use strum::VariantNames;

use crate::output::{format_duration_ms, print_line, print_to_stderr};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Generate and print a key. Formats 1 and 2 round the quotas up.
    New(NewKeyArgs),
    /// Read a key from stdin, and print its ID and quotas but not its secret.
    Show {
        /// Print JSON.
        #[arg(long)]
        json: bool,
    },
    /// Read a key from stdin, and print it in another format with the same ID and secret.
    Convert {
        /// The key format to convert to.
        #[arg(long, value_parser = build_key_format_parser())]
        format: KeyFormat,
    },
}

#[derive(clap::Args)]
pub struct NewKeyArgs {
    /// The auth method. A cookie key sends its secret in plaintext, so use it on trusted networks
    /// only.
    #[arg(long, default_value = "aes", value_parser = build_auth_method_parser())]
    auth: AuthMethod,

    /// The key format: 1 for the published Python and Rust clients, 2 for newer clients, 0 for the
    /// C client before 1.0.
    #[arg(long, default_value = "1", value_parser = build_key_format_parser())]
    format: KeyFormat,

    /// The maximum number of live buckets.
    #[arg(long, value_name = "N", default_value_t = Quotas::default().buckets)]
    buckets: u32,

    /// The maximum number of live latency trackers.
    #[arg(long, value_name = "N", default_value_t = Quotas::default().trackers)]
    trackers: u32,

    /// The maximum number of distinct metrics labels.
    #[arg(long, value_name = "N", default_value_t = Quotas::default().labels)]
    labels: u32,

    /// The maximum tracker buffer size that official clients may request.
    #[arg(long, value_name = "N", default_value_t = Quotas::default().tracker_buffer)]
    tracker_buffer: u32,

    /// The maximum time for which a client may retransmit one request [default: 2s].
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    dedup_ttl: Option<Duration>,

    /// The maximum window [default: the maximum that the format supports].
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_window: Option<Duration>,
}

fn build_auth_method_parser() -> impl TypedValueParser<Value = AuthMethod> {
    PossibleValuesParser::new(AuthMethod::VARIANTS).try_map(|name| name.parse::<AuthMethod>())
}

fn build_key_format_parser() -> impl TypedValueParser<Value = KeyFormat> {
    PossibleValuesParser::new(["0", "1", "2"])
        .try_map(|number| number.parse().map(|index: usize| KeyFormat::ALL[index]))
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::New(args) => print_line(generate_key(&args)?.reveal().as_str()),
        Command::Show { json } => print_key_details(&read_key_from_stdin()?, json),
        Command::Convert { format } => print_converted_key(&read_key_from_stdin()?, format),
    }
}

fn generate_key(args: &NewKeyArgs) -> Result<ApiKey> {
    let window_ms = args.max_window.map(round_up_to_ms);
    if let Some(window_ms) = window_ms {
        ensure!(
            args.format != KeyFormat::V0,
            "format 0 has no window quota; omit --max-window or choose another format"
        );
        let max_window_ms = args.format.dialect().max_window_ms();
        ensure!(
            (1..=max_window_ms.into()).contains(&window_ms),
            "--max-window must be from 1ms to {:?} in format {}",
            Duration::from_millis(max_window_ms),
            args.format.number()
        );
    }

    let dedup_ttl_ms = match args.dedup_ttl {
        Some(ttl) => u32::try_from(round_up_to_ms(ttl)).context("--dedup-ttl is too long")?,
        None => Quotas::default().dedup_ttl_ms,
    };
    let quotas = Quotas {
        buckets: args.buckets,
        trackers: args.trackers,
        labels: args.labels,
        tracker_buffer: args.tracker_buffer,
        dedup_ttl_ms,
        window_ms: window_ms.map(|window_ms| window_ms as u64),
    };
    Ok(ApiKey::generate(args.auth, args.format, quotas)?)
}

fn round_up_to_ms(duration: Duration) -> u128 {
    duration.as_nanos().div_ceil(1_000_000)
}

/// Reads a bare key, or a keys file that contains exactly one key.
fn read_key_from_stdin() -> Result<ApiKey> {
    if io::stdin().is_terminal() {
        print_to_stderr("paste the key, then press Enter and Ctrl-D");
    }
    parse_single_key(&read_secret_stdin()?, "stdin")
}

fn print_converted_key(key: &ApiKey, format: KeyFormat) -> Result<()> {
    let converted = key.with_format(format)?;
    if converted.quotas() != key.quotas() {
        print_to_stderr(format_args!(
            "format {} cannot encode the same quotas; `r-ctl key show` prints the new values",
            format.number()
        ));
    }
    print_line(converted.reveal().as_str())
}

/// Prints every field of `key` except its secret.
fn print_key_details(key: &ApiKey, as_json: bool) -> Result<()> {
    let id = key.id().0;
    let auth = key.auth().to_string();
    let format = key.format().number();
    let Quotas {
        buckets,
        trackers,
        labels,
        tracker_buffer,
        dedup_ttl_ms,
        window_ms,
    } = key.quotas();

    if as_json {
        return print_line(json!({
            "key_id": id,
            "auth": auth,
            "format": format,
            "quotas": {
                "buckets": buckets,
                "trackers": trackers,
                "labels": labels,
                "tracker_buffer": tracker_buffer,
                "dedup_ttl_ms": dedup_ttl_ms,
                "max_window_ms": window_ms,
            },
        }));
    }

    let dedup_ttl = format_duration_ms(dedup_ttl_ms.into());
    let max_window = window_ms.map_or("no limit".into(), format_duration_ms);
    print_line(format_args!(
        "key_id          {id}\n\
         auth            {auth}\n\
         format          {format}\n\
         buckets         {buckets}\n\
         trackers        {trackers}\n\
         labels          {labels}\n\
         tracker_buffer  {tracker_buffer}\n\
         dedup_ttl       {dedup_ttl}\n\
         max_window      {max_window}"
    ))
}
