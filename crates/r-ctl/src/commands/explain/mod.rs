//! `r-ctl explain`: shows every limit that applies to one caller, and resets them.

mod query;
mod text;

use std::path::PathBuf;

use anyhow::Result;
use r_client::ConfigError;
use r_rules::Rules;
use r_rules::explain::Explanation;

use crate::connection::ConnectionArgs;
use crate::key_parts::read_stdin_values;
use crate::output::{escape_text, print_line, print_to_stderr};
pub use query::{CallerQuery, explain_caller, reset_caller};
use text::format_explanation;

/// The parts whose values are never secrets.
const PRINTABLE_PARTS: [&str; 5] = ["identity", "address", "plan", "host", "route"];

#[derive(clap::Args)]
pub struct Args {
    /// The rules file. Overrides in environment variables apply, as they do in the service.
    file: PathBuf,

    /// What is known about the caller: key parts such as identity=42, address=192.0.2.1,
    /// host=NAME or header:NAME=VALUE; plan=NAME; a request such as POST /login?next=1; and the
    /// name of a rule, to omit the others. The value - is replaced by a line from stdin, which
    /// keeps a secret token off the command line.
    #[arg(value_name = "CALLER")]
    words: Vec<String>,

    /// First reset the caller's usage and lockouts under every rule that applies. Slots, and limits
    /// that all callers share, are not reset.
    #[arg(long)]
    reset: bool,

    /// Print only which rules and limits apply. This needs no fleet and no key.
    #[arg(long, conflicts_with = "reset")]
    offline: bool,

    /// Print JSON.
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let rules = Rules::load(&args.file)?;
    let mut query = CallerQuery::parse(&rules, &args.words)?;
    let reset_hint = format_reset_hint(&query);
    read_stdin_values(&mut query.key_values)?;
    let mut explanation = query.list_limits(&rules)?;

    let client = match (!args.offline)
        .then(|| args.connection.build_client())
        .transpose()
    {
        Err(error) if !args.reset && is_unconfigured(&error) => {
            print_to_stderr(format_args!("usage is not shown: {error}"));
            None
        }
        result => result?,
    };
    let mut freed_tokens = None;
    if let Some(client) = &client {
        if args.reset {
            freed_tokens = Some(reset_caller(&rules, &query, client).await?);
        }
        explanation = explain_caller(&rules, &query, client).await?;
    }

    if args.json {
        print_json(&explanation, freed_tokens)
    } else {
        if let Some(freed_tokens) = freed_tokens {
            print_line(format_args!("tokens freed: {freed_tokens}"))?;
        }
        print_line(format_explanation(&explanation, &reset_hint).trim_end())
    }
}

fn is_unconfigured(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(ConfigError::NoKey | ConfigError::NoFleet)
    )
}

fn print_json(explanation: &Explanation, freed_tokens: Option<u64>) -> Result<()> {
    let mut json = serde_json::to_value(explanation)?;
    if let Some(freed_tokens) = freed_tokens {
        json["freed_tokens"] = freed_tokens.into();
    }
    print_line(json)
}

/// Returns this process's command line with `--reset`, or a description of it if it may contain a
/// secret or is not printable. `query` must not yet have its values from stdin.
fn format_reset_hint(query: &CallerQuery) -> String {
    let may_have_secret = query.request.is_some()
        || query
            .key_values
            .iter()
            .any(|key_value| !PRINTABLE_PARTS.contains(&key_value.part.as_str()));
    let mut words: Vec<_> = std::env::args_os()
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let flag_index = words
        .iter()
        .position(|word| word == "--")
        .unwrap_or(words.len());
    words.insert(flag_index, "--reset".into());

    match shlex::try_join(words.iter().map(String::as_str)) {
        Ok(command) if !may_have_secret && escape_text(&command) == command => command,
        _ => "repeat this command with --reset".into(),
    }
}
