//! Polling for a condition, with a timeout.

use std::thread;
use std::time::{Duration, Instant};

/// The timeout of every wait in the harness. Only a failing test waits this long.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Calls `poll` until it returns a value.
///
/// # Panics
///
/// After [`WAIT_TIMEOUT`], with `description` in the message.
#[track_caller]
pub fn wait_for<T>(description: &str, poll: impl FnMut() -> Option<T>) -> T {
    match try_wait_for(poll) {
        Some(value) => value,
        None => panic!("timed out after {WAIT_TIMEOUT:?} waiting for {description}"),
    }
}

/// Calls `condition` until it returns true. It panics as [`wait_for`] does.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for(description, || condition().then_some(()));
}

/// Calls `poll` until it returns a value, or returns `None` after [`WAIT_TIMEOUT`].
pub(crate) fn try_wait_for<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        let value = poll();
        if value.is_some() || Instant::now() >= deadline {
            return value;
        }
        thread::sleep(POLL_INTERVAL);
    }
}
