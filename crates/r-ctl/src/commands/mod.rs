//! One module for each subcommand. Each has its clap arguments and a `run` function.

pub mod bench;
pub mod check;
pub mod console;
pub mod credit;
pub mod dns;
pub mod doctor;
pub mod explain;
pub mod key;
pub mod peek;
pub mod record;
pub mod report;
pub mod reset;
pub mod rule;
pub mod secret;
pub mod status;
pub mod top;
