//! Commands that run the workspace's programs.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Returns a command for one of the workspace's programs, such as `r-server`. It inherits no
/// environment variable.
///
/// `tests/e2e/Cargo.toml` lists each program's `main.rs` as a binary named `tested_*`. Cargo
/// therefore builds it before every test run, from the libraries that it has already compiled for
/// the tests. Outside a test, the program must be in the directory of the current executable.
pub fn create_command(name: &str) -> Command {
    let variable = format!("CARGO_BIN_EXE_tested_{}", name.replace('-', "_"));
    let path = match env::var_os(variable) {
        Some(path) => PathBuf::from(path),
        None => env::current_exe().unwrap().with_file_name(name),
    };
    assert!(
        path.exists(),
        "{} does not exist: build {name}, or for a test, list it in tests/e2e/Cargo.toml and use \
         `cargo test`",
        path.display()
    );
    create_isolated_command(&path)
}

/// Returns a command for the executable at `path` that inherits no environment variable.
pub(crate) fn create_isolated_command(path: &Path) -> Command {
    let mut command = Command::new(path);
    command.env_clear().env("NO_COLOR", "1");
    command
}

/// Returns a command that runs `command` through `launcher`: a program and its options, such as
/// `unshare --time`, that executes its remaining arguments.
///
/// The result has the arguments of `command` and only the environment variables that were set on
/// it. With an empty `launcher`, it runs the program directly.
pub fn wrap_command(launcher: &[impl AsRef<OsStr>], command: &Command) -> Command {
    let mut words: Vec<&OsStr> = launcher.iter().map(AsRef::as_ref).collect();
    words.push(command.get_program());
    words.extend(command.get_args());
    let variables = command
        .get_envs()
        .filter_map(|(name, value)| Some((name, value?)));

    let mut wrapped = Command::new(words[0]);
    wrapped.args(&words[1..]).env_clear().envs(variables);
    wrapped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapped_command_keeps_arguments_and_only_explicit_variables() {
        let mut command = Command::new("/usr/bin/env");
        command.arg("SECOND=2").env("FIRST", "1");

        let output = wrap_command(&["/usr/bin/env", "--"], &command)
            .output()
            .unwrap();

        assert_eq!(output.stdout, b"FIRST=1\nSECOND=2\n");
    }
}
