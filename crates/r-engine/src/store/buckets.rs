//! The buckets of one shard: a hash table and its overflow store.

use r_wire::BucketId;

use super::entry::{Storage, TableEntry};
use super::key::StoreKey;
use super::overflow::{BucketScratch, OverflowStore};
use super::table::Table;
use crate::bucket::{Bucket, FINISHED_RETENTION_US, RecordState};
use crate::prefetch::{PrefetchHandle, PrefetchRange};
use crate::retention::{Eviction, EvictionPlan, SHORT_RETENTION_US};
use crate::tenant::{Tenant, Tenants};
use crate::time::LocalTime;

pub struct Buckets {
    table: Table,
    overflow: OverflowStore,
    /// No bucket needs a sweep before this time.
    sweep_at: LocalTime,
    /// When any bucket last changed.
    changed_at: LocalTime,
}

impl Buckets {
    pub fn new(prefetch_handle: PrefetchHandle) -> Self {
        Self {
            table: Table::new(prefetch_handle),
            overflow: OverflowStore::default(),
            sweep_at: LocalTime::MAX,
            changed_at: LocalTime::ZERO,
        }
    }

    /// Calls `update` on the bucket for `key`, after removing what has expired by `now`, and marks
    /// the bucket as changed. A missing bucket starts empty, and is inserted unless it stays empty.
    #[inline]
    pub fn update<R>(
        &mut self,
        key: &StoreKey,
        now: LocalTime,
        scratch: &mut BucketScratch,
        update: impl FnOnce(&mut Bucket) -> R,
    ) -> R {
        self.maybe_update(key, now, scratch, |bucket| (update(bucket), true))
    }

    /// Like [`update`](Self::update), but the closure also returns whether to mark the bucket as
    /// changed, which includes it in incremental exports. The bucket is stored in either case.
    #[inline]
    pub fn maybe_update<R>(
        &mut self,
        key: &StoreKey,
        now: LocalTime,
        scratch: &mut BucketScratch,
        update: impl FnOnce(&mut Bucket) -> (R, bool),
    ) -> R {
        let mut new_entry = TableEntry::new(key);
        let (entry, vacant_slot) = match self.table.find(key) {
            Ok(entry) => (entry, None),
            Err(vacant_slot) => (&mut new_entry, Some(vacant_slot)),
        };

        let (result, is_changed) = self.overflow.update_bucket(entry, now, scratch, update);
        if is_changed {
            self.changed_at = self.changed_at.max(now);
            entry.set_changed_at(self.changed_at);
        }

        // An existing entry that became empty stays in the table until the next sweep.
        if entry.has_contents() || vacant_slot.is_none() {
            self.sweep_at = self.sweep_at.min(entry.sweep_at());
            if let Some(vacant_slot) = vacant_slot {
                self.table.insert(vacant_slot, new_entry);
            }
        }
        result
    }

    /// Returns whether the bucket exists and may have changed at or after `since`. False positives
    /// are possible, but false negatives are not.
    pub fn may_have_changed_since(&mut self, key: &StoreKey, since: LocalTime) -> bool {
        let entry = self.table.find(key);
        entry.is_ok_and(|entry| entry.may_have_changed_since(since, self.changed_at))
    }

    /// Returns the memory to prefetch for a bucket whose window entries are in the arena.
    #[inline]
    pub fn locate_window_entries(&mut self, key: &StoreKey) -> Option<PrefetchRange> {
        self.overflow.locate_bucket(self.table.find(key).ok()?)
    }

    /// Removes expired buckets and records, and compacts the overflow store if it is fragmented.
    /// `horizon` is the repair horizon.
    pub fn sweep(&mut self, now: LocalTime, horizon: LocalTime, tenants: &Tenants) {
        let mut compacted = self.overflow.is_fragmented().then(OverflowStore::default);
        if now < self.sweep_at && compacted.is_none() {
            return;
        }

        let mut scratch = BucketScratch::default();
        self.sweep_at = LocalTime::MAX;
        self.table.retain(|entry| {
            if entry.sweep_at() <= now {
                self.overflow
                    .update_bucket(entry, now, &mut scratch, |bucket| {
                        if bucket
                            .records()
                            .is_some_and(|records| records.scan_at() <= now)
                        {
                            bucket.forget_records(now, |age| {
                                age.is_obsolete(FINISHED_RETENTION_US, horizon, now)
                            });
                        }
                    });
                scratch.commit_usage(tenants.get(entry.tenant_index));
                if !entry.has_contents() {
                    return false;
                }
            }

            if let Some(compacted) = &mut compacted {
                self.overflow.move_bucket(compacted, entry);
            }
            self.sweep_at = self.sweep_at.min(entry.sweep_at());
            true
        });

        if let Some(compacted) = compacted {
            self.overflow = compacted;
        }
    }

    /// Forgets the records of `tenant` that `plan` selects.
    pub fn evict_records(
        &mut self,
        tenant: &Tenant,
        plan: &EvictionPlan,
        now: LocalTime,
        horizon: LocalTime,
    ) {
        if !self.overflow.has_slab_buckets() {
            return;
        }
        let may_have_records = |entry: &TableEntry| {
            entry.tenant_index == tenant.index && matches!(entry.storage(), Storage::Slab(_))
        };

        let mut scratch = BucketScratch::default();
        let mut eviction = Eviction::default();
        if plan.is_above_cap() {
            let mut ages = Vec::new();
            for entry in self.table.iter().filter(|entry| may_have_records(entry)) {
                if let Some(records) = self.overflow.read_bucket(entry, &mut scratch).records() {
                    ages.extend(records.iter_ages(now));
                }
            }
            eviction = plan.select_records(ages, now);
        }
        if eviction.is_empty() && !plan.has_short_retention {
            return;
        }

        let retention_us = if plan.has_short_retention {
            SHORT_RETENTION_US
        } else {
            FINISHED_RETENTION_US
        };
        let mut forgotten_count = 0;
        let mut evict_from_bucket = |bucket: &mut Bucket| {
            // A scan for a few finished records among many open ones can wait.
            let is_scanned = bucket.records().is_some_and(|records| {
                !eviction.is_empty() || records.finished_count() * 8 >= records.count()
            });
            if is_scanned {
                bucket.forget_records(now, |age| {
                    let is_evicted = eviction.take_record(age);
                    forgotten_count += i64::from(is_evicted && age.state != RecordState::Finished);
                    is_evicted || age.is_obsolete(retention_us, horizon, now)
                });
            }
        };
        self.table.retain(|entry| {
            if may_have_records(entry) {
                self.overflow
                    .update_bucket(entry, now, &mut scratch, &mut evict_from_bucket);
                self.sweep_at = self.sweep_at.min(entry.sweep_at());
            }
            true
        });
        scratch.commit_usage(tenant);
        tenant.forgotten_reservations.add(forgotten_count);
    }

    /// Calls `visit` with the tenant index, ID and contents of every non-empty bucket that changed
    /// at or after `since`. It may visit other buckets too.
    pub fn for_each_changed(
        &self,
        since: LocalTime,
        mut visit: impl FnMut(u16, BucketId, &Bucket),
    ) {
        if self.changed_at < since {
            return;
        }

        let mut scratch = BucketScratch::default();
        for entry in self.table.iter() {
            if entry.may_have_changed_since(since, self.changed_at) && entry.has_contents() {
                let bucket = self.overflow.read_bucket(entry, &mut scratch);
                visit(entry.tenant_index, entry.id, bucket);
            }
        }
    }
}
