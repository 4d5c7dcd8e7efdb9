//! The set of a client's wait queues, and the limit on the total number of waiters.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::wait_queue::{MAX_CONCURRENCY, WaitQueue};
use crate::bucket::Bucket;
use crate::capacity::{RETAINED_CAPACITY, has_excess_capacity};
use crate::decision::Decision;
use crate::error::NoDecision;
use crate::tracker::Guard;

/// Identifies a wait queue. Requests that differ only in their costs have the same key.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct QueueKey {
    /// The request's buckets, with each cost set to zero.
    pub buckets: Vec<Bucket>,
    pub guards: Vec<Guard>,
}

/// All wait queues of one client, behind one lock.
pub(crate) struct WaitQueues {
    table: Mutex<QueueTable>,
}

/// The state that the lock of [`WaitQueues`] protects.
#[derive(Default)]
pub(super) struct QueueTable {
    /// A queue exists while it has at least one waiter.
    queues: HashMap<Arc<QueueKey>, WaitQueue>,
    /// Maps a bucket name to the queues that this bucket has refused.
    refused_queues_by_bucket: HashMap<Vec<u8>, HashSet<Arc<QueueKey>>>,
    max_waiters: usize,
    stats: WaiterStats,
}

/// Counts of waiters, over all queues.
#[derive(Clone, Copy, Default)]
pub(crate) struct WaiterStats {
    pub current: usize,
    /// Callers that were rejected because `current` had reached `max_waiters`.
    pub rejected: u64,
}

impl WaitQueues {
    pub fn new(max_waiters: usize) -> Self {
        Self {
            table: Mutex::new(QueueTable {
                max_waiters,
                ..QueueTable::default()
            }),
        }
    }

    pub fn collect_stats(&self) -> WaiterStats {
        self.table.lock().stats
    }

    /// Cancels the delay of every queue, after the test fleet's clock has advanced.
    #[cfg(feature = "testing")]
    pub fn resume_all_queues(&self) {
        for queue in self.table.lock().queues.values_mut() {
            queue.cancel_delay();
        }
    }

    /// Cancels the delay of queues that `buckets` have refused, after a refund or a reset has freed
    /// tokens. At most `MAX_CONCURRENCY` queues resume for each bucket.
    pub fn resume_queues_for_buckets(&self, buckets: &[Bucket]) {
        let table = &mut *self.table.lock();
        for bucket in buckets {
            let Some(keys) = table.refused_queues_by_bucket.get(&*bucket.name) else {
                continue;
            };
            for key in keys.iter().take(MAX_CONCURRENCY as usize) {
                if let Some(queue) = table.queues.get_mut(key) {
                    queue.cancel_delay();
                }
            }
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, QueueTable> {
        self.table.lock()
    }
}

impl QueueTable {
    /// Adds a waiter to the queue for `key`, creating the queue if necessary. Returns the waiter's
    /// sequence number.
    pub fn add_waiter(
        &mut self,
        key: Arc<QueueKey>,
        wakeup: Arc<Notify>,
    ) -> Result<u64, NoDecision> {
        if self.stats.current >= self.max_waiters {
            self.stats.rejected += 1;
            return Err(NoDecision::Overloaded(self.max_waiters));
        }

        self.stats.current += 1;
        let queue = self.queues.entry(key).or_insert_with(WaitQueue::new);
        Ok(queue.push_waiter(wakeup))
    }

    /// Accounts for a waiter that has left the queue for `key`, and removes that queue if it is now
    /// empty.
    pub fn release_waiter(&mut self, key: &QueueKey) {
        self.stats.current -= 1;
        if self.get_queue(key).is_empty() {
            self.remove_queue(key);
        }

        if has_excess_capacity(self.queues.len(), self.queues.capacity()) {
            // A hash map rounds its capacity up, so half of the target keeps it below the target.
            self.queues.shrink_to(RETAINED_CAPACITY / 2);
            self.refused_queues_by_bucket
                .shrink_to(RETAINED_CAPACITY / 2);
        }
    }

    /// Returns the queue for `key`, which must have a waiter.
    pub fn get_queue(&mut self, key: &QueueKey) -> &mut WaitQueue {
        self.queues
            .get_mut(key)
            .expect("a queue is removed only after its last waiter")
    }

    /// Records which buckets refused the queue for `key`, so that a refund or a reset can resume
    /// it.
    pub fn index_refusal(&mut self, key: &Arc<QueueKey>, refusal: &Decision) {
        for (bucket, status) in key.buckets.iter().zip(refusal.buckets()) {
            if status.refused.is_some() {
                self.refused_queues_by_bucket
                    .entry(bucket.name.to_vec())
                    .or_default()
                    .insert(key.clone());
            }
        }
    }

    fn remove_queue(&mut self, key: &QueueKey) {
        self.queues.remove(key);

        for bucket in &key.buckets {
            if let Some(keys) = self.refused_queues_by_bucket.get_mut(&*bucket.name) {
                keys.remove(key);
                if keys.is_empty() {
                    self.refused_queues_by_bucket.remove(&*bucket.name);
                }
            }
        }
    }
}
