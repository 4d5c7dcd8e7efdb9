//! Heavy hitters: each tenant's most refused and busiest buckets, and its guards.
//!
//! A worker's `sampler` selects some decisions and weights them. `decide/sample.rs` adds those to
//! the tenant's `tables`, each of which is a `sketch`. `worker/top.rs` answers queries from them.

mod details;
mod sampler;
mod sketch;
mod tables;
mod tenant_top;

pub use details::{BucketDetails, GuardDetails, Label};
pub use sampler::{Sampler, Weights};
pub use sketch::{Key, Ranking};
pub use tables::{PageBudget, Tables, compute_durations_ms};
pub use tenant_top::TenantTop;
