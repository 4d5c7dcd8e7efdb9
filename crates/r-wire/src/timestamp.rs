//! The conventions by which header timestamps coordinate a client with a *cold* server: one that
//! may lack counts that other servers have, and so decides a request only if it is retransmitted.
//!
//! Other servers and clients see ordinary timestamps. `proto-spec/delivery.md` has the rules.

/// The timestamp of a cold server's replies. The official clients do not check a reply's timestamp,
/// and this is the largest integer that JavaScript reads exactly.
pub const COLD_REPLY_TIMESTAMP_MS: u64 = (1 << 53) - 1;

/// A completion retransmission is stamped this much earlier than its original. A cold server cannot
/// otherwise distinguish it from a replay, and would charge a request that another server refused.
pub const COMPLETION_BACKDATE_MS: u64 = 1;

/// The default policy replays after a third of its horizon, and one with growing rounds and one
/// replay after a quarter. A fifth leaves a margin for jitter.
const REPLAY_DELAY_DIVISOR: u32 = 5;

/// Returns how long after its original a duplicate must be sent for a cold server to decide it. An
/// earlier one is a network duplicate, or completes a request that another server has decided.
#[inline]
pub fn compute_min_replay_delay_ms(dedup_ttl_ms: u32) -> u64 {
    dedup_ttl_ms.div_ceil(REPLAY_DELAY_DIVISOR).into()
}
