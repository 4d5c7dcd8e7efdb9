//! Parses the arguments, sets up the process and runs a subcommand.

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use r_service::arguments::ensure_no_key_in_arguments;
use r_service::logging::{
    LogFormat, flush_log, init_logging, install_panic_hook, report_fatal_error,
};

use super::check::check_config;
use super::dev::run_dev_fleet;
use super::run::run_node;
use crate::config::{Config, Flags};

const PROGRAM: &str = "r-server";

/// A self-hosted admission-control server for the RateLimitly protocol.
#[derive(Parser)]
#[command(name = PROGRAM, version)]
enum Command {
    /// Run a temporary fleet on loopback: three nodes, a DNS server and a new API key.
    Dev,
    /// Run one node. SIGHUP reloads its keys, fleet secrets and tenant settings.
    Run(Box<Flags>),
    /// Validate the settings and the files that they name, without starting a node.
    Check(Box<Flags>),
}

/// Returns the definition of the command line, for generating man pages and shell completions.
pub fn command() -> clap::Command {
    Command::command()
}

/// Runs the subcommand in the process's arguments, and returns the exit code.
pub fn main() -> ExitCode {
    // This check precedes parsing, because clap's errors repeat the arguments.
    if let Err(error) = ensure_no_key_in_arguments("put keys in the file named by --keys") {
        return report_fatal_error(PROGRAM, &error, LogFormat::Text);
    }

    abort_on_panic();
    // A core dump would contain the API keys and fleet secrets.
    r_sys::forbid_core_dumps();
    r_sys::lower_mmap_threshold();

    let log_format;
    let result = match Command::parse() {
        Command::Dev => {
            log_format = init_logging(None, "error");
            block_on(run_dev_fleet())
        }
        Command::Check(flags) => {
            log_format = init_logging(Some(LogFormat::Text), "warn");
            check_config(*flags)
        }
        Command::Run(flags) => {
            // The config file may set the log format, so it is loaded before logging starts.
            let config = Config::load((*flags).clone());
            let configured_format = match &config {
                Ok(config) => config.node.log_format,
                Err(_) => flags.log_format,
            };
            log_format = init_logging(configured_format, "info");
            config.and_then(|config| block_on(run_node(*flags, config)))
        }
    };

    match result {
        Ok(()) => {
            flush_log();
            ExitCode::SUCCESS
        }
        Err(error) => report_fatal_error(PROGRAM, &error, log_format),
    }
}

/// Makes a panic on any thread abort the process, so that a node with a dead worker cannot appear
/// healthy.
fn abort_on_panic() {
    install_panic_hook();
    let log_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic_info| {
        log_panic(panic_info);
        std::process::abort();
    }));
}

/// Runs `future` on a single-threaded runtime, which is enough because UDP workers have their
/// own threads.
fn block_on(future: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(future);

    // Dropping the runtime would wait for a blocked reload or DNS lookup.
    runtime.shutdown_background();
    result
}
