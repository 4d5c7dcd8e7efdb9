//! Storage for buckets and trackers, partitioned by hash into independently locked shards.
//!
//! Shards are small, so resizing or sweeping one blocks a worker only briefly.

mod arena;
mod buckets;
mod entry;
mod key;
mod overflow;
mod table;
mod trackers;

use std::hash::Hasher;

use parking_lot::MutexGuard;
use r_wire::Tracker;
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use buckets::Buckets;
use entry::TableEntry;
pub use key::StoreKey;
pub use overflow::BucketScratch;
use trackers::Trackers;

use crate::hash::hash_id;
use crate::prefetch::{PrefetchAddress, PrefetchIndex, PrefetchRange, prefetch_value};
use crate::retention::EvictionPlan;
use crate::shard_lock::ShardLock;
use crate::tenant::Tenants;
use crate::time::LocalTime;

/// The position of the hash bits that select a shard. They must not overlap the lowest bits, which
/// the bucket table and `hashbrown` use, or the highest, which `hashbrown` also uses.
const SHARD_SHIFT: u32 = 32;

/// The buckets and trackers of all tenants.
pub struct Store {
    shards: Box<[ShardLock<StoreShard>]>,
    prefetch_index: PrefetchIndex,
    /// Keyed with a secret to prevent hash flooding, because clients choose the IDs.
    hasher: SipHasher13,
}

impl Store {
    pub fn new(shard_count: usize, hasher: SipHasher13) -> Self {
        debug_assert!(shard_count.is_power_of_two());

        let prefetch_index = PrefetchIndex::new(shard_count);
        let shards = prefetch_index
            .handles()
            .map(|handle| StoreShard {
                clock: LocalTime::ZERO,
                buckets: Buckets::new(handle),
                trackers: Box::default(),
            })
            .map(ShardLock::new)
            .collect();
        Self {
            shards,
            prefetch_index,
            hasher,
        }
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    /// Hashes a tenant's bucket ID or tracker ID.
    #[inline(always)]
    pub fn make_key(&self, tenant_index: u16, id: [u8; 16]) -> StoreKey {
        let mut hasher = hash_id(&self.hasher, id);
        hasher.write_u16(tenant_index);
        let hash = hasher.finish();

        StoreKey {
            shard_index: ((hash >> SHARD_SHIFT) as usize & (self.shards.len() - 1)) as u16,
            tenant_index,
            hash,
            id,
        }
    }

    /// Returns the current latency of `tracker`, which is 0 if it is unknown.
    pub fn read_latency_ms(&self, tenant_index: u16, tracker: &Tracker, now: LocalTime) -> u32 {
        let key = self.make_key(tenant_index, tracker.id.0);
        let shard = self.lock_shard(key.shard_index);
        let history = shard.trackers.get(&key);
        history.map_or(0, |history| history.latency_ms(tracker, now))
    }

    /// Locks a shard. A thread that needs several must lock them in ascending index order.
    #[inline]
    pub fn lock_shard(&self, shard_index: u16) -> MutexGuard<'_, StoreShard> {
        self.shards[usize::from(shard_index)].lock()
    }

    /// Prefetches the key's shard, and returns the address to prefetch for its table entry.
    #[inline]
    pub fn prefetch_shard(&self, key: &StoreKey) -> PrefetchAddress {
        let shard_index = usize::from(key.shard_index);
        prefetch_value(&self.shards[shard_index]);
        self.prefetch_index
            .locate_slot::<TableEntry>(shard_index, TableEntry::new(key).rank())
    }

    /// Prefetches the buckets' window entries from the arena. This reads their table entries, which
    /// should already be in the CPU cache.
    #[inline]
    pub fn prefetch_window_entries<'k>(&self, keys: impl Iterator<Item = &'k StoreKey>) {
        // All addresses are found first, so that no lock operation separates two prefetches.
        let mut ranges = SmallVec::<_, 64>::new();
        for key in keys {
            let mut shard = self.lock_shard(key.shard_index);
            ranges.extend(shard.buckets.locate_window_entries(key));
        }
        ranges.iter().for_each(PrefetchRange::prefetch_all_lines);
    }
}

/// One partition of the [`Store`].
pub struct StoreShard {
    /// The latest time passed to [`advance_clock`](Self::advance_clock).
    clock: LocalTime,
    pub buckets: Buckets,
    /// Boxed, so that a request without guards touches fewer cache lines.
    pub trackers: Box<Trackers>,
}

impl StoreShard {
    /// Advances the shard's clock to `now`, unless it is already later, and returns its time.
    ///
    /// Workers read the clock before they wait for a lock, so they can arrive out of order. Without
    /// this, a grant could be timestamped before the expiry that freed its tokens.
    #[inline]
    pub fn advance_clock(&mut self, now: LocalTime) -> LocalTime {
        self.clock = self.clock.max(now);
        self.clock
    }

    /// Removes expired buckets and trackers, forgets obsolete records and those that `plans` select,
    /// and releases their quota usage. `horizon` is the repair horizon.
    pub fn sweep(
        &mut self,
        now: LocalTime,
        horizon: LocalTime,
        plans: &[EvictionPlan],
        tenants: &Tenants,
    ) {
        let now = self.advance_clock(now);
        for plan in plans {
            self.buckets
                .evict_records(tenants.get(plan.tenant_index), plan, now, horizon);
        }
        self.buckets.sweep(now, horizon, tenants);
        self.trackers.sweep(now, tenants);
    }
}
