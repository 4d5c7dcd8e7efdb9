//! The summary by which a reader selects blocks without decoding them.

use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::time::{ClockOffset, LocalTime, Now, PeerTime};

/// A *slot* is the range of client timestamps that share their quotient by this.
pub const SLOT_MS: u64 = 2048;
/// 512 slots cover 17 minutes.
const SLOT_WORDS: usize = 8;

/// A summary of the operations in consecutive blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The numbers of the blocks.
    pub blocks: Range<u64>,
    /// When the last effect of any of the operations expires.
    pub expires_at: LocalTime,
    /// When the last of the operations was logged.
    pub(crate) logged_until: LocalTime,
    /// The earliest of the operations' timestamps, if `end_timestamp_ms` is not 0.
    start_timestamp_ms: u64,
    /// An exclusive upper bound of the operations' timestamps.
    pub(crate) end_timestamp_ms: u64,
    /// A bit for each slot that has an operation, modulo the number of bits. The range is not enough,
    /// because during a repair a block has both old and new operations.
    slots: [u64; SLOT_WORDS],
}

impl Span {
    /// The size of an encoded span.
    pub const BYTES: usize = (6 + SLOT_WORDS) * size_of::<u64>();

    /// Returns a span that is valid for `blocks` whatever they contained.
    pub fn for_unknown(blocks: Range<u64>, now: Now) -> Self {
        Self {
            blocks,
            expires_at: LocalTime::MAX,
            logged_until: now.monotonic,
            start_timestamp_ms: 0,
            end_timestamp_ms: u64::MAX,
            slots: [u64::MAX; SLOT_WORDS],
        }
    }

    /// Extends this span to the end of `later`.
    pub fn extend(&mut self, later: &Self) {
        self.blocks.end = self.blocks.end.max(later.blocks.end);
        self.expires_at = self.expires_at.max(later.expires_at);
        self.logged_until = self.logged_until.max(later.logged_until);
        if later.end_timestamp_ms > 0 {
            self.add_timestamps(later.start_timestamp_ms..later.end_timestamp_ms);
        }
        for (word, later_word) in self.slots.iter_mut().zip(later.slots) {
            *word |= later_word;
        }
    }

    #[inline]
    pub(super) fn add_operation(
        &mut self,
        timestamp_ms: u64,
        logged_at: LocalTime,
        expires_at: LocalTime,
    ) {
        self.expires_at = self.expires_at.max(expires_at);
        self.logged_until = self.logged_until.max(logged_at);
        self.add_timestamps(timestamp_ms..timestamp_ms.saturating_add(1));
        let (word_index, mask) = locate_slot(timestamp_ms / SLOT_MS);
        self.slots[word_index] |= mask;
    }

    #[inline]
    fn add_timestamps(&mut self, range_ms: Range<u64>) {
        if self.end_timestamp_ms == 0 || range_ms.start < self.start_timestamp_ms {
            self.start_timestamp_ms = range_ms.start;
        }
        self.end_timestamp_ms = self.end_timestamp_ms.max(range_ms.end);
    }

    /// Returns `false` if no operation has a timestamp in `slot`.
    pub(super) fn may_have_slot(&self, slot: u64) -> bool {
        let (word_index, mask) = locate_slot(slot);
        self.slots[word_index] & mask != 0
            && slot >= self.start_timestamp_ms / SLOT_MS
            && slot * SLOT_MS < self.end_timestamp_ms
    }

    /// Encodes the span, with times on this node's clock.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        self.encode(&mut &mut bytes[..]);
        bytes
    }

    /// Decodes a span, and converts the writer's times with `offset`.
    pub fn from_bytes(bytes: &[u8; Self::BYTES], offset: ClockOffset) -> Self {
        Self::decode(&mut &bytes[..], offset)
    }

    pub(super) fn encode(&self, out: &mut impl BufMut) {
        out.put_u64_le(self.blocks.start);
        out.put_u64_le(self.blocks.end);
        out.put_u64_le(self.expires_at.as_micros());
        out.put_u64_le(self.logged_until.as_micros());
        out.put_u64_le(self.start_timestamp_ms);
        out.put_u64_le(self.end_timestamp_ms);
        for word in self.slots {
            out.put_u64_le(word);
        }
    }

    /// Reads [`BYTES`](Self::BYTES) bytes, and converts the writer's times with `offset`.
    pub(super) fn decode(bytes: &mut &[u8], offset: ClockOffset) -> Self {
        Self {
            blocks: bytes.get_u64_le()..bytes.get_u64_le(),
            expires_at: offset.to_bounded_local(PeerTime::from_micros(bytes.get_u64_le())),
            logged_until: offset.to_bounded_local(PeerTime::from_micros(bytes.get_u64_le())),
            start_timestamp_ms: bytes.get_u64_le(),
            end_timestamp_ms: bytes.get_u64_le(),
            slots: std::array::from_fn(|_| bytes.get_u64_le()),
        }
    }
}

#[inline]
fn locate_slot(slot: u64) -> (usize, u64) {
    let word_index = slot / u64::from(u64::BITS) % SLOT_WORDS as u64;
    (word_index as usize, 1 << (slot % u64::from(u64::BITS)))
}
