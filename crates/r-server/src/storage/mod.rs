//! The state directory and its files: the operation log, the snapshot, the server ID and the peers
//! file.
//!
//! `docs/internals/formats.md` specifies their formats.

mod assignments_file;
mod clock_reading;
mod cold_marker;
mod compaction;
mod context;
mod frame;
mod log;
mod pacing;
mod peers_file;
mod recovery;
mod server_id;
mod service;
mod snapshot;
mod state_dir;
#[cfg(test)]
mod tests;

pub use assignments_file::{
    Assignment, Assignments, Confidence, read_assignments_file, write_assignments_file,
};
pub use cold_marker::ColdMarker;
pub use context::StorageContext;
pub use peers_file::{KnownPeers, read_peers_file, write_peers_file};
pub use server_id::resolve_server_id;
pub use service::{LoadedState, Storage, StorageStats};
pub use state_dir::StateDir;
