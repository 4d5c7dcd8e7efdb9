//! The signal that stops a node's threads.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// A flag that threads can poll without a lock, and that interrupts their sleep.
#[derive(Default)]
pub struct Shutdown {
    is_requested: AtomicBool,
    /// Held while `is_requested` is set, so that a thread about to sleep cannot miss the wakeup.
    mutex: Mutex<()>,
    condvar: Condvar,
}

impl Shutdown {
    /// Sets the flag, and wakes every thread in [`sleep`](Self::sleep).
    pub fn request(&self) {
        let _guard = self.mutex.lock();
        self.is_requested.store(true, Relaxed);
        self.condvar.notify_all();
    }

    #[inline]
    pub fn is_requested(&self) -> bool {
        self.is_requested.load(Relaxed)
    }

    /// Sleeps for `duration`. Returns `Break` as soon as shutdown is requested.
    pub fn sleep(&self, duration: Duration) -> ControlFlow<()> {
        self.condvar
            .wait_while_for(&mut self.mutex.lock(), |()| !self.is_requested(), duration);
        if self.is_requested() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}
