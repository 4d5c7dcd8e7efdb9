//! Prefetching a slot of a shard's table without taking the shard's lock.
//!
//! In a large table, the page walk accounts for most of a cache miss. Page walks overlap only if
//! their prefetches are issued consecutively, with no lock operation in between. Each table
//! therefore publishes its address in a [`PrefetchIndex`]. A stale address costs a cache miss and
//! has no other effect.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use prefetch_index::prefetch_index;

use crate::sizing::compute_home_index;

const CACHE_LINE_BYTES: usize = 64;
/// The number of cache lines that covers most lookups and inserts at the maximum load factor.
const LINES_PER_PROBE: usize = 4;

/// The location of each shard's table, readable without a lock.
#[derive(Clone)]
pub struct PrefetchIndex(Arc<[TableLocation]>);

#[derive(Default)]
struct TableLocation {
    address: AtomicUsize,
    home_count: AtomicUsize,
}

impl PrefetchIndex {
    pub fn new(shard_count: usize) -> Self {
        Self((0..shard_count).map(|_| TableLocation::default()).collect())
    }

    /// Yields one handle per shard, in index order.
    pub fn handles(&self) -> impl Iterator<Item = PrefetchHandle> {
        (0..self.0.len()).map(|shard_index| PrefetchHandle {
            index: self.clone(),
            shard_index,
        })
    }

    /// Returns the address at which probing for `rank` starts, in a table of `Slot`s.
    #[inline]
    pub fn locate_slot<Slot>(&self, shard_index: usize, rank: u32) -> PrefetchAddress {
        let location = &self.0[shard_index];
        let table_address = location.address.load(Relaxed);
        let slot_index = compute_home_index(rank, location.home_count.load(Relaxed));
        PrefetchAddress(table_address + slot_index * size_of::<Slot>())
    }
}

/// The handle through which one shard's table updates its entry in a [`PrefetchIndex`].
pub struct PrefetchHandle {
    index: PrefetchIndex,
    shard_index: usize,
}

impl PrefetchHandle {
    /// Publishes the table's location. A table calls this after every reallocation.
    pub fn publish_location<Slot>(&self, slots: &[Slot], home_count: usize) {
        let location = &self.index.0[self.shard_index];
        location.address.store(slots.as_ptr().addr(), Relaxed);
        location.home_count.store(home_count, Relaxed);
    }

    /// Returns the shard index scaled to `0.0..1.0`. Shards use it to stagger their resizes and
    /// purges.
    pub fn compute_stagger_fraction(&self) -> f64 {
        self.shard_index as f64 / self.index.0.len() as f64
    }
}

/// The address of the slot at which a lookup will start probing.
pub struct PrefetchAddress(usize);

impl PrefetchAddress {
    /// Prefetches all cache lines that the lookup is likely to read.
    #[inline]
    pub fn prefetch_all_lines(self) {
        self.prefetch_first_line();
        self.prefetch_remaining_lines();
    }

    #[inline]
    pub fn prefetch_first_line(&self) {
        prefetch_line(self.0);
    }

    /// Prefetches the cache lines after the first. A processor supports a limited number of
    /// outstanding cache misses, so these calls are best interleaved with other work.
    #[inline]
    pub fn prefetch_remaining_lines(self) {
        for line in 1..LINES_PER_PROBE {
            prefetch_line(self.0 + line * CACHE_LINE_BYTES);
        }
    }
}

/// Prefetches `value`, which must start at a cache line boundary or lie within one cache line.
#[inline]
pub fn prefetch_value<T>(value: *const T) {
    for offset in (0..size_of::<T>()).step_by(CACHE_LINE_BYTES) {
        prefetch_line(value.addr() + offset);
    }
}

/// The addresses of a slice, which may be prefetched after its lock has been released.
pub struct PrefetchRange(Range<usize>);

impl PrefetchRange {
    #[inline]
    pub fn new<T>(values: &[T]) -> Self {
        let Range { start, end } = values.as_ptr_range();
        Self(start.addr() - start.addr() % CACHE_LINE_BYTES..end.addr())
    }

    #[inline]
    pub fn prefetch_all_lines(&self) {
        let addresses = self.0.clone().step_by(CACHE_LINE_BYTES);
        addresses.for_each(prefetch_line);
    }
}

/// Prefetches the cache line that contains `address`. A prefetch does not dereference its operand,
/// so any address can be expressed as an index into an empty slice.
#[inline]
fn prefetch_line(address: usize) {
    let base: &[u8] = &[];
    prefetch_index(base, address.wrapping_sub(base.as_ptr().addr()));
}
