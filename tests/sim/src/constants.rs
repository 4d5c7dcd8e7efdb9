//! Time units and the sizes of the simulated deployment.

/// One millisecond, in microseconds.
pub const MS: u64 = 1000;

/// One second, in microseconds.
pub const SECOND: u64 = 1000 * MS;

/// A window or TTL that is longer than any run.
pub const HOUR_MS: u32 = 3_600_000;

pub const MAX_NODES: usize = 5;
pub const CLIENT_COUNT: usize = 3;
pub const WORKERS_PER_NODE: usize = 2;

/// A request that a full socket dropped is fetched from a peer within this time.
pub const REPAIR_DEADLINE_US: u64 = SECOND;
