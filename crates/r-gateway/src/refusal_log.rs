//! Logs the refusals of the JSON API.

use std::sync::LazyLock;
use std::time::Instant;

use r_client::names::redact_name;
use r_client::{RequestRef, Status};
use r_service::log_throttle::KeyedThrottle;
use tracing::warn;

/// The length to which a logged name is truncated.
const MAX_NAME_BYTES: usize = 200;

/// Static like the log that it protects.
static THROTTLE: LazyLock<KeyedThrottle> = LazyLock::new(KeyedThrottle::default);

/// Logs the refusing bucket with the longest retry delay, or else the first refusing guard. Does
/// nothing if `status` is a grant.
pub fn log_refusal(request: RequestRef, status: &Status) {
    let bucket_index = status.refusing_bucket();
    let guard_index = status.refusing_guard();
    let name = match (bucket_index, guard_index) {
        (Some(index), _) => request.buckets[index].name(),
        (None, Some(index)) => request.guards[index].tracker().name(),
        (None, None) => return,
    };
    let Some(skipped) = THROTTLE.try_acquire(name, Instant::now()) else {
        return;
    };

    let name = redact_name(name);
    let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
    let bucket = bucket_index.map(|index| &request.buckets[index]);
    let window = bucket
        .filter(|bucket| !bucket.is_lease())
        .map(|bucket| humantime::format_duration(bucket.window()));
    let reason = bucket_index.and_then(|index| status.buckets()[index].refused);
    let latency = guard_index.map(|index| status.guards()[index].latency);
    warn!(
        bucket = bucket.map(|_| name),
        guard = bucket.is_none().then_some(name),
        label = request.label,
        window = window.map(display),
        limit = bucket.map(|bucket| bucket.limit()),
        reason = reason.map(debug),
        latency_ms = latency.map(|latency| latency.as_millis() as u64),
        repeated = skipped.key,
        skipped = skipped.total,
        "refused"
    );
}
