//! The unit in which the log is indexed and read.

use std::ops::Range;

use r_engine::Span;

/// An extent takes no more blocks once it has this size. The index then has about 8,192 entries per
/// GiB, however small the blocks are.
const TARGET_EXTENT_BYTES: u64 = 128 << 10;

/// Consecutive blocks that are adjacent in one segment file.
#[derive(Clone)]
pub struct Extent {
    pub span: Span,
    /// The offsets of the blocks' frames in the file.
    pub offsets: Range<u64>,
}

impl Extent {
    pub fn size_bytes(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }
}

/// Adds the block with `span`, whose frame is at `offsets`, to the last of `extents` or to a new
/// one.
pub fn add_block(extents: &mut Vec<Extent>, span: &Span, offsets: Range<u64>) {
    match extents.last_mut() {
        Some(last)
            if last.size_bytes() < TARGET_EXTENT_BYTES
                && last.offsets.end == offsets.start
                && last.span.blocks.end == span.blocks.start =>
        {
            last.span.extend(span);
            last.offsets.end = offsets.end;
        }
        _ => extents.push(Extent {
            span: span.clone(),
            offsets,
        }),
    }
}
