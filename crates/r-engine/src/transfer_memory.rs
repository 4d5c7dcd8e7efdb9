//! The memory that all concurrent transfers share, and the counters of its limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::memory::MemoryBudget;

/// The memory that transfers use, and how often they reached their limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TransferStats {
    /// The current size of the chunks that exports hold, and of what imports look up.
    pub memory_bytes: u64,
    /// The number of exports that skipped operations, which were discarded or arrived too fast.
    pub overrun_exports: u64,
    /// The number of local operations that a state merge could not track. If the peer lacks such a
    /// grant, the merge keeps the larger of the two counts instead of adding the grant.
    pub untracked_operations: u64,
}

pub struct TransferMemory {
    pub exports: MemoryPool,
    pub imports: MemoryPool,
    pub history: MemoryPool,
    pub overrun_exports: AtomicU64,
    pub untracked_operations: AtomicU64,
}

impl TransferMemory {
    pub fn new(budget: &MemoryBudget) -> Self {
        Self {
            exports: MemoryPool::new(budget.export_bytes),
            imports: MemoryPool::new(budget.import_bytes),
            history: MemoryPool::new(budget.history_bytes),
            overrun_exports: AtomicU64::new(0),
            untracked_operations: AtomicU64::new(0),
        }
    }

    pub fn get_stats(&self) -> TransferStats {
        TransferStats {
            memory_bytes: (self.exports.used_bytes()
                + self.imports.used_bytes()
                + self.history.used_bytes()) as u64,
            overrun_exports: self.overrun_exports.load(Relaxed),
            untracked_operations: self.untracked_operations.load(Relaxed),
        }
    }
}

/// A limit on the sum of several [`MemoryLease`]s. A transfer checks the pool before each optional
/// allocation and records its size afterwards, so it exceeds the limit by at most one.
pub struct MemoryPool {
    used_bytes: Arc<AtomicUsize>,
    max_bytes: usize,
}

impl MemoryPool {
    fn new(max_bytes: usize) -> Self {
        Self {
            used_bytes: Arc::default(),
            max_bytes,
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.used_bytes() >= self.max_bytes
    }

    pub fn is_half_used(&self) -> bool {
        self.used_bytes() >= self.max_bytes / 2
    }

    pub fn lease_bytes(&self, bytes: usize) -> MemoryLease {
        let mut lease = MemoryLease {
            pool_used_bytes: self.used_bytes.clone(),
            bytes: 0,
        };
        lease.resize(bytes);
        lease
    }

    fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }
}

/// Memory that counts against a [`MemoryPool`] until the lease is dropped.
pub struct MemoryLease {
    pool_used_bytes: Arc<AtomicUsize>,
    bytes: usize,
}

impl MemoryLease {
    pub fn resize(&mut self, bytes: usize) {
        if bytes != self.bytes {
            // The addition wraps, so it also subtracts.
            let change = bytes.wrapping_sub(self.bytes);
            self.pool_used_bytes.fetch_add(change, Relaxed);
            self.bytes = bytes;
        }
    }
}

impl Drop for MemoryLease {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// Returns the memory of a hash table with `capacity` entries of type `T`. Each slot has a control
/// byte, and an eighth of the slots stay empty.
pub fn compute_table_bytes<T>(capacity: usize) -> usize {
    capacity * (size_of::<T>() + 1) * 8 / 7
}
