//! The local wall clock.

use std::time::UNIX_EPOCH;

/// Returns the Unix time in milliseconds, or 0 if the clock is set before 1970.
pub fn get_unix_time_ms() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
