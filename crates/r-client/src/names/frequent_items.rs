//! The most frequent items of a stream, in bounded memory (the Misra-Gries summary).

use std::collections::HashMap;
use std::hash::Hash;

/// A count is too low by at most `2 / CAPACITY` of the total, so an item with more than 0.4% of the
/// total is always present.
const CAPACITY: usize = 512;

pub(super) struct FrequentItems<K, V> {
    entries: HashMap<K, (u64, V)>,
}

impl<K: Hash + Eq, V> FrequentItems<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key).map(|(_, value)| value)
    }

    /// Adds `weight` to the count of `key`, and returns its value. Calls `build_value` if it is new.
    pub fn add_weight(&mut self, key: K, weight: u64, build_value: impl FnOnce() -> V) -> &mut V {
        if self.entries.len() >= CAPACITY && !self.entries.contains_key(&key) {
            self.subtract_median();
        }
        let entry = self.entries.entry(key);
        let (count, value) = entry.or_insert_with(|| (0, build_value()));
        *count += weight;
        value
    }

    /// Subtracts the median from every count, which removes at least half of the entries.
    fn subtract_median(&mut self) {
        let mut counts: Vec<u64> = self.entries.values().map(|&(count, _)| count).collect();
        let (_, &mut median, _) = counts.select_nth_unstable(CAPACITY / 2);
        self.entries.retain(|_, (count, _)| {
            *count = count.saturating_sub(median);
            *count > 0
        });
    }
}

impl<K, V> Default for FrequentItems<K, V> {
    fn default() -> Self {
        Self {
            entries: HashMap::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn item_with_half_a_percent_survives_a_million_later_items() {
        let mut items = FrequentItems::default();
        items.add_weight(0, 5000, || "frequent");
        for key in 1..=1_000_000 {
            items.add_weight(key, 1, || "rare");
            assert!(items.entries.len() <= CAPACITY);
        }
        assert_eq!(items.get(&0), Some(&"frequent"));
        assert_eq!(items.get(&1), None);
    }
}
