//! Generates manual pages and shell completions from the programs' clap definitions.
//!
//! For packagers: `r-manuals /usr/share` writes them to the paths that Debian uses.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap_complete::Shell;

/// Writes the files under the directory that is the process's first argument.
///
/// # Errors
///
/// Fails if the argument is missing, or if a directory or file cannot be written.
pub fn main() -> Result<()> {
    let share_directory = std::env::args_os()
        .nth(1)
        .map(PathBuf::from)
        .context("usage: r-manuals SHARE_DIRECTORY")?;

    for mut command in [r_server::command(), r_ctl::command(), r_gateway::command()] {
        let manual_directory = create_subdirectory(&share_directory, "man/man1")?;
        clap_mangen::generate_to(command.clone(), manual_directory)?;

        let program = command.get_name().to_owned();
        let completions = [
            (Shell::Bash, "bash-completion/completions", program.clone()),
            (Shell::Zsh, "zsh/vendor-completions", format!("_{program}")),
            (
                Shell::Fish,
                "fish/vendor_completions.d",
                format!("{program}.fish"),
            ),
        ];
        for (shell, subdirectory, file_name) in completions {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, &program, &mut script);

            let directory = create_subdirectory(&share_directory, subdirectory)?;
            fs::write(directory.join(file_name), script)?;
        }
    }
    Ok(())
}

/// Creates `relative_path` under `parent`, with any missing ancestors, and returns its full path.
fn create_subdirectory(parent: &Path, relative_path: &str) -> Result<PathBuf> {
    let directory = parent.join(relative_path);
    fs::create_dir_all(&directory)
        .with_context(|| format!("cannot create the directory {}", directory.display()))?;
    Ok(directory)
}
