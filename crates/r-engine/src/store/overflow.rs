//! Storage for the buckets that do not fit in a table entry, and the conversion between a bucket's
//! stored form and a [`Bucket`].

use slab::Slab;

use super::arena::{Arena, BlockHandle, get_block_capacity};
use super::entry::{Storage, TableEntry};
use crate::bucket::{Bucket, ENTRIES_AT_MEMORY_LIMIT, PackedWindowEntry, WindowEntry};
use crate::prefetch::PrefetchRange;
use crate::tenant::Tenant;
use crate::time::LocalTime;
use crate::usage::Usage;

/// The working memory for bucket updates. Reusing it across requests avoids allocation.
#[derive(Default)]
pub struct BucketScratch {
    /// The change in quota usage that has not been [committed](Self::commit_usage) yet.
    pub usage_change: Usage,
    /// The number of buckets loaded from the arena, which the worker's prefetch heuristic reads.
    pub arena_load_count: usize,
    /// The buffer into which a bucket is unpacked. It has no records between updates.
    bucket: Bucket,
}

impl BucketScratch {
    /// Adds `usage_change` to the usage of `tenant`, and resets it.
    #[inline]
    pub fn commit_usage(&mut self, tenant: &Tenant) {
        tenant.add_usage(std::mem::take(&mut self.usage_change));
    }
}

/// The contents of one shard's buckets that have several window entries or any records.
#[derive(Default)]
pub struct OverflowStore {
    pub arena: Arena,
    /// The buckets that have records or large entries, or for which the arena had no capacity.
    slab: Box<Slab<Bucket>>,
}

impl OverflowStore {
    /// Returns the bucket of `entry` as it was stored, including any tokens that have since
    /// expired.
    #[inline]
    pub fn read_bucket<'a>(
        &'a self,
        entry: &TableEntry,
        scratch: &'a mut BucketScratch,
    ) -> &'a Bucket {
        match entry.storage() {
            Storage::Inline(window_entry) => scratch.bucket.set_single_entry(window_entry),
            Storage::Arena(block) => scratch.bucket.set_entries(self.arena.get(block)),
            Storage::Slab(index) => return &self.slab[index],
        }
        &scratch.bucket
    }

    /// Returns the memory that holds the window entries of `entry`, if they are in the arena.
    #[inline]
    pub fn locate_bucket(&self, entry: &TableEntry) -> Option<PrefetchRange> {
        match entry.storage() {
            Storage::Arena(block) => Some(PrefetchRange::new(self.arena.get(block))),
            Storage::Inline(_) | Storage::Slab(_) => None,
        }
    }

    /// Loads the bucket of `entry`, removes what has expired by `now`, calls `update`, and stores
    /// the bucket in its most compact form. The change in usage is added to `scratch.usage_change`.
    #[inline]
    pub fn update_bucket<R>(
        &mut self,
        entry: &mut TableEntry,
        now: LocalTime,
        scratch: &mut BucketScratch,
        update: impl FnOnce(&mut Bucket) -> R,
    ) -> R {
        let storage = entry.storage();
        let usage = &mut scratch.usage_change;

        // Loading subtracts the old usage, and storing adds the new usage.
        let bucket = match storage {
            Storage::Inline(stored) => {
                usage.buckets -= i64::from(stored.tokens > 0);
                let is_live = stored.expires_at > now;
                let live = if is_live { stored } else { WindowEntry::EMPTY };
                scratch.bucket.set_single_entry(live);
                &mut scratch.bucket
            }
            Storage::Arena(block) => {
                *usage -= compute_block_usage(block);
                scratch.arena_load_count += 1;
                scratch.bucket.set_entries(self.arena.get(block));
                scratch.bucket.expire(now);
                &mut scratch.bucket
            }
            Storage::Slab(index) => {
                let bucket = &mut self.slab[index];
                *usage -= bucket.usage();
                bucket.expire(now);
                bucket
            }
        };

        let result = update(bucket);

        match (storage, bucket.as_single_entry()) {
            (Storage::Inline(_), Some(window_entry)) => store_inline(entry, window_entry, usage),
            (Storage::Inline(_), None) => {
                self.store_bucket(entry, None, usage, &mut scratch.bucket);
            }
            (Storage::Arena(block), _) => {
                self.store_bucket(entry, Some(block), usage, &mut scratch.bucket);
            }
            (Storage::Slab(index), _) => self.store_slab_bucket(entry, index, usage),
        }
        result
    }

    pub fn has_slab_buckets(&self) -> bool {
        !self.slab.is_empty()
    }

    /// Returns whether moving every bucket to a new store would free much of the memory.
    pub fn is_fragmented(&self) -> bool {
        self.arena.is_fragmented() || self.slab.len() * 8 < self.slab.capacity()
    }

    /// Moves the contents of `entry` to `destination` during compaction.
    pub fn move_bucket(&mut self, destination: &mut Self, entry: &mut TableEntry) {
        match entry.storage() {
            Storage::Inline(_) => {}
            Storage::Arena(block) => {
                let new_block = destination
                    .arena
                    .store_entries(self.arena.get(block).iter().copied(), None)
                    .expect("the compacted arena is no larger than the original");
                entry.set_arena_block(new_block, entry.sweep_at());
            }
            Storage::Slab(index) => {
                let new_index = destination.slab.insert(self.slab.remove(index));
                entry.set_slab_index(new_index, entry.sweep_at());
            }
        }
    }

    /// Stores `bucket` in its most compact form, and reuses or frees `old_block`. Any records are
    /// moved out of `bucket`, so it can serve as the scratch buffer again.
    fn store_bucket(
        &mut self,
        entry: &mut TableEntry,
        old_block: Option<BlockHandle>,
        usage: &mut Usage,
        bucket: &mut Bucket,
    ) {
        bucket.drop_empty_records();
        let sweep_at = bucket.sweep_at().unwrap_or(LocalTime::ZERO);
        if bucket.is_packable() && bucket.entries().len() > 1 {
            let entries = bucket.entries().iter().map(|entry| entry.pack());
            if let Some(block) = self.arena.store_entries(entries, old_block) {
                *usage += compute_block_usage(block);
                entry.set_arena_block(block, sweep_at);
                return;
            }
        } else if let Some(old_block) = old_block {
            self.arena.free_block(old_block);
        }

        if let Some(window_entry) = bucket.as_single_entry() {
            store_inline(entry, window_entry, usage);
        } else {
            let copy = bucket.detach_copy();
            *usage += copy.usage();
            entry.set_slab_index(self.slab.insert(copy), sweep_at);
        }
    }

    /// Completes the update of a bucket in the slab. It stays there only while it is not packable.
    fn store_slab_bucket(&mut self, entry: &mut TableEntry, index: usize, usage: &mut Usage) {
        let bucket = &mut self.slab[index];
        bucket.drop_empty_records();
        if !bucket.is_packable() {
            *usage += bucket.usage();
            entry.set_slab_index(index, bucket.sweep_at().unwrap_or(LocalTime::ZERO));
        } else {
            let mut bucket = self.slab.remove(index);
            self.store_bucket(entry, None, usage, &mut bucket);
        }
    }
}

