//! The fleet's latest counts, from which the local fallback starts.
//!
//! - `report` is what one reply says about one bucket.
//! - `table` stores a bounded number of reports.
//! - `cache` selects the reports to store, and adds the locks and the clock.

mod cache;
mod report;
mod table;

pub(crate) use cache::UsageCache;
pub(crate) use report::FleetUsage;
