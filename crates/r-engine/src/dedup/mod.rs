//! The dedup cache, which ensures that each request is applied at most once.
//!
//! It has an entry for every recent request, keyed by tenant and fingerprint, and caches the
//! replies to the most recent ones so that a duplicate receives the same reply.

mod entry;
mod epochs;
mod index;
mod replies;
mod request_set;
mod shard;

use std::ops::RangeInclusive;

use parking_lot::MutexGuard;

pub use entry::{DedupEntry, DedupKey, EXPIRY_TICK_US, round_down_to_tick};
pub use epochs::{ClockEpoch, ClockEpochs, compute_wall_offset_ms, read_wall_clock_ms};
use replies::ReplyCache;
pub use replies::ReplyHandle;
pub use request_set::RequestSet;
pub use shard::{DedupResult, DedupShard};

use crate::prefetch::{PrefetchAddress, PrefetchIndex, prefetch_value};
use crate::shard_lock::ShardLock;
use crate::time::LocalTime;

/// The position of the 8 hash bits that select a shard. The index uses the 32 bits above them.
const SHARD_SHIFT: u32 = 24;

pub struct DedupCache {
    shards: Box<[ShardLock<DedupShard>]>,
    prefetch_index: PrefetchIndex,
    replies: ReplyCache,
    /// A secret odd number that converts a fingerprint to a hash. Clients can compute fingerprints
    /// but not hashes, which prevents hash flooding.
    multiplier: u64,
    /// The inverse of `multiplier` modulo `2 ^ 64`, which converts a hash back to its fingerprint.
    inverse_multiplier: u64,
}

impl DedupCache {
    pub fn new(
        shard_count: usize,
        max_entries: usize,
        worker_count: usize,
        max_reply_bytes: usize,
        secret: u64,
    ) -> Self {
        debug_assert!(shard_count.is_power_of_two() && shard_count <= 256);

        let prefetch_index = PrefetchIndex::new(shard_count);
        let shards = prefetch_index
            .handles()
            .map(|handle| ShardLock::new(DedupShard::new(handle, max_entries / shard_count)))
            .collect();
        let multiplier = secret | 1;
        Self {
            shards,
            prefetch_index,
            replies: ReplyCache::new(worker_count, max_reply_bytes),
            multiplier,
            inverse_multiplier: invert_odd(multiplier),
        }
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    /// Returns the number of entries, including expired ones that have not been purged yet.
    pub fn len(&self) -> usize {
        self.shards
            .iter()
            .map(|shard| shard.lock().entries().len())
            .sum()
    }

    #[inline]
    pub fn make_key(&self, tenant_index: u16, fingerprint: u64) -> DedupKey {
        DedupKey {
            tenant_index,
            hash: fingerprint.wrapping_mul(self.multiplier),
        }
    }

    /// Returns the fingerprint from which the key of `entry` was made.
    #[inline]
    pub fn recover_fingerprint(&self, entry: &DedupEntry) -> u64 {
        entry.hash.wrapping_mul(self.inverse_multiplier)
    }

    /// Locks the key's shard. The caller holds the lock from the lookup until the insert, so that a
    /// duplicate on another worker waits for the original's reply.
    #[inline]
    pub fn lock_shard(&self, key: DedupKey) -> MutexGuard<'_, DedupShard> {
        self.shards[self.shard_index(key)].lock()
    }

    /// Inserts an entry with no cached reply, if the request is new and `expires_at` has not passed.
    /// Returns whether it was inserted. `uncharged_requests` is as for [`DedupShard::insert`].
    #[inline]
    pub fn insert_if_new(
        &self,
        key: DedupKey,
        expires_at: LocalTime,
        uncharged_requests: Option<&RequestSet>,
        now: LocalTime,
    ) -> bool {
        if expires_at <= now {
            return false;
        }

        let mut shard = self.lock_shard(key);
        let is_new = matches!(shard.look_up(key, expires_at), DedupResult::New);
        if is_new {
            let entry = DedupEntry::new(key, ReplyHandle::NONE, expires_at);
            shard.insert(entry, uncharged_requests, now);
        }
        is_new
    }

