//! The `peers` file, a JSON list of the last known peers for the next start.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::{fs, io};

use r_fleet::Identity;
use r_wire::ServerId;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::state_dir::StateDir;

const FILE_NAME: &str = "peers";

/// The identity of the node that was last seen at each peer address.
pub type KnownPeers = BTreeMap<SocketAddr, Identity>;

/// One element of the JSON list. The field names are part of the file format.
#[derive(Serialize, Deserialize)]
struct PeerRecord {
    /// The address at which this node connected to the peer.
    peer: SocketAddr,
    server_id: u64,
    incarnation: u64,
    /// The addresses that the peer published.
    addresses: Vec<SocketAddr>,
}

/// Reads the file. If it is missing or corrupt, the result is empty, and the node finds its peers
/// through its settings and their inbound connections.
pub fn read_peers_file(state_dir: &StateDir) -> KnownPeers {
    let path = state_dir.join(FILE_NAME);
    let records = read_records(&path).unwrap_or_else(|error| {
        if error.kind() != io::ErrorKind::NotFound {
            let path = path.display();
            warn!(%path, %error, "cannot read the peers file; starting without it");
        }
        Vec::new()
    });

    records
        .into_iter()
        .map(|record| {
            let identity = Identity {
                server_id: ServerId(record.server_id),
                incarnation: record.incarnation,
                addresses: record.addresses,
            };
            (record.peer, identity)
        })
        .collect()
}

/// Replaces the file atomically.
pub fn write_peers_file(state_dir: &StateDir, peers: &KnownPeers) -> io::Result<()> {
    let records: Vec<PeerRecord> = peers
        .iter()
        .map(|(&peer, identity)| PeerRecord {
            peer,
            server_id: identity.server_id.0,
            incarnation: identity.incarnation,
            addresses: identity.addresses.clone(),
        })
        .collect();
    state_dir.replace_file(FILE_NAME, |file| Ok(serde_json::to_writer(file, &records)?))
}

fn read_records(path: &Path) -> io::Result<Vec<PeerRecord>> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}
