//! The settings that are fixed when an engine is created.

use std::time::Duration;

use r_wire::ServerId;

/// The largest dedup TTL that key formats 1 and 2 can encode. The dedup cache allows for a TTL at
/// least this long, whatever the tenant's keys specify.
pub(crate) const MIN_DUPLICATE_MARGIN_MS: u32 = 2000;

/// Returns the age at which the dedup cache may no longer identify an operation.
pub(crate) fn compute_max_operation_age_us(clock_tolerance_ms: u64) -> u64 {
    (clock_tolerance_ms + u64::from(MIN_DUPLICATE_MARGIN_MS)) * 1000
}

/// The configuration of an [`Engine`](crate::Engine), which cannot change after its creation.
#[derive(Clone, Debug)]
pub struct Settings {
    /// This node's ID, which is sent in every reply.
    pub server_id: ServerId,
    /// The key of the hash tables' hash functions. It must be secret if clients are untrusted.
    pub seed: u128,
    /// The number of [`Worker`](crate::Worker)s.
    pub worker_count: usize,
    /// The number of shards, which are independently locked partitions of the state. It is rounded
    /// up to a power of two and capped at 32,768.
    pub shard_count: usize,
    /// The maximum difference between a datagram's timestamp and this node's wall clock. It is
    /// capped at [`MAX_CLOCK_TOLERANCE`](Self::MAX_CLOCK_TOLERANCE).
    pub clock_tolerance: Duration,
    /// The capacity of the dedup cache, at about 25 bytes per entry. When it is full, the tenant
    /// with the most entries has its oldest evicted, and that tenant's datagrams with equally old
    /// timestamps are dropped.
    pub max_dedup_entries: usize,
    /// The memory limit. Buckets, reservations and trackers may use half of it, and a tenant that
    /// has used its share cannot create more. The dedup cache, labels, the operation log and
    /// transfers are sized to fit in the other half.
    pub max_memory_bytes: u64,
    /// Whether peers fetch from this node the operations that they missed.
    pub has_peers: bool,
    /// Whether the caller [commits](crate::Engine::commit_log) the operation log to an archive. With
    /// neither peers nor an archive, the engine keeps no log.
    pub has_archive: bool,
}

impl Settings {
    /// The upper bound of [`clock_tolerance`](Self::clock_tolerance).
    pub const MAX_CLOCK_TOLERANCE: Duration = Duration::from_secs(600);

    /// Returns the defaults for a server with tens of millions of buckets.
    pub fn new(server_id: ServerId, seed: u128) -> Self {
        Self {
            server_id,
            seed,
            worker_count: 1,
            shard_count: 1024,
            clock_tolerance: Duration::from_secs(5),
            max_dedup_entries: 32 << 20,
            max_memory_bytes: 16 << 30,
            has_peers: false,
            has_archive: false,
        }
    }

    /// Returns the defaults for an engine embedded in another program. It has few shards, so it is
    /// cheap to create and to sweep.
    pub fn small(server_id: ServerId, seed: u128) -> Self {
        Self {
            shard_count: 8,
            ..Self::new(server_id, seed)
        }
    }
}
