//! The `server-id` file, which keeps a node's ID across restarts.

use std::fs;
use std::io::{self, ErrorKind, Write};

use anyhow::{Result, bail};
use r_wire::ServerId;
use tracing::warn;

use super::state_dir::StateDir;
use crate::runtime::clock;

const FILE_NAME: &str = "server-id";

/// Returns `configured_id`, or else the stored ID, or else a new one, and stores the result.
///
/// # Errors
///
/// `configured_id` is `None`, and the file exists but is unreadable or invalid.
pub fn resolve_server_id(
    state_dir: &StateDir,
    configured_id: Option<ServerId>,
) -> Result<ServerId> {
    let server_id = match configured_id {
        Some(server_id) => server_id,
        None => match read_server_id(state_dir) {
            Ok(Some(stored_id)) => stored_id,
            Ok(None) => ServerId::from_start_time(clock::now().unix_ms / 1000, getrandom::u32()?),
            Err(error) => bail!(
                "cannot read the server ID in {}: {error}; set --server-id",
                state_dir.join(FILE_NAME).display()
            ),
        },
    };

    // A failure is only logged, so that a node can start on a full disk.
    if let Err(error) = store_server_id(state_dir, server_id) {
        warn!(
            %error,
            "cannot save the server ID; without --server-id it changes at the next start"
        );
    }
    Ok(server_id)
}

/// Writes `server_id` unless the file already has it.
pub fn store_server_id(state_dir: &StateDir, server_id: ServerId) -> io::Result<()> {
    if read_server_id(state_dir).is_ok_and(|stored_id| stored_id == Some(server_id)) {
        return Ok(());
    }
    state_dir.replace_file(FILE_NAME, |file| writeln!(file, "{server_id}"))
}

/// Returns `None` if the file does not exist.
fn read_server_id(state_dir: &StateDir) -> Result<Option<ServerId>> {
    match fs::read_to_string(state_dir.join(FILE_NAME)) {
        Ok(text) => Ok(Some(ServerId(text.trim().parse()?))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    }
}
