//! `r-ctl top`: the tenant's most refused and busiest buckets, and its guards.

mod live;
mod report;
mod table;

use std::env;
use std::io::{self, IsTerminal};

use anyhow::Result;

use crate::connection::{ConnectionArgs, finish_call};
use crate::output::print_line;

#[derive(clap::Args)]
pub struct Args {
    /// Print the tables once, as JSON.
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.build_client()?;
    let has_cursor_control = env::var_os("TERM").is_none_or(|name| name != "dumb");
    let is_interactive = io::stdin().is_terminal() && io::stdout().is_terminal();
    if !args.json && is_interactive && has_cursor_control {
        return live::run_until_quit(&client).await;
    }

    let top = finish_call(&client, client.top().await).await?;
    if args.json {
        return print_line(escape_json(&serde_json::to_string(&top)?));
    }
    let lines = report::format_report(&top, None);
    lines.iter().try_for_each(|line| print_line(&line.text))
}

/// Escapes the unprintable characters that JSON allows in strings, such as C1 controls and bidi
/// overrides, because a terminal would interpret them.
fn escape_json(json: &str) -> String {
    let mut escaped = String::new();
    for character in json.chars() {
        if character < '\x7F' || character.escape_debug().len() == 1 {
            escaped.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                escaped += &format!("\\u{unit:04x}");
            }
        }
    }
    escaped
}
