//! The mutex around each shard of the store and of the dedup cache.

use parking_lot::{Mutex, MutexGuard};

/// A mutex that is aligned to a cache line, so that adjacent shards have no false sharing.
#[repr(align(64))]
pub struct ShardLock<T>(Mutex<T>);

impl<T> ShardLock<T> {
    pub fn new(shard: T) -> Self {
        Self(Mutex::new(shard))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock()
    }
}