    /// Prefetches the key's shard, and returns the address to prefetch for its index line.
    #[inline]
    pub fn prefetch_shard(&self, key: DedupKey) -> PrefetchAddress {
        let shard_index = self.shard_index(key);
        prefetch_value(&self.shards[shard_index]);
        self.prefetch_index
            .locate_slot::<index::Line>(shard_index, index::extract_rank(key.hash))
    }

    /// Removes expired entries from one shard. The sweep of shard 0 also covers the reply cache.
    pub fn sweep_shard(&self, shard_index: usize, now: LocalTime) {
        self.shards[shard_index].lock().sweep(now);
        if shard_index == 0 {
            self.replies.sweep(now);
        }
    }

    /// Caches the PDU `reply` until `expires_at`.
    #[inline]
    pub fn cache_reply(
        &self,
        worker_index: usize,
        key: DedupKey,
        reply: &[u8],
        now: LocalTime,
        expires_at: LocalTime,
    ) -> ReplyHandle {
        if expires_at <= now {
            return ReplyHandle::NONE;
        }
        self.replies
            .insert(worker_index, key.hash, reply, now, expires_at)
    }

    /// Appends the cached reply to `out`, or nothing if it was evicted or its expiry time is
    /// outside `expiry_range`.
    pub fn copy_reply(
        &self,
        key: DedupKey,
        handle: ReplyHandle,
        expiry_range: RangeInclusive<LocalTime>,
        out: &mut Vec<u8>,
    ) {
        self.replies.copy_reply(handle, key.hash, expiry_range, out);
    }

    /// Calls `visit` for each tenant in a shard, with the tenant's index, its eviction cutoff if it
    /// has one, and its datagrams' live entries. `buffer` is reusable working memory.
    pub fn for_each_tenant(
        &self,
        shard_index: usize,
        now: LocalTime,
        buffer: &mut Vec<DedupEntry>,
        mut visit: impl FnMut(u16, Option<LocalTime>, &[DedupEntry]),
    ) {
        let shard = self.shards[shard_index].lock();
        let mut cutoffs = shard.eviction_cutoffs().clone();
        buffer.clear();
        buffer.extend_from_slice(shard.entries());
        drop(shard);

        buffer.retain(|entry| entry.is_live(now) && !entry.is_mask());
        buffer.sort_by_key(|entry| entry.tenant_index);
        for entries in buffer.chunk_by(|left, right| left.tenant_index == right.tenant_index) {
            let tenant_index = entries[0].tenant_index;
            visit(tenant_index, cutoffs.remove(&tenant_index), entries);
        }
        for (tenant_index, cutoff) in cutoffs {
            visit(tenant_index, Some(cutoff), &[]);
        }
    }

    /// Applies another node's eviction cutoff for a tenant. That node's shards are keyed
    /// differently, so the entries that it evicted could belong to any local shard.
    pub fn raise_eviction_cutoff(&self, tenant_index: u16, cutoff: LocalTime) {
        for shard in &self.shards {
            shard.lock().raise_eviction_cutoff(tenant_index, cutoff);
        }
    }

    #[inline]
    fn shard_index(&self, key: DedupKey) -> usize {
        (key.hash >> SHARD_SHIFT) as usize & (self.shards.len() - 1)
    }
}

/// Returns the multiplicative inverse of the odd number `value` modulo `2 ^ 64`.
fn invert_odd(value: u64) -> u64 {
    // An odd number is its own inverse in the low 3 bits, and each step of Newton's method doubles
    // the number of correct bits.
    let inverse = (0..5).fold(value, |estimate, _| {
        estimate.wrapping_mul(2_u64.wrapping_sub(value.wrapping_mul(estimate)))
    });
    debug_assert_eq!(value.wrapping_mul(inverse), 1);
    inverse
}
