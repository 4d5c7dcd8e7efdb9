//! The input of a load generator.

use r_wire::ApiKey;

use super::schedule::Schedule;
use super::workload::Workload;

/// The calls of one tenant.
pub struct TenantLoad<'a> {
    pub key: &'a ApiKey,
    pub schedule: &'a Schedule,
    pub workload: &'a Workload,
}
