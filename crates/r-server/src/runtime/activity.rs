//! Lets the log's commit thread sleep while the node is idle.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Wakes one waiting thread when the engine may have logged an operation.
///
/// The waiter calls [`arm`](Self::arm), then checks the engine, and then waits. The engine's locks
/// order that check against each operation, so either it finds the operation or the `notify` that
/// follows the operation finds the signal armed.
#[derive(Default)]
pub struct ActivitySignal {
    is_armed: AtomicBool,
    /// Held while `is_armed` is cleared, so that a thread about to wait cannot miss the wakeup.
    mutex: Mutex<()>,
    condvar: Condvar,
}

impl ActivitySignal {
    pub fn arm(&self) {
        self.is_armed.store(true, Relaxed);
    }

    /// Ends the wait. Unless the signal is armed, this is one atomic load.
    #[inline]
    pub fn notify(&self) {
        if self.is_armed.load(Relaxed) {
            let _guard = self.mutex.lock();
            self.is_armed.store(false, Relaxed);
            self.condvar.notify_one();
        }
    }

    /// Waits for at most `timeout`. Returns whether there was a notification since `arm`.
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut guard = self.mutex.lock();
        self.condvar
            .wait_while_for(&mut guard, |()| self.is_armed.load(Relaxed), timeout);
        !self.is_armed.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn wait_reports_only_a_notification_that_follows_arming() {
        let signal = ActivitySignal::default();
        signal.notify();
        signal.arm();
        assert!(!signal.wait(Duration::from_millis(1)));

        thread::scope(|scope| {
            scope.spawn(|| signal.notify());
            assert!(signal.wait(Duration::from_secs(30)));
        });
    }
}
