//! Starting a server process that is pinned to one core and cannot outlive the benchmark.

use std::process::Command;

use anyhow::{Context, Result};
use r_harness::{Process, run_on_core, wrap_command};

use crate::paths::create_bench_directory;

/// A launcher, from util-linux, after which the kernel kills the process when the thread that
/// started it exits. Even a benchmark that is killed therefore leaves no server running.
pub const KILL_WITH_PARENT: [&str; 2] = ["setpriv", "--pdeathsig=KILL"];

/// Starts `command` on `core`, and waits until it logs `ready_text`. The process has only the
/// environment variables that were set on `command`.
pub fn start_server(command: &Command, core: usize, ready_text: &str) -> Result<Process> {
    let mut wrapped_command = wrap_command(&KILL_WITH_PARENT, command);
    wrapped_command.current_dir(create_bench_directory()?);

    let mut process = run_on_core(core, || Process::spawn(&mut wrapped_command));
    process
        .try_wait_for_log(ready_text)
        .with_context(|| describe_failed_start(&process))?;
    Ok(process)
}

pub fn describe_failed_start(process: &Process) -> String {
    format!("a server did not start; its log:\n{}", process.read_log())
}
