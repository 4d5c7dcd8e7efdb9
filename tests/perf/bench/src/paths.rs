//! The directories that the benchmark reads and writes.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

pub fn get_workspace_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..")
}

/// Returns Cargo's target directory, in which this executable is `release/r-bench`.
pub fn find_target_directory() -> Result<PathBuf> {
    let executable = env::current_exe()?;
    let directory = executable
        .ancestors()
        .nth(2)
        .context("r-bench must run from Cargo's target directory")?;
    Ok(directory.into())
}

/// Creates and returns the directory for the competitors, the servers' files and the results.
///
/// The system's temporary directory is not used: it may be in memory, which would make snapshots
/// cheaper than they are in production.
pub fn create_bench_directory() -> Result<PathBuf> {
    let directory = find_target_directory()?.join("bench");
    fs::create_dir_all(&directory)?;
    Ok(directory)
}
