//! How the memory limit is divided among components and among tenants.

use crate::tenant::{Tenant, Tenants};

/// The peak memory per dedup entry, which occurs just after the dedup index has grown.
const DEDUP_ENTRY_MEMORY_BYTES: u64 = 35;
/// The cap on the blocks of the operation log that are in memory, which is enough for about 800,000
/// single-bucket grants. Older ones are read from disk.
const MAX_LOG_CACHE_BYTES: usize = 32 << 20;
/// Sealing a block briefly pauses all workers, so each buffers this much if memory allows it.
const MAX_LOG_BUFFER_BYTES: usize = 256 << 10;

/// About the memory of a bucket whose only content is one record, which is the worst case.
const RECORD_MEMORY_BYTES: u64 = 512;

/// Each component's share of the memory limit. The remaining 1/20 is for the program itself.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    /// For buckets, reservations and trackers.
    pub state_bytes: u64,
    label_bytes: u64,
    /// For the tables of heavy hitters.
    top_bytes: u64,
    pub dedup_entries: usize,
    /// For cached replies.
    pub reply_bytes: usize,
    /// For the recent blocks of the operation log.
    pub log_cache_bytes: usize,
    /// For each worker's operations that are not in a block yet. There are two such buffers.
    pub log_buffer_bytes: usize,
    /// For the chunks that all exports have written ahead.
    pub export_bytes: usize,
    /// For the local grants that all imports track.
    pub import_bytes: usize,
    /// For the request IDs that are loaded from the operation log.
    pub history_bytes: usize,
    /// For the receive and send batches of each worker.
    pub worker_io_bytes: usize,
}

impl MemoryBudget {
    pub fn new(max_memory_bytes: u64, worker_count: usize) -> Self {
        let get_share = |divisor| clamp_to_usize(max_memory_bytes / divisor);
        let worker_count = worker_count.max(1);

        Self {
            state_bytes: max_memory_bytes / 2,
            label_bytes: max_memory_bytes / 16,
            top_bytes: max_memory_bytes / 64,
            dedup_entries: get_share(8 * DEDUP_ENTRY_MEMORY_BYTES),
            reply_bytes: get_share(16),
            log_cache_bytes: get_share(16).min(MAX_LOG_CACHE_BYTES),
            log_buffer_bytes: (get_share(256) / (worker_count + 1)).min(MAX_LOG_BUFFER_BYTES),
            export_bytes: get_share(64),
            import_bytes: get_share(32),
            history_bytes: get_share(32),
            worker_io_bytes: get_share(32) / worker_count,
        }
    }

    /// Recomputes how much each tenant's state, labels and heavy hitters may grow.
    pub fn enforce_limits(&self, tenants: &Tenants) {
        let state = Division::new(self.state_bytes, tenants, Tenant::memory_bytes);
        let labels = Division::new(self.label_bytes, tenants, |tenant| tenant.label_bytes.get());
        let top = Division::new(self.top_bytes, tenants, |tenant| tenant.top.memory_bytes());

        tenants.state_pool.set_free_bytes(state.free_bytes);
        tenants.label_pool.set_free_bytes(labels.free_bytes);
        tenants.top_pool.set_free_bytes(top.free_bytes);
        for tenant in tenants.as_slice() {
            // Records must leave memory for new buckets, even at twice their cap.
            let available_bytes =
                tenant.memory_bytes().max(state.guaranteed_bytes) + state.free_bytes;
            tenant.set_max_records(available_bytes / 3 / RECORD_MEMORY_BYTES);
            tenant
                .state_allowance
                .reset(tenant.memory_bytes(), state.guaranteed_bytes);
            tenant
                .label_allowance
                .reset(tenant.label_bytes.get(), labels.guaranteed_bytes);
            tenant
                .top
                .allowance
                .reset(tenant.top.memory_bytes(), top.guaranteed_bytes);
        }
    }
}

/// The division of one share among tenants.
///
/// Half of it is guaranteed in equal parts to the tenants that have a key, so that no tenant can
/// starve another. The other half is allocated first come, first served.
struct Division {
    guaranteed_bytes: u64,
    /// The memory that is neither used nor guaranteed.
    free_bytes: u64,
}

impl Division {
    fn new(budget_bytes: u64, tenants: &Tenants, get_used_bytes: fn(&Tenant) -> u64) -> Self {
        let tenants = tenants.as_slice();
        let keyed_tenant_count = tenants.iter().filter(|tenant| tenant.has_key()).count();
        let guaranteed_bytes = budget_bytes / 2 / keyed_tenant_count.max(1) as u64;
        let committed_bytes: u64 = tenants
            .iter()
            .map(|tenant| {
                get_used_bytes(tenant).max(guaranteed_bytes * u64::from(tenant.has_key()))
            })
            .sum();

        Self {
            guaranteed_bytes,
            free_bytes: budget_bytes.saturating_sub(committed_bytes),
        }
    }
}

fn clamp_to_usize(value: u64) -> usize {
    usize::try_from(value).unwrap_or(usize::MAX)
}
