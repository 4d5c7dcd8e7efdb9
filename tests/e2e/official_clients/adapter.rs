//! The interface through which the scenarios drive each client library.

use std::time::Duration;

use r_harness::Fleet;
use tokio::runtime::{Builder, Runtime};

// The settings of the latency tracker that all adapters use. Its sample TTL is one hour.
pub const TRACKER_NAME: &str = "database";
pub const MAX_SAMPLES: u32 = 10;
pub const MIN_SAMPLES: u32 = 3;

/// The threshold of the guard on that tracker.
pub const GUARD_THRESHOLD: Duration = Duration::from_millis(100);

/// A client library behind a blocking interface. Each method panics if it gets no decision.
pub trait ClientAdapter {
    /// Builds a client of `fleet`.
    fn connect(fleet: &Fleet) -> Self
    where
        Self: Sized;

    /// Requests one token from a bucket of `limit` per hour, and returns whether it was granted.
    fn check_bucket(&mut self, name: &str, limit: u32) -> bool;

    /// Checks the guard, and returns whether it passed.
    fn check_guard(&mut self) -> bool;

    /// Sends one latency sample to the tracker.
    fn report_latency(&mut self, latency: Duration);
}

/// Creates the runtime on which an adapter blocks on its async client.
pub fn create_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}
