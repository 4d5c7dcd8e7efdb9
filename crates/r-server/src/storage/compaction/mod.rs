//! Compaction: replaces old parts of the log with a snapshot, and keeps the log within its bound.

mod compactor;
mod retention;
mod schedule;

pub use compactor::{CompactionStats, Compactor};
