//! The latency trackers of one shard.

use hashbrown::HashTable;
use r_wire::TrackerId;

use super::key::StoreKey;
use crate::tenant::{Tenant, Tenants};
use crate::time::LocalTime;
use crate::tracker::SampleHistory;
use crate::usage::Usage;

struct TrackerEntry {
    key: StoreKey,
    history: SampleHistory,
    changed_at: LocalTime,
}

impl TrackerEntry {
    /// Returns the memory accounted to the tracker. The entry counts twice, because the table is
    /// about half empty.
    fn memory_bytes(&self) -> i64 {
        (2 * size_of::<Self>() + self.history.heap_bytes()) as i64
    }
}

#[derive(Default)]
pub struct Trackers {
    table: HashTable<TrackerEntry>,
    /// No tracker expires before this time.
    sweep_at: LocalTime,
    /// When any tracker last changed.
    changed_at: LocalTime,
}

impl Trackers {
    #[inline]
    pub fn get(&self, key: &StoreKey) -> Option<&SampleHistory> {
        self.table
            .find(key.hash, |entry| entry.key == *key)
            .map(|entry| &entry.history)
    }

    /// Calls `update` on the tracker for `key`, creating it if necessary. Returns `false`, without
    /// calling `update`, if the tracker is missing and `tenant` already has `quota` trackers.
    pub fn update(
        &mut self,
        key: &StoreKey,
        now: LocalTime,
        tenant: &Tenant,
        quota: u32,
        update: impl FnOnce(&mut SampleHistory),
    ) -> bool {
        let entry = match self.table.find_mut(key.hash, |entry| entry.key == *key) {
            Some(entry) => entry,
            None if tenant.trackers.try_add(1, quota) => {
                let entry = TrackerEntry {
                    key: *key,
                    history: SampleHistory::default(),
                    changed_at: LocalTime::ZERO,
                };
                tenant.extra_bytes.add(entry.memory_bytes());
                self.table
                    .insert_unique(key.hash, entry, |entry| entry.key.hash)
                    .into_mut()
            }
            None => return false,
        };

        let bytes_before = entry.memory_bytes();
        update(&mut entry.history);
        tenant.add_usage(Usage {
            extra_bytes: entry.memory_bytes() - bytes_before,
            ..Usage::default()
        });

        entry.changed_at = now;
        self.changed_at = self.changed_at.max(now);
        self.sweep_at = self.sweep_at.min(entry.history.expires_at());
        true
    }

    /// Removes the trackers whose samples have all expired.
    pub fn sweep(&mut self, now: LocalTime, tenants: &Tenants) {
        if now < self.sweep_at {
            return;
        }

        for expired in self
            .table
            .extract_if(|entry| entry.history.expires_at() <= now)
        {
            let tenant = tenants.get(expired.key.tenant_index);
            tenant.trackers.add(-1);
            tenant.extra_bytes.add(-expired.memory_bytes());
        }
        self.table
            .shrink_to(self.table.len() * 2, |entry| entry.key.hash);

        let expiry_times = self.table.iter().map(|entry| entry.history.expires_at());
        self.sweep_at = expiry_times.min().unwrap_or(LocalTime::MAX);
    }

    /// Calls `visit` with the tenant index, ID and samples of every tracker that changed at or
    /// after `since`.
    pub fn for_each_changed(
        &self,
        since: LocalTime,
        mut visit: impl FnMut(u16, TrackerId, &SampleHistory),
    ) {
        for entry in self.table.iter().filter(|entry| entry.changed_at >= since) {
            let id = TrackerId(entry.key.id);
            visit(entry.key.tenant_index, id, &entry.history);
        }
    }
}
