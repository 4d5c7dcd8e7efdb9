//! Step 2 of the packet path: reply to a duplicate from the dedup cache.

use std::ops::ControlFlow;

use parking_lot::MutexGuard;

use super::open::OpenedDatagram;
use crate::dedup::{DedupEntry, DedupResult, DedupShard, RequestSet};
use crate::engine::Engine;
use crate::outcome::Outcome;
use crate::time::{LocalTime, Now};

/// Looks up `datagram` in the dedup cache.
///
/// Returns `Continue` if it is new and must be decided. Otherwise returns `Break` with its outcome,
/// after appending the cached reply to `out` if there is one to send.
///
/// If the worker `has_backlog`, a duplicate that arrived before the original was decided gets no
/// reply. It was sent because the worker was late and not because a reply was lost, and replying
/// twice to every late request would double the load.
#[inline]
pub fn deduplicate_datagram<'e>(
    engine: &'e Engine,
    datagram: &OpenedDatagram<'_, '_>,
    now: Now,
    has_backlog: bool,
    out: &mut Vec<u8>,
) -> ControlFlow<Outcome, VacantDedupEntry<'e>> {
    let dedup_key = datagram.dedup_key;
    let timestamp_ms = datagram.header.timestamp_ms;
    let expires_at = engine.accept_timestamp(&datagram.key.tenant, timestamp_ms, now);

    let shard = engine.dedup.lock_shard(dedup_key);
    match shard.look_up(dedup_key, expires_at) {
        DedupResult::New => ControlFlow::Continue(VacantDedupEntry { shard, expires_at }),
        DedupResult::Evicted => ControlFlow::Break(Outcome::Evicted),
        DedupResult::Duplicate(_) if datagram.is_reply_withheld(now.monotonic) => {
            ControlFlow::Break(Outcome::DuplicateDropped)
        }
        DedupResult::Duplicate(reply) => {
            let max_expires_at = if has_backlog {
                datagram.arrived_at + get_reply_ttl_us(datagram)
            } else {
                LocalTime::MAX
            };
            let expiry_range = now.monotonic + 1..=max_expires_at;
            let start = out.len();
            engine.dedup.copy_reply(dedup_key, reply, expiry_range, out);

            // To prevent amplification, a small datagram that reuses a request ID must not receive
            // a larger reply.
            if (1..=datagram.pdu.len()).contains(&(out.len() - start)) {
                ControlFlow::Break(Outcome::DuplicateReplied)
            } else {
                out.truncate(start);
                ControlFlow::Break(Outcome::DuplicateDropped)
            }
        }
    }
}

/// The future dedup entry of a new datagram. It keeps the dedup shard locked while the datagram is
/// decided, so that a duplicate on another worker waits for the reply.
pub struct VacantDedupEntry<'e> {
    shard: MutexGuard<'e, DedupShard>,
    expires_at: LocalTime,
}

impl VacantDedupEntry<'_> {
    /// Caches `reply` for the dedup TTL that `datagram` requests, inserts the entry and unlocks the
    /// shard. `uncharged_requests` is as for [`DedupShard::insert`].
    #[inline]
    pub fn insert(
        mut self,
        engine: &Engine,
        worker_index: usize,
        datagram: &OpenedDatagram<'_, '_>,
        uncharged_requests: Option<&RequestSet>,
        reply: &[u8],
        now: Now,
    ) {
        let now = now.monotonic;
        let reply_expires_at = now + get_reply_ttl_us(datagram);

        let key = datagram.dedup_key;
        let handle = engine
            .dedup
            .cache_reply(worker_index, key, reply, now, reply_expires_at);
        let entry = DedupEntry::new(key, handle, self.expires_at);
        self.shard.insert(entry, uncharged_requests, now);
    }
}

/// Returns the dedup TTL that `datagram` requests, capped at its key's quota.
#[inline]
fn get_reply_ttl_us(datagram: &OpenedDatagram<'_, '_>) -> u64 {
    let requested_ttl_ms = datagram.message.dedup_ttl_ms();
    u64::from(requested_ttl_ms.min(datagram.key.quotas.dedup_ttl_ms)) * 1000
}
