//! The lock, the lifetime and the memory accounting of one tenant's tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::tables::Tables;
use crate::allowance::{Allowance, SharedPool};
use crate::time::LocalTime;

/// A tenant has tables only while it has had requests in the window.
///
/// A thread may lock a store shard while it holds this lock, but not the reverse.
pub struct TenantTop {
    tables: Mutex<Option<Box<Tables>>>,
    memory_bytes: AtomicU64,
    pub allowance: Allowance,
}

impl TenantTop {
    pub fn new(pool: Arc<SharedPool>) -> Self {
        Self {
            tables: Mutex::default(),
            memory_bytes: AtomicU64::new(0),
            allowance: Allowance::new(pool),
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes.load(Relaxed)
    }

    /// Calls `update` with the tables and their growth limit. Creates them first if necessary,
    /// and does nothing if the memory limit does not allow that.
    pub fn update_or_create(&self, now: LocalTime, update: impl FnOnce(&mut Tables, usize)) {
        let mut slot = self.tables.lock();
        if slot.is_none() && !self.allowance.is_exhausted() {
            *slot = Some(Box::new(Tables::new(now)));
        }
        if let Some(tables) = &mut *slot {
            tables.advance_clock(now);
            let growth_limit = self.get_growth_limit(tables);
            update(tables, growth_limit);
            self.record_memory(tables.memory_bytes());
        }
    }

    /// Calls `update` with the tables and their growth limit, if they exist.
    pub fn update_existing<R>(
        &self,
        now: LocalTime,
        update: impl FnOnce(&mut Tables, usize) -> R,
    ) -> Option<R> {
        let mut slot = self.tables.lock();
        let tables = slot.as_mut()?;
        tables.advance_clock(now);
        let growth_limit = self.get_growth_limit(tables);
        let result = update(tables, growth_limit);
        self.record_memory(tables.memory_bytes());
        Some(result)
    }

    /// Removes expired counts and names, and frees the tables if no count remains.
    pub fn sweep(&self, now: LocalTime) {
        if self.memory_bytes() == 0 {
            return;
        }
        let mut slot = self.tables.lock();
        slot.take_if(|tables| {
            tables.advance_clock(now);
            tables.sum_totals() == (0, 0)
        });
        self.record_memory(slot.as_ref().map_or(0, |tables| tables.memory_bytes()));
    }

    /// Returns the size in bytes from which a sketch must not grow.
    fn get_growth_limit(&self, tables: &Tables) -> usize {
        if self.allowance.is_exhausted() {
            tables.compute_reserve_bytes()
        } else {
            usize::MAX
        }
    }

    /// The caller must hold the lock.
    fn record_memory(&self, bytes: usize) {
        let bytes = bytes as u64;
        if bytes != self.memory_bytes() {
            self.memory_bytes.store(bytes, Relaxed);
            self.allowance.record_usage(bytes);
        }
    }
}
