//! Keys, resources and a client policy for tests.

use std::time::Duration;

use r_client::Policy;
use r_wire::{ApiKey, AuthMethod, BucketId, Dialect, KeyFormat, Quotas, Resource};

use crate::wait::WAIT_TIMEOUT;

/// A `Policy::unit` that a loaded machine does not exceed. Three units fit in a key's dedup TTL.
pub const POLICY_UNIT: Duration = Duration::from_millis(650);

/// A window that is longer than any test.
pub const HOUR: Duration = Duration::from_hours(1);

/// Returns the default delivery policy, with timeouts that are long enough for a loaded machine.
pub fn create_relaxed_policy() -> Policy {
    Policy {
        unit: POLICY_UNIT,
        max_queue_time: WAIT_TIMEOUT,
        ..Policy::default()
    }
}

/// Generates an AES key with the default quotas, in the format that the official clients accept.
pub fn generate_key() -> ApiKey {
    generate_key_with(AuthMethod::Aes, KeyFormat::V1)
}

/// Generates a key with the default quotas.
pub fn generate_key_with(auth: AuthMethod, format: KeyFormat) -> ApiKey {
    ApiKey::generate(auth, format, Quotas::default()).unwrap()
}

/// Returns a resource that charges one token to the bucket `name`, with the bucket ID that clients
/// of dialects A and B derive.
pub fn create_resource(name: &str, limit: u32, window: Duration) -> Resource {
    let window_ms = window.as_millis().try_into().unwrap();
    Resource {
        id: BucketId::canonical(Dialect::B, name.as_bytes(), window_ms, limit),
        window: window_ms,
        limit,
        tokens: 1,
    }
}
