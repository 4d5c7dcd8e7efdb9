//! The `key-assignments` file, a JSON object that gives the tenant of each known key ID.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use r_engine::MAX_TENANT_NAME_BYTES;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::state_dir::StateDir;

const FILE_NAME: &str = "key-assignments";

/// The assignment of each known key, by key ID.
pub type Assignments = BTreeMap<u64, Assignment>;

/// The tenant of one key. The field names are part of the file format, and their order is part of
/// the peer protocol.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub tenant: String,
    /// When this node, or a peer that has the same assignment, first read the key.
    pub first_seen_unix_ms: u64,
    pub confidence: Confidence,
}

/// How well an [`Assignment`] is supported, in ascending order. It decides whether a peer's
/// different assignment replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Confidence {
    /// It comes only from a keys file at startup, as on a node that has lost its state.
    Unconfirmed,
    /// A peer has it too, or the node has loaded state of the tenant since it was made.
    Confirmed,
    /// It was made by a reload or by `from=`, or for a tenant that already had state.
    Pinned,
}

impl Assignment {
    /// Whether the engine accepts the tenant's name.
    pub fn is_valid(&self) -> bool {
        (1..=MAX_TENANT_NAME_BYTES).contains(&self.tenant.len())
    }
}

/// Reads the file in the state directory at `directory`, which need not exist or be locked. If the
/// file is missing or corrupt, the result is empty.
pub fn read_assignments_file(directory: &Path) -> Assignments {
    let path = directory.join(FILE_NAME);
    parse_file(&path).unwrap_or_else(|error| {
        if error.kind() != io::ErrorKind::NotFound {
            let path = path.display();
            warn!(%path, %error, "cannot read the key assignments; treating every key as new");
        }
        Assignments::new()
    })
}

/// Replaces the file atomically.
pub fn write_assignments_file(state_dir: &StateDir, assignments: &Assignments) -> io::Result<()> {
    state_dir.replace_file(FILE_NAME, |file| {
        Ok(serde_json::to_writer(file, assignments)?)
    })
}

fn parse_file(path: &Path) -> io::Result<Assignments> {
    let assignments: Assignments = serde_json::from_slice(&fs::read(path)?)?;
    if !assignments.values().all(Assignment::is_valid) {
        return Err(io::Error::other("a tenant name is empty or too long"));
    }
    Ok(assignments)
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const SAMPLE: &str = r#"{"18446744073709551615":{"tenant":"shop","first_seen_unix_ms":7,"confidence":"pinned"}}"#;

    #[test]
    fn documented_format_is_read_and_rewritten_identically() {
        let directory = TempDir::new().unwrap();
        let state_dir = StateDir::open(directory.path()).unwrap();
        fs::write(state_dir.join(FILE_NAME), SAMPLE).unwrap();

        let assignments = read_assignments_file(directory.path());
        assert_eq!(assignments[&u64::MAX].tenant, "shop");

        fs::remove_file(state_dir.join(FILE_NAME)).unwrap();
        write_assignments_file(&state_dir, &assignments).unwrap();
        let contents = fs::read_to_string(state_dir.join(FILE_NAME)).unwrap();
        assert_eq!(contents, SAMPLE);
    }

    #[test]
    fn corrupt_file_is_read_as_empty() {
        let directory = TempDir::new().unwrap();
        for contents in [&SAMPLE[..40], &SAMPLE.replace("shop", "")] {
            fs::write(directory.path().join(FILE_NAME), contents).unwrap();
            assert_eq!(read_assignments_file(directory.path()), Assignments::new());
        }
    }
}
