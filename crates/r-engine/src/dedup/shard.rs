//! One shard of the dedup cache: its entries in arrival order, their index, and eviction.

use std::collections::{BTreeMap, BinaryHeap};

use super::entry::{DedupEntry, DedupKey, EXPIRY_TICK_US, round_down_to_tick};
use super::index::{DedupIndex, MAX_POSITIONS};
use super::replies::ReplyHandle;
use super::request_set::RequestSet;
use crate::prefetch::{PrefetchHandle, prefetch_value};
use crate::time::LocalTime;

/// How often expired entries are purged. A purge scans every entry, so it runs only when many have
/// expired.
const PURGE_INTERVAL_US: u64 = 3_000_000;
/// A full shard frees at least `max_len` divided by this. An eviction also scans every entry, so it
/// must not recur soon.
const EVICTION_DIVISOR: usize = 16;

/// The result of looking up a request.
pub enum DedupResult {
    /// The request has not been processed.
    New,
    /// The request has been processed. The handle refers to its reply, if that is still cached.
    Duplicate(ReplyHandle),
    /// The request has no entry, but its entry may have been evicted.
    Evicted,
}

/// The fields that every request accesses fit in one cache line together with the shard's lock.
pub struct DedupShard {
    entries: Vec<DedupEntry>,
    index: DedupIndex,
    /// The number of entries at which the next insert must grow the index or evict.
    capacity: u32,
    /// Whether `cold.eviction_cutoffs` is non-empty.
    has_eviction_cutoffs: bool,
    cold: Box<ColdFields>,
}

/// The fields of a shard that most requests do not access.
struct ColdFields {
    prefetch_handle: PrefetchHandle,
    max_len: usize,
    /// By tenant index. Entries that expire at or before a tenant's cutoff have been evicted, so a
    /// request whose entry would expire by then cannot be distinguished from a duplicate.
    eviction_cutoffs: BTreeMap<u16, LocalTime>,
    /// The number of the [`PURGE_INTERVAL_US`] period in which the last purge ran.
    last_purge_period: u64,
}

impl DedupShard {
    pub fn new(prefetch_handle: PrefetchHandle, max_len: usize) -> Self {
        Self {
            entries: Vec::new(),
            index: DedupIndex::default(),
            capacity: 0,
            has_eviction_cutoffs: false,
            cold: Box::new(ColdFields {
                prefetch_handle,
                max_len: max_len.clamp(1, MAX_POSITIONS - 1),
                eviction_cutoffs: BTreeMap::new(),
                last_purge_period: 0,
            }),
        }
    }

    pub fn entries(&self) -> &[DedupEntry] {
        &self.entries
    }

    /// Looks up a request whose entry would expire at `expires_at`.
    #[inline]
    pub fn look_up(&self, key: DedupKey, expires_at: LocalTime) -> DedupResult {
        match self.find_position(key) {
            Some(position) => DedupResult::Duplicate(ReplyHandle(self.entries[position].value)),
            None if self.may_have_evicted(key.tenant_index, expires_at) => DedupResult::Evicted,
            None => DedupResult::New,
        }
    }

    /// Returns whether the request has an entry and is in the operation log.
    pub fn is_logged(&self, key: DedupKey) -> bool {
        self.find_position(key)
            .is_some_and(|position| self.entries[position].is_logged())
    }

    /// Returns whether the request at `request_index` of the datagram for `key` charged its tokens.
    pub fn is_charged(&self, key: DedupKey, request_index: u8) -> bool {
        let (word_index, bit) = RequestSet::locate_bit(request_index);
        self.is_logged(key)
            && self
                .find_position(key.to_mask_key(word_index))
                .is_none_or(|position| self.entries[position].value & bit == 0)
    }

    /// Records that the datagram, if it has an entry, is in the operation log, and that the buckets
    /// include all of its requests but `uncharged_requests`. A charged request stays charged.
    pub fn mark_logged(&mut self, key: DedupKey, uncharged_requests: &RequestSet, now: LocalTime) {
        let Some(position) = self.find_position(key) else {
            return;
        };
        let entry = self.entries[position];
        if !entry.is_logged() {
            self.entries[position].mark_logged();
            return self.insert_masks(entry, uncharged_requests, now);
        }

        for (word_index, word) in uncharged_requests.iter_words() {
            if let Some(position) = self.find_position(key.to_mask_key(word_index)) {
                self.entries[position].value &= word;
            }
        }
    }

    /// Inserts the entry of a datagram for which [`look_up`](Self::look_up) returned
    /// [`DedupResult::New`]. `uncharged_requests` is `None` unless it is in the operation log.
    #[inline]
    pub fn insert(
        &mut self,
        mut entry: DedupEntry,
        uncharged_requests: Option<&RequestSet>,
        now: LocalTime,
    ) {
        if uncharged_requests.is_some() {
            entry.mark_logged();
        }
        self.push_entry(entry, now);
        if let Some(requests) = uncharged_requests
            && !requests.is_empty()
        {
            self.insert_masks(entry, requests, now);
        }
    }

