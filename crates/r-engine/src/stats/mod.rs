//! A node's statistics. Each worker has its own counters, which are summed on demand.

mod totals;
mod worker;

pub use totals::{EngineStats, LabelStats, TenantStats};
pub use worker::WorkerStats;
