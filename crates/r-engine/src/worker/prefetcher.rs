//! Prefetching the memory that a group of datagrams will access.

use std::vec::Drain;

use super::open::OpenedDatagram;
use crate::decide::{Lookahead, ResourceRef};
use crate::engine::Engine;
use crate::prefetch::PrefetchAddress;

/// Prefetches a group's table entries in two stages: first one cache line of each, then the
/// remaining lines.
#[derive(Default)]
pub struct Prefetcher {
    addresses: Vec<PrefetchAddress>,
}

impl Prefetcher {
    /// Prefetches the first cache line of every dedup lookup in `group`, and of the bucket lookups
    /// that a [`Lookahead`] does not reach.
    #[inline]
    pub fn prefetch_group<T>(
        &mut self,
        engine: &Engine,
        group: &[(T, OpenedDatagram<'_, '_>)],
        resources: &[ResourceRef],
    ) {
        let resources = &resources[..resources.len().min(Lookahead::TABLE_DISTANCE)];
        let bucket_addresses = resources
            .iter()
            .map(|resource| engine.store.prefetch_shard(&resource.key));
        let dedup_addresses = group
            .iter()
            .map(|(_, datagram)| engine.dedup.prefetch_shard(datagram.dedup_key));
        self.addresses
            .extend(bucket_addresses.chain(dedup_addresses));

        for address in &self.addresses {
            address.prefetch_first_line();
        }

        // A dedup lookup usually reads one cache line, so only the buckets need the second stage.
        self.addresses.truncate(resources.len());
    }

    /// Removes and yields the addresses whose remaining lines have not been prefetched yet.
    #[inline]
    pub fn drain_addresses(&mut self) -> Drain<'_, PrefetchAddress> {
        self.addresses.drain(..)
    }
}

/// Prefetches from the arena the window entries of the first buckets in `resources`. Returns whether
/// a [`Lookahead`] should do the same for the others.
///
/// This costs an additional table lookup per bucket. It is therefore skipped unless the previous
/// group's `arena_load_count` exceeds a quarter of the number of resources.
#[inline]
pub fn prefetch_window_entries(
    engine: &Engine,
    resources: &[ResourceRef],
    arena_load_count: usize,
) -> bool {
    let is_worthwhile = arena_load_count * 4 > resources.len() && resources.len() > 1;
    if is_worthwhile {
        let keys = resources.iter().map(|resource| &resource.key);
        engine
            .store
            .prefetch_window_entries(keys.take(Lookahead::ARENA_DISTANCE));
    }
    is_worthwhile
}