    fn insert_masks(&mut self, entry: DedupEntry, requests: &RequestSet, now: LocalTime) {
        for (word_index, word) in requests.iter_words().filter(|&(_, word)| word != 0) {
            self.push_entry(entry.to_mask_entry(word_index, word), now);
        }
    }

    #[inline]
    fn push_entry(&mut self, entry: DedupEntry, now: LocalTime) {
        let position = self.entries.len();
        self.entries.push(entry);

        if position < self.capacity as usize {
            self.index.insert(entry.hash, position);
        } else if position < self.cold.max_len {
            self.rebuild_index();
        } else {
            self.evict_entries(now);
        }

        // Prefetch the memory that the following inserts will write.
        prefetch_value(self.entries.as_ptr_range().end.wrapping_add(1));
    }

    /// Returns each tenant's eviction cutoff: the latest expiry time among its evicted entries.
    pub fn eviction_cutoffs(&self) -> &BTreeMap<u16, LocalTime> {
        &self.cold.eviction_cutoffs
    }

    /// Raises the tenant's eviction cutoff to at least `cutoff`.
    pub fn raise_eviction_cutoff(&mut self, tenant_index: u16, cutoff: LocalTime) {
        let current = self.cold.eviction_cutoffs.entry(tenant_index).or_default();
        *current = cutoff.max(*current);
        self.has_eviction_cutoffs = true;
    }

    /// Purges expired entries and eviction cutoffs, once per [`PURGE_INTERVAL_US`].
    pub fn sweep(&mut self, now: LocalTime) {
        let cold = &mut *self.cold;
        let stagger_us =
            (PURGE_INTERVAL_US as f64 * cold.prefetch_handle.compute_stagger_fraction()) as u64;
        let period = (now + stagger_us).as_micros() / PURGE_INTERVAL_US;
        if period == cold.last_purge_period {
            return;
        }
        cold.last_purge_period = period;

        cold.eviction_cutoffs.retain(|_, cutoff| *cutoff > now);
        self.has_eviction_cutoffs = !cold.eviction_cutoffs.is_empty();
        self.retain(|entry| entry.is_live(now));
    }

    #[inline]
    fn find_position(&self, key: DedupKey) -> Option<usize> {
        self.index.find_map(key.hash, |position| {
            let entry = &self.entries[position];
            (entry.hash == key.hash && entry.tenant_index == key.tenant_index).then_some(position)
        })
    }

    #[inline]
    fn may_have_evicted(&self, tenant_index: u16, expires_at: LocalTime) -> bool {
        self.has_eviction_cutoffs
            && self
                .eviction_cutoffs()
                .get(&tenant_index)
                .is_some_and(|&cutoff| expires_at <= cutoff)
    }

    fn retain(&mut self, keep: impl FnMut(&DedupEntry) -> bool) {
        let len_before = self.entries.len();
        self.entries.retain(keep);
        if self.entries.len() < len_before {
            self.rebuild_index();
        }
    }

    #[cold]
    fn rebuild_index(&mut self) {
        let hashes = self.entries.iter().map(|entry| entry.hash);
        self.index.rebuild(hashes, &self.cold.prefetch_handle);
        self.capacity = self.index.capacity().min(self.cold.max_len) as u32;

        if self.entries.len() <= self.entries.capacity() / 8 {
            self.entries.shrink_to_fit();
        }
    }

    /// Removes expired entries. While that frees too few, it repeatedly takes the tenant with the
    /// most entries and evicts those that expire in its earliest tick.
    #[cold]
    fn evict_entries(&mut self, now: LocalTime) {
        // For each tenant, count the live entries by remaining ticks.
        let mut histograms = BTreeMap::<u16, BTreeMap<i16, usize>>::new();
        for entry in self.entries.iter().filter(|entry| entry.is_live(now)) {
            let histogram = histograms.entry(entry.tenant_index).or_default();
            *histogram.entry(entry.remaining_ticks(now)).or_default() += 1;
        }
        let mut tenants_by_len: BinaryHeap<(usize, _, _)> = histograms
            .into_iter()
            .map(|(tenant_index, histogram)| (histogram.values().sum(), tenant_index, histogram))
            .collect();

        let target_len = self.cold.max_len - self.cold.max_len / EVICTION_DIVISOR;
        let mut len: usize = tenants_by_len.iter().map(|(len, ..)| len).sum();
        let mut last_evicted_ticks = BTreeMap::new();
        while len > target_len
            && let Some((tenant_len, tenant_index, mut histogram)) = tenants_by_len.pop()
            && let Some((ticks, evicted_count)) = histogram.pop_first()
        {
            last_evicted_ticks.insert(tenant_index, ticks);
            let cutoff = round_down_to_tick(now) + ticks as u64 * EXPIRY_TICK_US;
            self.raise_eviction_cutoff(tenant_index, cutoff);
            len -= evicted_count;
            tenants_by_len.push((tenant_len - evicted_count, tenant_index, histogram));
        }

        self.retain(|entry| {
            entry.remaining_ticks(now) > *last_evicted_ticks.get(&entry.tenant_index).unwrap_or(&0)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shard_lock::ShardLock;

    #[test]
    fn shard_and_lock_fit_in_one_cache_line() {
        assert_eq!(size_of::<ShardLock<DedupShard>>(), 64);
    }
}
