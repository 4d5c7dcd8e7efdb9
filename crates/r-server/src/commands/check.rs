//! `r-server check`: validates the files that a start or a reload reads. It binds no socket and
//! writes no file.

use std::io::Write;

use anyhow::Result;
use r_service::logging::flush_log;

use crate::config::{Config, Flags};
use crate::credentials::Credentials;
use crate::storage::{Confidence, StateDir, read_assignments_file};

/// Prints a one-line summary if the settings, the keys and the fleet secrets are valid.
pub fn check_config(flags: Flags) -> Result<()> {
    let config = Config::load(flags)?;
    let credentials = Credentials::read(&config.credentials)?;

    let keys = &credentials.keys;
    keys.validate()?;

    // Without a home directory there is no default state directory, and so no known key.
    let default_path = || StateDir::get_default_path(config.node.listen[0]).ok();
    if let Some(state_path) = config.node.state_dir.clone().or_else(default_path) {
        let assignments = keys.assign(read_assignments_file(&state_path), Confidence::Pinned);
        keys.check_assignments(&assignments)?;
    }

    // Warnings about the files are queued, and must precede the summary.
    flush_log();
    let _ = writeln!(
        std::io::stdout(),
        "ok keys={} tenants={} fleet_secrets={}",
        credentials.key_count(),
        credentials.tenant_count(),
        credentials.fleet_secret_count()
    );
    Ok(())
}
