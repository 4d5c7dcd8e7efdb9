//! A set of the requests in one datagram.

/// The number of indexes that one word of a [`RequestSet`] covers.
const WORD_BITS: u8 = u32::BITS as u8;
const WORD_COUNT: usize = (u8::MAX / WORD_BITS) as usize + 1;

/// A bit set of request indexes.
#[derive(Clone, Copy, Default)]
pub struct RequestSet([u32; WORD_COUNT]);

impl RequestSet {
    pub const EMPTY: Self = Self([0; WORD_COUNT]);

    #[inline]
    pub fn insert(&mut self, request_index: u8) {
        let (word_index, bit) = Self::locate_bit(request_index);
        self.0[word_index] |= bit;
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0 == Self::EMPTY.0
    }

    /// Yields each word with its index.
    pub(super) fn iter_words(&self) -> impl Iterator<Item = (usize, u32)> {
        self.0.into_iter().enumerate()
    }

    /// Returns the index of the word that has `request_index`, and its bit in that word.
    #[inline]
    pub(super) fn locate_bit(request_index: u8) -> (usize, u32) {
        let word_index = usize::from(request_index / WORD_BITS);
        (word_index, 1 << (request_index % WORD_BITS))
    }
}
