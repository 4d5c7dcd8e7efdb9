//! A weighted Misra-Gries summary for each of the last [`GENERATION_COUNT`] generations, in one
//! table.
//!
//! An entry is *active* if it has a count in the current generation. When twice `capacity` entries
//! are active, or a generation ends, all but the `capacity` heaviest lose that count, and the
//! weights of the rest are reduced by the highest weight that was removed. An ID's count is
//! therefore too low by at most the sum of all counts divided by `capacity + 1`, and never too high.

use std::cmp::Reverse;

use hashbrown::HashTable;

use crate::time::LocalTime;

pub const GENERATION_COUNT: usize = 5;
/// A table's first allocation has space for this many entries.
const INITIAL_ENTRY_COUNT: usize = 4;

/// The ID of a bucket or tracker, and its keyed hash.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub id: [u8; 16],
    pub hash: u64,
}

/// Keys with their counts. A worker reuses it, so that a query does not allocate.
pub type Ranking = Vec<(Reverse<u64>, Key)>;

pub struct Name {
    pub text: Box<str>,
    pub reported_at: LocalTime,
}

pub struct Entry<D> {
    key: Key,
    /// The current generation first.
    counts: [u64; GENERATION_COUNT],
    /// The current generation's count, minus the reductions since the entry became active.
    weight: u64,
    pub name: Option<Name>,
    pub details: D,
}

pub struct Sketch<D> {
    entries: Vec<Entry<D>>,
    /// The index of each of `entries`.
    indexes: HashTable<u16>,
    /// The number of entries that each past generation keeps.
    capacity: usize,
    active_count: usize,
    name_bytes: usize,
}

impl<D> Entry<D> {
    pub fn sum_counts(&self) -> u64 {
        self.counts.iter().sum()
    }

    fn is_active(&self) -> bool {
        self.counts[0] > 0
    }

    fn get_name_bytes(&self) -> usize {
        self.name.as_ref().map_or(0, |name| name.text.len())
    }
}

