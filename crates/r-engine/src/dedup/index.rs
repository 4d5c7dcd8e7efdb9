//! A hash index that maps a request's hash to the position of its entry in a dedup shard.
//!
//! Every request performs a lookup, which nearly always misses, and then an insert. Both usually
//! access a single cache line and have no unpredictable branch. A slot is only 4 bytes, so the
//! index stays small. There is no removal: the shard rebuilds the index when it purges entries.

use crate::prefetch::PrefetchHandle;
use crate::sizing::{compute_home_index, compute_next_capacity};

const POSITION_BITS: u32 = 22;
const TAG_BITS: u32 = u32::BITS - POSITION_BITS;
/// The exclusive upper bound of positions.
pub const MAX_POSITIONS: usize = 1 << POSITION_BITS;
const SLOTS_PER_LINE: usize = 15;
/// The maximum average number of used slots per line. At this load one line in twelve is full, so
/// that its lookups continue in the next line.
const MAX_LOAD_PER_LINE: usize = 10;
const GROWTH_FACTOR: f64 = 2.0;

/// One cache line of the index: [`SLOTS_PER_LINE`] slots, followed by the number in use.
///
/// A slot has a tag in its high bits and a position in its low bits. Tags are non-zero, so neither
/// an unused slot nor the count can match one, and a lookup can compare all 16 words at once.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Line([u32; SLOTS_PER_LINE + 1]);

impl Line {
    #[inline]
    fn len(&self) -> usize {
        self.0[SLOTS_PER_LINE] as usize
    }
}

#[derive(Default)]
pub struct DedupIndex {
    lines: Box<[Line]>,
}

impl DedupIndex {
    /// Returns the number of positions that fit before the index must be rebuilt.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.lines.len() * MAX_LOAD_PER_LINE
    }

    /// Calls `check` with each position that may have been inserted for `hash`, and returns its
    /// first `Some` result.
    #[inline]
    pub fn find_map<T>(&self, hash: u64, check: impl Fn(usize) -> Option<T>) -> Option<T> {
        let tag = extract_tag(hash);
        let has_tag = |slot: &u32| slot >> POSITION_BITS == tag;

        let mut line_index = compute_home_index(extract_rank(hash), self.lines.len());
        loop {
            let line = self.lines.get(line_index)?;
            // Unlike `any`, this fold does not short-circuit, so it compiles to SIMD comparisons.
            if line.0.iter().fold(false, |any, slot| any | has_tag(slot))
                && let Some(found) = line
                    .0
                    .into_iter()
                    .filter(has_tag)
                    .find_map(|slot| check(slot as usize % MAX_POSITIONS))
            {
                return Some(found);
            }

            if line.len() < SLOTS_PER_LINE {
                return None;
            }
            line_index = self.next_line_index(line_index);
        }
    }

    /// Inserts `position`, which must be below the [capacity](Self::capacity).
    #[inline]
    pub fn insert(&mut self, hash: u64, position: usize) {
        debug_assert!(position < self.capacity().min(MAX_POSITIONS));

        let mut line_index = compute_home_index(extract_rank(hash), self.lines.len());
        while self.lines[line_index].len() >= SLOTS_PER_LINE {
            line_index = self.next_line_index(line_index);
        }

        let line = &mut self.lines[line_index];
        line.0[line.len()] = extract_tag(hash) << POSITION_BITS | position as u32;
        line.0[SLOTS_PER_LINE] += 1;
    }

    /// Replaces the contents with `hashes`, whose positions are their indexes. The allocation is
    /// reused if they fit and fill more than an eighth of it.
    pub fn rebuild(
        &mut self,
        hashes: impl ExactSizeIterator<Item = u64>,
        prefetch_handle: &PrefetchHandle,
    ) {
        let count = hashes.len();
        if (self.capacity() / 8 + 1..=self.capacity()).contains(&count) {
            self.lines.fill(Line::default());
        } else {
            let capacity = match count {
                0 => 0,
                _ => compute_next_capacity(
                    count,
                    GROWTH_FACTOR,
                    prefetch_handle.compute_stagger_fraction(),
                ),
            };
            self.lines = vec![Line::default(); capacity.div_ceil(MAX_LOAD_PER_LINE)].into();
            prefetch_handle.publish_location(&self.lines, self.lines.len());
        }

        for (position, hash) in hashes.enumerate() {
            self.insert(hash, position);
        }
    }

    fn next_line_index(&self, line_index: usize) -> usize {
        (line_index + 1) % self.lines.len()
    }
}

/// Returns the bits of `hash` that select its home line.
#[inline]
pub fn extract_rank(hash: u64) -> u32 {
    (hash >> u32::BITS) as u32
}

/// Returns the non-zero tag of `hash`: the low bits of its rank, which affect its home line least.
#[inline]
fn extract_tag(hash: u64) -> u32 {
    (extract_rank(hash) % (1 << TAG_BITS)).max(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::prefetch::PrefetchIndex;

    fn find_position(index: &DedupIndex, hashes: &[u64], hash: u64) -> Option<usize> {
        index.find_map(hash, |position| {
            (hashes[position] == hash).then_some(position)
        })
    }

    proptest! {
        #[test]
        fn lookup_finds_exactly_the_inserted_hashes(
            // Ranks cluster at both ends of the range, to cause tag collisions, full lines and
            // wraparound.
            ranks in prop::collection::vec(prop_oneof![0..4_u32, any::<u32>(), !3_u32..], 0..400),
            retained_count in 0..400_usize,
        ) {
            let handle = PrefetchIndex::new(1).handles().next().unwrap();
            let hashes: Vec<u64> = ranks
                .iter()
                .zip(0..)
                .map(|(&rank, low_bits)| u64::from(rank) << 32 | low_bits)
                .collect();
            let mut index = DedupIndex::default();

            for (position, &hash) in hashes.iter().enumerate() {
                prop_assert_eq!(find_position(&index, &hashes, hash), None);
                if position < index.capacity() {
                    index.insert(hash, position);
                } else {
                    index.rebuild(hashes[..=position].iter().copied(), &handle);
                }
                prop_assert_eq!(find_position(&index, &hashes, hash), Some(position));
            }

            index.rebuild(hashes.iter().copied().take(retained_count), &handle);
            for (position, &hash) in hashes.iter().enumerate() {
                let expected = (position < retained_count).then_some(position);
                prop_assert_eq!(find_position(&index, &hashes, hash), expected);
            }
        }
    }
}
