//! Prefetching the buckets of later requests while earlier ones are decided.
//!
//! A group of native PDUs names hundreds of buckets. A processor drops prefetches beyond the few
//! dozen misses that it can have outstanding, so they are issued a fixed distance ahead. A lock
//! operation waits for the page walks of earlier prefetches, so they are issued in bursts, whose
//! page walks overlap.

use std::ops::Range;

use super::resource_ref::ResourceRef;
use crate::store::Store;

/// The number of resources that are prefetched together. It divides both distances.
const BURST_SIZE: usize = 8;

/// A position in the resources of a group.
#[derive(Clone, Copy)]
pub struct Lookahead<'a> {
    resources: &'a [ResourceRef],
    next_index: usize,
    prefetches_arena: bool,
}

impl<'a> Lookahead<'a> {
    /// At most how many resources before its use a table entry is prefetched.
    pub const TABLE_DISTANCE: usize = 32;
    /// The same for window entries, whose address is in the table entry.
    pub const ARENA_DISTANCE: usize = 16;

    /// The resources of the next request start at `next_index`. The caller has prefetched as many
    /// of the first `resources` as the two distances.
    #[inline]
    pub fn new(resources: &'a [ResourceRef], next_index: usize, prefetches_arena: bool) -> Self {
        Self {
            resources,
            next_index,
            prefetches_arena,
        }
    }

    /// Moves past `count` resources. The caller must hold no lock of `store`.
    #[inline]
    pub fn advance(&mut self, store: &Store, count: usize) {
        let start = self.next_index / BURST_SIZE * BURST_SIZE;
        self.next_index += count;
        let end = self.next_index / BURST_SIZE * BURST_SIZE;
        if start < end {
            self.prefetch_ahead_of(store, start..end);
        }
    }

    fn prefetch_ahead_of(&self, store: &Store, range: Range<usize>) {
        let iter_ahead = |distance| {
            let resources = self.resources.iter().skip(range.start + distance);
            resources.take(range.len()).map(|resource| &resource.key)
        };
        if self.prefetches_arena {
            store.prefetch_window_entries(iter_ahead(Self::ARENA_DISTANCE));
        }
        for key in iter_ahead(Self::TABLE_DISTANCE) {
            store.prefetch_shard(key).prefetch_all_lines();
        }
    }
}
