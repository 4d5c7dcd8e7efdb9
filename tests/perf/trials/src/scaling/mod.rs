//! Stress tests that run one workload at a base size and at a large size, and check that time and
//! memory grow no faster than the workload.

pub mod buckets;
pub mod keys;
mod measurement;
pub mod nodes;
