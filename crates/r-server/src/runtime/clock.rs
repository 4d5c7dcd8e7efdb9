//! Reads the system's clocks for `r_engine` and `r_fleet`, which take the time as an argument.

use std::time::{Duration, SystemTime};

use r_engine::{LocalTime, Now};

/// Reads the monotonic clock and the wall clock.
#[inline]
pub fn now() -> Now {
    read_clocks().0
}

/// Returns [`now`], and the same reading of the wall clock at its full resolution.
#[inline]
pub fn read_clocks() -> (Now, Duration) {
    let since_epoch = read_wall_clock();
    let now = Now::new(r_sys::time_since_boot(), since_epoch.as_millis() as u64);
    (now, since_epoch)
}

/// Returns the monotonic part of [`now`].
#[inline]
pub fn monotonic_now() -> LocalTime {
    Now::new(r_sys::time_since_boot(), 0).monotonic
}

/// Returns the wall clock's time since the Unix epoch.
#[inline]
fn read_wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
