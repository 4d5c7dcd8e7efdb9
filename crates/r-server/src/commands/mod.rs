//! The command line and its subcommands.

mod check;
mod cli;
mod dev;
mod run;

pub use cli::{command, main};
