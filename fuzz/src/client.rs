//! Clients and runtimes for the targets that make asynchronous calls.

use std::time::Duration;

use r_client::testing::TestFleet;
use r_client::{ApiKey, Client, Policy};

use crate::messages::TestKey;

/// Runs `future` on a new runtime, so that no task of one input survives into the next.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(future)
}

/// Returns a policy with the longest timeouts that `key` allows, because a fuzzer process may get
/// little CPU time.
pub fn build_long_timeout_policy(key: &ApiKey) -> Policy {
    Policy {
        unit: Duration::from_millis((key.quotas().dedup_ttl_ms / 3).into()),
        max_queue_time: Duration::from_mins(10),
        ..Policy::default()
    }
}

/// Creates a client of a new in-process fleet.
pub fn create_client() -> Client {
    let key = TestKey::A.to_api_key();
    let policy = build_long_timeout_policy(&key);
    TestFleet::with_key(key).client_with(|builder| builder.policy(policy))
}
