//! Zero-copy access to the fixed-size records (blocks) in a PDU's body.

use std::marker::PhantomData;

use crate::dialect::Dialect;
use crate::pdu::Malformed;

/// The parameters that determine a block's size and field offsets.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub dialect: Dialect,
    /// Whether resource results carry the details extension.
    pub has_details: bool,
}

impl Layout {
    /// The blocks of native PDUs are the same in every dialect, so the choice is arbitrary.
    pub(crate) const NATIVE: Self = Self {
        dialect: Dialect::B,
        has_details: false,
    };
}

impl From<Dialect> for Layout {
    fn from(dialect: Dialect) -> Self {
        Self {
            dialect,
            has_details: false,
        }
    }
}

/// A fixed-size record in a PDU. Only this crate can implement the trait.
pub trait Block: Sized {
    /// The encoded size in bytes.
    #[doc(hidden)]
    fn size(layout: Layout) -> usize;

    /// Decodes one block. `bytes` must be exactly `size(layout)` long.
    #[doc(hidden)]
    fn read(bytes: &[u8], layout: Layout) -> Self;
}

/// An array of encoded blocks that borrows from the datagram and decodes them during iteration.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a, T> {
    bytes: &'a [u8],
    count: u16,
    layout: Layout,
    block_type: PhantomData<T>,
}

impl<'a, T: Block> Blocks<'a, T> {
    /// Splits `count` blocks off the front of `body`, and advances `body` past them.
    #[inline]
    pub(crate) fn split_from(
        body: &mut &'a [u8],
        count: u16,
        layout: Layout,
    ) -> Result<Self, Malformed> {
        let bytes = body
            .split_off(..usize::from(count) * T::size(layout))
            .ok_or(Malformed)?;

        Ok(Self {
            bytes,
            count,
            layout,
            block_type: PhantomData,
        })
    }

    /// Sets [`Layout::has_details`], which is known only once the TLVs after the blocks are
    /// decoded.
    pub(crate) fn with_details(mut self, has_details: bool) -> Self {
        self.layout.has_details = has_details;
        self
    }

    /// Decodes the blocks in wire order.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = T> + Clone + use<'a, T> {
        let Self { bytes, layout, .. } = *self;
        let size = T::size(layout);
        (0..self.len()).map(
            #[inline(always)]
            move |index| T::read(&bytes[index * size..][..size], layout),
        )
    }

    /// The number of blocks.
    pub fn len(&self) -> usize {
        self.count.into()
    }

    /// Whether there are no blocks.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }
}
