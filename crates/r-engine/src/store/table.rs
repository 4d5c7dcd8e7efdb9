//! The hash table of one shard's buckets, which uses ordered linear probing.
//!
//! It differs from `hashbrown` in two ways that matter with millions of buckets. It grows in steps
//! of 15%, so growth never leaves it half empty. A key's slot address can also be computed before
//! the lookup, so the cache misses of a batch can overlap.
//!
//! Entries are sorted by *rank*, which is derived from the key's hash. Each is stored in the *home*
//! slot that its rank maps to, or as soon after it as possible. A lookup therefore stops at the
//! first greater rank, and resizing or sweeping is a single sequential pass.

use super::entry::TableEntry;
use super::key::StoreKey;
use crate::prefetch::PrefetchHandle;
use crate::sizing::{compute_home_index, compute_next_capacity};

/// The ratio of entries to home slots at which the table grows. Together with [`GROWTH_FACTOR`], it
/// keeps the memory per bucket between 37 and 43 bytes.
const MAX_LOAD_FACTOR: f64 = 0.86;
const GROWTH_FACTOR: f64 = 1.15;
/// Probing does not wrap around, so slots are added after the last home, this many at a time.
const TAIL_SLOTS: usize = 8;

pub struct Table {
    /// Unless there are no slots, the last one is always empty.
    slots: Vec<TableEntry>,
    /// The number of leading slots that a rank can map to.
    home_count: usize,
    len: usize,
    /// The `len` at which the next insert resizes the table.
    capacity: usize,
    prefetch_handle: PrefetchHandle,
}

/// The index at which a missing key belongs. It is valid until the table is modified.
pub struct VacantSlot(usize);

impl Table {
    pub fn new(prefetch_handle: PrefetchHandle) -> Self {
        Self {
            slots: Vec::new(),
            home_count: 0,
            len: 0,
            capacity: 0,
            prefetch_handle,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &TableEntry> {
        self.slots.iter().filter(|slot| !slot.is_empty_slot())
    }

    /// Returns the entry for `key`, or the slot at which to [`insert`](Self::insert) it.
    #[inline]
    pub fn find(&mut self, key: &StoreKey) -> Result<&mut TableEntry, VacantSlot> {
        let rank = TableEntry::new(key).rank();
        let mut index = compute_home_index(rank, self.home_count);
        while let Some(slot) = self.slots.get(index).filter(|slot| slot.rank() <= rank) {
            if slot.rank() == rank && slot.has_key(key) {
                return Ok(&mut self.slots[index]);
            }
            index += 1;
        }
        Err(VacantSlot(index))
    }

    /// Inserts `entry` at the slot that [`find`](Self::find) returned for its key.
    #[inline]
    pub fn insert(&mut self, VacantSlot(mut index): VacantSlot, mut entry: TableEntry) {
        debug_assert!(!entry.is_empty_slot());

        if self.len >= self.capacity {
            self.resize();
            index = compute_home_index(entry.rank(), self.home_count);
            index += self.slots[index..]
                .iter()
                .take_while(|slot| slot.rank() < entry.rank())
                .count();
        }

        // Shift the following entries by one slot, up to the next empty slot.
        while !entry.is_empty_slot() {
            std::mem::swap(&mut entry, &mut self.slots[index]);
            index += 1;
        }
        self.len += 1;

        if index == self.slots.len() {
            extend_tail(&mut self.slots);
            self.publish_location();
        }
    }

    /// Removes the entries for which `keep` returns `false`, and shrinks the table if less than a
    /// third of its capacity is then used. `keep` must not change an entry's rank.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut TableEntry) -> bool) {
        let mut next_free = 0;
        for index in 0..self.slots.len() {
            let mut entry = std::mem::replace(&mut self.slots[index], TableEntry::EMPTY);
            if entry.is_empty_slot() {
                continue;
            }

            if keep(&mut entry) {
                next_free = next_free.max(compute_home_index(entry.rank(), self.home_count));
                debug_assert!(next_free <= index, "an entry's rank changed");
                self.slots[next_free] = entry;
                next_free += 1;
            } else {
                self.len -= 1;
            }
        }

        if self.len == 0 {
            self.slots = Vec::new();
            self.home_count = 0;
            self.capacity = 0;
            self.publish_location();
        } else if self.len < self.capacity / 3 {
            self.resize();
        }
    }

    /// Reallocates the table with the smallest of its capacities that exceeds `len`.
    #[cold]
    fn resize(&mut self) {
        let phase = self.prefetch_handle.compute_stagger_fraction();
        self.capacity = compute_next_capacity(self.len, GROWTH_FACTOR, phase);
        self.home_count = (self.capacity as f64 / MAX_LOAD_FACTOR).ceil() as usize;

        let mut slots = vec![TableEntry::EMPTY; self.home_count + TAIL_SLOTS];
        let mut next_free = 0;
        for entry in self.iter() {
            next_free = next_free.max(compute_home_index(entry.rank(), self.home_count));
            slots[next_free] = *entry;
            next_free += 1;
            if next_free == slots.len() {
                extend_tail(&mut slots);
            }
        }

        self.slots = slots;
        self.publish_location();
    }

    fn publish_location(&self) {
        self.prefetch_handle
            .publish_location(&self.slots, self.home_count);
    }
}

#[cold]
fn extend_tail(slots: &mut Vec<TableEntry>) {
    slots.reserve_exact(TAIL_SLOTS);
    slots.extend([TableEntry::EMPTY; TAIL_SLOTS]);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::prefetch::PrefetchIndex;

    /// Generates keys whose ranks cluster at both ends of the range, to produce long probe
    /// sequences and to overflow the tail. The tenant index distinguishes keys that have the same
    /// rank.
    fn arbitrary_key() -> impl Strategy<Value = StoreKey> {
        let hash = prop_oneof![0..4_u16, any::<u16>(), u16::MAX - 4..];
        (hash, 0..16_u16).prop_map(|(hash, tenant_index)| StoreKey {
            shard_index: 0,
            tenant_index,
            hash: hash.into(),
            id: u128::from(hash).to_le_bytes(),
        })
    }

    proptest! {
        #[test]
        fn table_matches_a_reference_set(
            keys in prop::collection::vec(arbitrary_key(), 0..400),
            shard_index in 0..64_usize,
            retained_tenants in 0..16_u16,
        ) {
            let handle = PrefetchIndex::new(64).handles().nth(shard_index).unwrap();
            let mut table = Table::new(handle);
            let mut expected = BTreeSet::new();

            for (step, key) in keys.into_iter().enumerate() {
                let vacant_slot = table.find(&key).err();
                prop_assert_eq!(vacant_slot.is_some(), expected.insert(key));
                if let Some(vacant_slot) = vacant_slot {
                    table.insert(vacant_slot, TableEntry::new(&key));
                }

                if step % 150 == 149 {
                    table.retain(|entry| entry.tenant_index < retained_tenants);
                    expected.retain(|key| key.tenant_index < retained_tenants);
                }
            }

            let actual_ids: BTreeSet<_> =
                table.iter().map(|entry| (entry.tenant_index, entry.id.0)).collect();
            let expected_ids: BTreeSet<_> =
                expected.iter().map(|key| (key.tenant_index, key.id)).collect();
            prop_assert_eq!(table.len, expected.len());
            prop_assert_eq!(actual_ids, expected_ids);
            for key in expected {
                prop_assert!(table.find(&key).is_ok());
            }
        }
    }
}
