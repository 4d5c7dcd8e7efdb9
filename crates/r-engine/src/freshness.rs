//! Which timestamps are accepted, and how long their dedup entries must live.
//!
//! The two rules together prevent replays: a dedup entry expires only after every duplicate of its
//! request would be rejected for its timestamp.

use crate::engine::Engine;
use crate::settings::compute_max_operation_age_us;
use crate::tenant::Tenant;
use crate::time::{LocalTime, Now};

/// No clock epoch rejects a timestamp that is at most this far behind the wall clock.
const ALWAYS_FRESH_MS: u64 = 1000;

impl Engine {
    /// Returns whether a datagram with `timestamp_ms` may be accepted: it is within the clock
    /// tolerance, and no earlier wall clock setting has let its dedup entry expire.
    #[inline]
    pub(crate) fn is_fresh(&self, timestamp_ms: u64, now: Now) -> bool {
        let min_exempt_timestamp_ms = now.unix_ms.saturating_sub(ALWAYS_FRESH_MS);
        timestamp_ms.abs_diff(now.unix_ms) <= self.clock_tolerance_ms
            && !self
                .epochs
                .may_have_expired(timestamp_ms, min_exempt_timestamp_ms, now.monotonic)
    }

    /// Returns whether the dedup cache would still have an entry for an operation, if this node had
    /// applied it. This can be stricter than [`is_fresh`](Self::is_fresh), because the log
    /// identifies older operations.
    pub(crate) fn can_deduplicate(
        &self,
        timestamp_ms: u64,
        applied_at: LocalTime,
        now: Now,
    ) -> bool {
        let min_exempt_timestamp_ms = now.unix_ms + 2 * self.clock_tolerance_ms;
        self.is_fresh(timestamp_ms, now)
            && now.monotonic < applied_at + self.max_operation_age_us()
            && !self
                .epochs
                .may_have_expired(timestamp_ms, min_exempt_timestamp_ms, now.monotonic)
    }

    /// Returns the age at which an operation can no longer be deduplicated.
    pub(crate) fn max_operation_age_us(&self) -> u64 {
        compute_max_operation_age_us(self.clock_tolerance_ms)
    }

    /// Returns when the dedup entry of an operation from a peer or from the log may expire.
    pub(crate) fn accept_operation(
        &self,
        tenant: &Tenant,
        timestamp_ms: u64,
        applied_at: LocalTime,
        now: Now,
    ) -> LocalTime {
        if self.can_deduplicate(timestamp_ms, applied_at, now) {
            self.accept_timestamp(tenant, timestamp_ms, now)
        } else {
            // The timestamp may only appear stale, because this node's wall clock is wrong.
            applied_at + 2 * self.max_operation_age_us()
        }
    }

    /// Records a [fresh](Self::is_fresh) timestamp in the current clock epoch, and returns
    /// when its dedup entry may expire: when even a duplicate whose timestamp is a whole dedup TTL
    /// later will be stale.
    ///
    /// The result is on the monotonic clock, so a wall clock step neither shortens nor extends the
    /// entry's lifetime.
    #[inline]
    pub(crate) fn accept_timestamp(
        &self,
        tenant: &Tenant,
        timestamp_ms: u64,
        now: Now,
    ) -> LocalTime {
        self.epochs.record_timestamp(timestamp_ms, now);

        let fresh_for_ms = timestamp_ms + self.clock_tolerance_ms + 1 - now.unix_ms;
        now.monotonic + (fresh_for_ms + u64::from(tenant.duplicate_margin_ms())) * 1000
    }
}
