//! The key and the stored form of one request in the dedup cache.

use super::replies::ReplyHandle;
use crate::time::LocalTime;

/// An entry's expiry time is rounded up to a tick of this length, about a quarter of a second.
pub const EXPIRY_TICK_US: u64 = 1 << 18;

const FLAG_BITS: u32 = 2;
/// The datagram is in the operation log.
const LOGGED_FLAG: u16 = 1;
const MASK_FLAG: u16 = 2;

/// Identifies one request of one tenant.
#[derive(Clone, Copy)]
pub struct DedupKey {
    pub(super) tenant_index: u16,
    /// The request's fingerprint times the cache's secret multiplier.
    pub(super) hash: u64,
}

impl DedupKey {
    /// Returns the key of this datagram's mask entry for `word_index`. Only the lowest bits of the
    /// hash differ, so it has the same shard and index line.
    pub(super) fn to_mask_key(self, word_index: usize) -> Self {
        Self {
            hash: self.hash ^ (word_index as u64 + 1),
            ..self
        }
    }
}

/// The record that a datagram has been processed, or one of its *mask entries*.
///
/// A logged datagram in which some requests charged nothing also has a mask entry for each non-zero
/// word of their [`RequestSet`](super::RequestSet). It expires and is evicted with the datagram's.
#[derive(Clone, Copy)]
pub struct DedupEntry {
    pub(super) hash: u64,
    /// A [`ReplyHandle`], or the word of a mask entry.
    pub(super) value: u32,
    pub(super) tenant_index: u16,
    /// The expiry tick above [`FLAG_BITS`] bits of flags. It can be 35 minutes ahead, and an entry
    /// lives for at most 30: twice the largest clock tolerance, plus the largest dedup TTL.
    packed: u16,
}

const _: () = assert!(size_of::<DedupEntry>() == 16);

impl DedupEntry {
    #[inline]
    pub fn new(key: DedupKey, reply: ReplyHandle, expires_at: LocalTime) -> Self {
        let expiry_tick = expires_at.as_micros().div_ceil(EXPIRY_TICK_US) as u16;
        Self {
            hash: key.hash,
            value: reply.0,
            tenant_index: key.tenant_index,
            packed: expiry_tick << FLAG_BITS,
        }
    }

    /// Returns this datagram's mask entry with `word` at `word_index`.
    pub(super) fn to_mask_entry(self, word_index: usize, word: u32) -> Self {
        let key = DedupKey {
            tenant_index: self.tenant_index,
            hash: self.hash,
        };
        Self {
            hash: key.to_mask_key(word_index).hash,
            value: word,
            packed: self.packed | MASK_FLAG,
            ..self
        }
    }

    /// Returns the number of ticks from the start of the current tick until the entry expires. It
    /// is 0 or negative for an expired entry.
    pub fn remaining_ticks(&self, now: LocalTime) -> i16 {
        let current_tick = (now.as_micros() / EXPIRY_TICK_US) as u16;
        let difference = self.packed.wrapping_sub(current_tick << FLAG_BITS);
        difference.cast_signed() >> FLAG_BITS
    }

    pub(super) fn is_mask(&self) -> bool {
        self.packed & MASK_FLAG != 0
    }

    pub(super) fn is_logged(&self) -> bool {
        self.packed & LOGGED_FLAG != 0
    }

    #[inline]
    pub(super) fn mark_logged(&mut self) {
        self.packed |= LOGGED_FLAG;
    }

    pub fn is_live(&self, now: LocalTime) -> bool {
        self.remaining_ticks(now) > 0
    }
}

/// Rounds `time` down to the start of its tick.
pub fn round_down_to_tick(time: LocalTime) -> LocalTime {
    time - time.as_micros() % EXPIRY_TICK_US
}
