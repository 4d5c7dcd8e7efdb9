//! The process entry point: arguments, logging and the async runtime.

use std::num::NonZero;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use r_service::arguments::ensure_no_key_in_arguments;
use r_service::logging::{
    LogFormat, flush_log, init_logging, install_panic_hook, report_fatal_error,
};
use tokio::runtime::{Builder, Runtime};

use crate::config::Settings;
use crate::run::run_gateway;

/// Returns the command-line definition, for generating man pages and shell completions.
pub fn command() -> clap::Command {
    Settings::command()
}

/// Runs the gateway with the process's arguments, and returns the exit code.
pub fn main() -> ExitCode {
    match try_main() {
        Ok(()) => {
            flush_log();
            ExitCode::SUCCESS
        }
        Err(error) => report_fatal_error("r-gateway", &error, LogFormat::Text),
    }
}

fn try_main() -> Result<()> {
    ensure_no_key_in_arguments("set RATELIMITLY_AUTH_KEY, or pass --key-file FILE")?;
    install_panic_hook();
    // A core dump would contain the API key and the access tokens.
    r_sys::forbid_core_dumps();

    let settings = Settings::parse().merge_config_file()?;
    init_logging(Some(LogFormat::Text), "info");

    let worker_count = settings.workers.map_or(1, NonZero::get);
    build_runtime(worker_count)?.block_on(run_gateway(settings))
}

fn build_runtime(worker_count: u8) -> std::io::Result<Runtime> {
    if worker_count == 1 {
        return Builder::new_current_thread().enable_all().build();
    }
    Builder::new_multi_thread()
        .worker_threads(worker_count.into())
        .enable_all()
        .build()
}
