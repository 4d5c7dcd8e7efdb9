//! The operation log on disk: append-only segment files, and a sparse index of them in memory.

mod extent;
mod format;
mod index;
mod scan;
mod startup;
mod writer;

pub use index::{LogIndex, Segment};
pub use startup::StoredLog;
pub use writer::LogWriter;