#[inline]
fn store_inline(entry: &mut TableEntry, window_entry: WindowEntry, usage: &mut Usage) {
    usage.buckets += i64::from(window_entry.tokens > 0);
    entry.set_inline(window_entry);
}

/// Returns the usage of a bucket in the arena. Its first [`ENTRIES_AT_MEMORY_LIMIT`] entries are
/// part of the fixed amount that is accounted to every bucket.
#[inline]
fn compute_block_usage(block: BlockHandle) -> Usage {
    let extra_entries = get_block_capacity(block.len()).saturating_sub(ENTRIES_AT_MEMORY_LIMIT);
    Usage {
        buckets: 1,
        extra_bytes: (extra_entries * size_of::<PackedWindowEntry>()) as i64,
        ..Usage::default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use r_wire::RequestId;

    use super::*;
    use crate::bucket::MAX_WINDOW_ENTRIES;

    const BUCKET_COUNT: usize = 4;

    /// One update of one bucket.
    #[derive(Clone, Debug)]
    struct Step {
        bucket_index: usize,
        delay_us: u64,
        entry_count: usize,
        tokens: u64,
        adds_reservation: bool,
    }

    impl Step {
        fn apply_to(&self, bucket: &mut Bucket, now: LocalTime) {
            for index in 0..self.entry_count as u64 {
                let entry = WindowEntry {
                    expires_at: now + 1 + 3 * index,
                    tokens: self.tokens,
                };
                bucket.add_entry(entry, 1);
            }
            if self.adds_reservation {
                let entry = WindowEntry {
                    expires_at: now + 200,
                    tokens: 1,
                };
                bucket.add_reservation(RequestId([now.as_micros() as u8; 16]), entry, 1, now);
            }
        }
    }

    prop_compose! {
        fn arbitrary_step()(
            bucket_index in 0..BUCKET_COUNT,
            delay_us in 0..150_u64,
            entry_count in prop_oneof![4 => 0..4_usize, 1 => 0..MAX_WINDOW_ENTRIES],
            tokens in prop_oneof![8 => Just(2), 1 => Just(1 << 31), 1 => Just(1_u64 << 53)],
            adds_reservation in prop::bool::weighted(0.1),
        ) -> Step {
            Step { bucket_index, delay_us, entry_count, tokens, adds_reservation }
        }
    }

    proptest! {
        #[test]
        fn buckets_round_trip_and_expiry_frees_all_storage(
            steps in prop::collection::vec(arbitrary_step(), 0..60),
        ) {
            let mut store = OverflowStore::default();
            let mut scratch = BucketScratch::default();
            let mut entries = [TableEntry::EMPTY; BUCKET_COUNT];
            let mut expected = vec![Bucket::default(); BUCKET_COUNT];
            let mut now = LocalTime::ZERO;

            for step in steps {
                now += step.delay_us;
                expected[step.bucket_index].expire(now);
                step.apply_to(&mut expected[step.bucket_index], now);
                store.update_bucket(&mut entries[step.bucket_index], now, &mut scratch, |bucket| {
                    step.apply_to(bucket, now);
                });

                if store.is_fragmented() {
                    let mut compacted = OverflowStore::default();
                    for entry in &mut entries {
                        store.move_bucket(&mut compacted, entry);
                    }
                    prop_assert!(!compacted.is_fragmented());
                    store = compacted;
                }

                for (entry, expected) in entries.iter().zip(&expected) {
                    prop_assert_eq!(store.read_bucket(entry, &mut scratch), expected);
                }
            }

            for entry in &mut entries {
                let end = now + 1000;
                store.update_bucket(entry, end, &mut scratch, |bucket| {
                    bucket.forget_records(end, |_| true);
                });
            }
            prop_assert_eq!(scratch.usage_change, Usage::default());
            prop_assert_eq!(store.arena.allocated_capacity(), 0);
            prop_assert_eq!(store.slab.len(), 0);
        }
    }
}
