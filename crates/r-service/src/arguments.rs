//! The check that keeps API keys off the command line.

use anyhow::{Result, ensure};
use r_wire::ApiKey;

/// Fails if any argument of this process contains an API key. `remedy` says where the key belongs.
///
/// Call this before parsing the arguments, because clap's errors repeat them.
pub fn ensure_no_key_in_arguments(remedy: &str) -> Result<()> {
    let has_key =
        std::env::args_os().any(|argument| ApiKey::occurs_in(&argument.to_string_lossy()));
    ensure!(
        !has_key,
        "an API key must not be an argument, because other users can see arguments: {remedy}"
    );
    Ok(())
}
