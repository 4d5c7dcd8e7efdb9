//! Building the workspace's programs and installing the competitors.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result, ensure};

use crate::paths::{create_bench_directory, find_target_directory, get_workspace_root};

/// Redis 8.8 introduced `INCREX`.
const REDIS_PACKAGE: &str = "redis-server>=8.8";
const THROTTLECRAB_VERSION: &str = "0.4.40";

/// Builds `package` and returns the path of its executable. It is built alone, so that it has the
/// same Cargo features as a user's build.
pub fn build_package(package: &str) -> Result<PathBuf> {
    let target_directory = find_target_directory()?;
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .current_dir(get_workspace_root())
        .args(["build", "--release", "--quiet", "--package", package])
        .arg("--target-dir")
        .arg(&target_directory);

    // `cargo run` sets these variables. ring's build script tracks them, so inheriting them would
    // rebuild ring and everything that depends on it.
    for (name, _) in env::vars_os() {
        let name_text = name.to_string_lossy();
        if name_text.starts_with("CARGO_PKG_") || name_text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }

    run_command(&mut cargo)?;
    Ok(target_directory.join("release").join(package))
}

/// Installs Redis if necessary, and returns the path of `redis-server`.
pub fn install_redis() -> Result<PathBuf> {
    install_from_conda_forge(REDIS_PACKAGE, "redis", "redis-server")
}

/// Installs throttlecrab if necessary, and returns the path of `throttlecrab-server`.
pub fn install_throttlecrab() -> Result<PathBuf> {
    install_if_missing("throttlecrab", "throttlecrab-server", |prefix| {
        let protoc = install_from_conda_forge("libprotobuf", "protoc", "protoc")?;
        run_command(
            Command::new(env!("CARGO"))
                .env("PROTOC", protoc)
                .args(["install", "--locked", "throttlecrab-server"])
                .args(["--version", THROTTLECRAB_VERSION, "--root"])
                .arg(prefix),
        )
    })
}

/// Returns a line that gives the competitors' versions.
pub fn describe_competitors() -> Result<String> {
    let output = Command::new(install_redis()?).arg("--version").output()?;
    let banner = String::from_utf8(output.stdout)?;
    let redis_version = banner
        .split(' ')
        .find_map(|word| word.strip_prefix("v="))
        .with_context(|| format!("`redis-server --version` printed no version: {banner:?}"))?;
    Ok(format!(
        "Competitors: Redis {redis_version} and throttlecrab-server {THROTTLECRAB_VERSION}.\n"
    ))
}

/// Runs `command` to completion. Its output goes to standard error, because standard output is for
/// the tables.
pub fn run_command(command: &mut Command) -> Result<()> {
    let status = command
        .stdout(io::stderr())
        .status()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}

fn install_from_conda_forge(package: &str, directory_name: &str, program: &str) -> Result<PathBuf> {
    install_if_missing(directory_name, program, |prefix| {
        run_command(
            Command::new("micromamba")
                .args(["create", "--yes", "--quiet", "-c", "conda-forge"])
                .args([package, "--prefix"])
                .arg(prefix),
        )
        .with_context(|| format!("cannot install {package}; micromamba must be on PATH"))
    })
}

/// Returns the path `PREFIX/bin/program`, after calling `install` with `PREFIX` if it is missing.
/// `PREFIX` is `directory_name` in the competitors' directory.
fn install_if_missing(
    directory_name: &str,
    program: &str,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let competitors_directory = match env::var_os("R_BENCH_PEERS") {
        Some(directory) => path::absolute(directory)?,
        None => create_bench_directory()?.join("competitors"),
    };
    let prefix = competitors_directory.join(directory_name);

    let executable = prefix.join("bin").join(program);
    if !executable.exists() {
        eprintln!("installing {program} in {}", prefix.display());
        install(&prefix)?;
    }
    Ok(executable)
}
