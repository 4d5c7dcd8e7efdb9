//! The bound on the bytes that all connections of one listener hold in their buffers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Counts the charged bytes. While they exceed the limit, large reads wait and the accept loop
/// evicts connections.
pub(super) struct BufferBudget {
    max_bytes: usize,
    used_bytes: AtomicUsize,
    exceeded: Notify,
    blocked_readers: Mutex<Vec<Waker>>,
}

impl BufferBudget {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            used_bytes: AtomicUsize::new(0),
            exceeded: Notify::new(),
            blocked_readers: Mutex::default(),
        }
    }

    pub fn charge_bytes(&self, byte_count: usize) {
        if self.used_bytes.fetch_add(byte_count, Relaxed) + byte_count > self.max_bytes {
            self.exceeded.notify_one();
        }
    }

    pub fn release_bytes(&self, byte_count: usize) {
        if self.used_bytes.fetch_sub(byte_count, Relaxed) - byte_count <= self.max_bytes {
            let wakers = std::mem::take(&mut *self.blocked_readers.lock());
            wakers.into_iter().for_each(Waker::wake);
        }
    }

    /// Returns `Pending` while the limit is exceeded. An evicted connection frees its buffers only
    /// when its task next runs, and every other task could read before that.
    pub fn poll_available(&self, context: &mut Context) -> Poll<()> {
        // The check is under the lock, so that a concurrent release cannot miss the waker.
        let mut blocked_readers = self.blocked_readers.lock();
        if self.used_bytes.load(Relaxed) <= self.max_bytes {
            return Poll::Ready(());
        }
        blocked_readers.push(context.waker().clone());
        Poll::Pending
    }

    /// Completes when a charge has exceeded the limit since the last call.
    pub async fn wait_until_exceeded(&self) {
        self.exceeded.notified().await;
    }
}
