//! The snapshot: a file with the engine's state, which replaces the log up to some block.

mod file;
pub(super) mod format;
mod paced_writer;

pub use file::{SnapshotFile, SnapshotInfo, measure_snapshot, save_snapshot};
