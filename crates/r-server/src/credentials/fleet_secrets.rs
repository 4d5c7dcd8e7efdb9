//! The fleet secret file, which has one secret per line, and the secrets that are in use.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use blake2::{Blake2s256, Digest};
use parking_lot::RwLock;
use r_service::secret_file::{MIN_SECRET_BYTES, iter_lines, read_secret_file};
use r_service::toml_text::format_location;
use r_wire::ApiKey;
use zeroize::Zeroizing;

/// Bounds the work that an unauthenticated client can cause, since a handshake tries each secret.
const MAX_SECRETS: usize = 8;

/// The pre-shared key of the peer handshake, derived from one line of the fleet secret file.
pub type FleetSecret = Zeroizing<[u8; 32]>;

/// The fleet secrets in use. A reload replaces them while the peer tasks run.
pub struct SecretStore(RwLock<Arc<[FleetSecret]>>);

impl SecretStore {
    pub fn new(secrets: Vec<FleetSecret>) -> Self {
        Self(RwLock::new(secrets.into()))
    }

    pub fn get_secrets(&self) -> Arc<[FleetSecret]> {
        self.0.read().clone()
    }

    /// Replaces the secrets. A connection that was authenticated with a removed secret closes at
    /// its next request.
    pub fn set_secrets(&self, secrets: &[FleetSecret]) {
        *self.0.write() = secrets.into();
    }

    pub fn contains(&self, secret: &FleetSecret) -> bool {
        self.0.read().contains(secret)
    }
}

/// Reads the file at `path`, and derives a key from each line.
///
/// # Errors
///
/// The file is unreadable, has an invalid line, or has no secret or more than `MAX_SECRETS`. No
/// error contains a secret.
pub fn read_fleet_secrets(path: &Path) -> Result<Vec<FleetSecret>> {
    let text = read_secret_file(path, "fleet secret", MIN_SECRET_BYTES)?;
    let secrets: Vec<FleetSecret> = iter_lines(&text)
        .map(|(line_number, line)| {
            parse_line(line).with_context(|| format_location(path.display(), line_number))
        })
        .collect::<Result<_>>()?;

    ensure!(
        (1..=MAX_SECRETS).contains(&secrets.len()),
        "{} has {} secrets, and must have 1 to {MAX_SECRETS}; `r-ctl secret new` generates one",
        path.display(),
        secrets.len()
    );
    Ok(secrets)
}

fn parse_line(line: &str) -> Result<FleetSecret> {
    // A comment that was read as a secret would admit anyone who guessed its text, or who knew the
    // secret that it comments out.
    ensure!(
        !line.starts_with('#'),
        "this file cannot have comments, and a secret cannot start with #; delete the line"
    );
    ensure!(
        line.len() >= MIN_SECRET_BYTES,
        "a fleet secret has at least {MIN_SECRET_BYTES} bytes, and this has {}; \
         `r-ctl secret new` generates one",
        line.len()
    );
    // With an API key as the secret, every client could join the fleet.
    ensure!(
        !ApiKey::occurs_in(line),
        "this is an API key, not a fleet secret; `r-ctl secret new` generates one"
    );

    let hasher = Blake2s256::new_with_prefix("r-server fleet secret\0").chain_update(line);
    Ok(Zeroizing::new(hasher.finalize().into()))
}