impl<D> Sketch<D> {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: Vec::new(),
            indexes: HashTable::new(),
            capacity,
            active_count: 0,
            name_bytes: 0,
        }
    }

    /// Adds `weight`, which must be positive, to the count of `key`, and replaces its details.
    /// The table grows only while it uses less than `growth_limit` bytes.
    pub fn add_count(&mut self, key: Key, weight: u64, details: D, growth_limit: usize) {
        if self.active_count >= 2 * self.capacity {
            self.prune_generation();
            self.remove_unused_entries();
        }

        let entry = match self.find_index(key) {
            Some(index) => {
                let entry = &mut self.entries[index];
                entry.details = details;
                entry
            }
            None => {
                if !self.reserve_entry(self.heap_bytes() < growth_limit) {
                    return;
                }
                self.entries.push(Entry {
                    key,
                    counts: [0; GENERATION_COUNT],
                    weight: 0,
                    name: None,
                    details,
                });
                let index = self.entries.len() - 1;
                self.index_entry(index);
                &mut self.entries[index]
            }
        };
        self.active_count += usize::from(!entry.is_active());
        entry.counts[0] += weight;
        entry.weight += weight;
    }

    pub fn get_entry(&self, key: Key) -> Option<&Entry<D>> {
        self.find_index(key).map(|index| &self.entries[index])
    }

    /// Stores the name of `key`, if it has an entry. From `growth_limit` bytes on, this only renews
    /// a name.
    pub fn set_name(&mut self, key: Key, text: &str, now: LocalTime, growth_limit: usize) {
        let may_grow = self.heap_bytes() < growth_limit;
        let Some(index) = self.find_index(key) else {
            return;
        };
        let entry = &mut self.entries[index];
        match &mut entry.name {
            Some(name) if *name.text == *text => name.reported_at = now,
            _ if may_grow => {
                self.name_bytes = self.name_bytes + text.len() - entry.get_name_bytes();
                entry.name = Some(Name {
                    text: text.into(),
                    reported_at: now,
                });
            }
            _ => {}
        }
    }

    /// Appends the `row_count` keys with the highest counts to `ranking`, in no particular order.
    pub fn append_top_keys(&self, row_count: usize, ranking: &mut Ranking) {
        let start = ranking.len();
        ranking.extend(
            self.entries
                .iter()
                .map(|entry| (Reverse(entry.sum_counts()), entry.key)),
        );
        if self.entries.len() > row_count {
            ranking[start..].select_nth_unstable(row_count);
            ranking.truncate(start + row_count);
        }
    }

    /// Starts `step_count` new generations, and removes the names that were reported before
    /// `name_cutoff`.
    pub fn advance_generations(&mut self, step_count: usize, name_cutoff: LocalTime) {
        self.prune_generation();
        for entry in &mut self.entries {
            shift_counts(&mut entry.counts, step_count);
            entry.weight = 0;
            entry.name.take_if(|name| name.reported_at < name_cutoff);
        }
        self.remove_unused_entries();

        self.entries.shrink_to(2 * self.entries.len());
        let get_hash = |&index: &u16| self.entries[usize::from(index)].key.hash;
        self.indexes.shrink_to(self.entries.capacity(), get_hash);
    }

    pub fn heap_bytes(&self) -> usize {
        self.entries.capacity() * size_of::<Entry<D>>()
            + self.indexes.allocation_size()
            + self.name_bytes
    }

    fn find_index(&self, key: Key) -> Option<usize> {
        let is_match = |&index: &u16| self.entries[usize::from(index)].key.id == key.id;
        self.indexes
            .find(key.hash, is_match)
            .map(|&index| index.into())
    }

    fn index_entry(&mut self, index: usize) {
        let get_hash = |&index: &u16| self.entries[usize::from(index)].key.hash;
        self.indexes
            .insert_unique(self.entries[index].key.hash, index as u16, get_hash);
    }

    /// Makes space for one more entry. Unless `may_grow`, a full table drops its lighter half.
    /// Returns false if the table has no memory at all.
    fn reserve_entry(&mut self, may_grow: bool) -> bool {
        let length = self.entries.len();
        if length < self.entries.capacity() {
            return true;
        }

        if may_grow {
            let max_length = (GENERATION_COUNT + 1) * self.capacity;
            let new_length = (2 * length).clamp(INITIAL_ENTRY_COUNT, max_length);
            self.entries.reserve_exact(new_length - length);
            let get_hash = |&index: &u16| self.entries[usize::from(index)].key.hash;
            self.indexes.reserve(new_length - length, get_hash);
        } else if length > 0 {
            self.entries
                .select_nth_unstable_by_key(length / 2, |entry| Reverse(entry.sum_counts()));
            self.entries.truncate(length / 2);
            self.remove_unused_entries();
        }
        may_grow || length > 0
    }

    /// Leaves at most `capacity` entries active. [`remove_unused_entries`] must follow.
    ///
    /// [`remove_unused_entries`]: Self::remove_unused_entries
    fn prune_generation(&mut self) {
        if self.active_count <= self.capacity {
            return;
        }

        let (kept, first_pruned, pruned) = self
            .entries
            .select_nth_unstable_by_key(self.capacity, |entry| {
                Reverse((entry.weight, entry.counts[0]))
            });
        for entry in kept {
            entry.weight -= first_pruned.weight;
        }
        for entry in pruned.iter_mut().chain([first_pruned]) {
            entry.weight = 0;
            entry.counts[0] = 0;
        }
    }

    /// Removes the entries that have no count, and recomputes everything that depends on `entries`.
    fn remove_unused_entries(&mut self) {
        self.entries.retain(|entry| entry.sum_counts() > 0);
        self.active_count = self
            .entries
            .iter()
            .filter(|entry| entry.is_active())
            .count();
        self.name_bytes = self.entries.iter().map(Entry::get_name_bytes).sum();
        self.indexes.clear();
        (0..self.entries.len()).for_each(|index| self.index_entry(index));
    }
}

/// Makes each of `counts` older by `step_count` generations.
pub fn shift_counts(counts: &mut [u64; GENERATION_COUNT], step_count: usize) {
    let step_count = step_count.min(GENERATION_COUNT);
    counts.rotate_right(step_count);
    counts[..step_count].fill(0);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CAPACITY: usize = 4;

    fn make_key(number: u8) -> Key {
        Key {
            id: [number; 16],
            hash: u64::from(number).wrapping_mul(0x9E37_79B9_7F4A_7C15),
        }
    }

    proptest! {
        #[test]
        fn counts_stay_within_the_error_bound(
            generations in prop::collection::vec(
                prop::collection::vec((prop_oneof![0..2u8, 0..60u8], 1..20u64), 0..100),
                1..9,
            ),
        ) {
            let mut sketch = Sketch::new(CAPACITY);
            for samples in &generations {
                sketch.advance_generations(1, LocalTime::ZERO);
                for &(number, weight) in samples {
                    sketch.add_count(make_key(number), weight, (), usize::MAX);
                    prop_assert!(sketch.entries.capacity() <= (GENERATION_COUNT + 1) * CAPACITY);
                }
            }

            let mut expected_counts = [0; 60];
            for &(number, weight) in generations.iter().rev().take(GENERATION_COUNT).flatten() {
                expected_counts[usize::from(number)] += weight;
            }
            let max_error = expected_counts.iter().sum::<u64>() / (CAPACITY as u64 + 1);
            for (expected, number) in expected_counts.into_iter().zip(0..) {
                let count = sketch.get_entry(make_key(number)).map_or(0, Entry::sum_counts);
                prop_assert!(count <= expected && expected - count <= max_error);
            }
        }
    }
}
