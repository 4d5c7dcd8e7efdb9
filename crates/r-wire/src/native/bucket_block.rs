//! The block that names one bucket in a native request, whatever its operation.

use super::section::read_chunk;
use crate::id::BucketId;
use crate::varint::{read_varint, write_varint};

const KIND_MASK: u8 = 3;
const LOCKOUT_FLAG: u8 = 4;
const REFUNDED_FLAG: u8 = 8;

/// How a bucket's tokens expire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::FromRepr)]
#[repr(u8)]
pub enum BucketKind {
    /// Each token expires one window after its grant.
    #[default]
    Sliding = 0,
    /// The bucket is one calendar period, and the window is the time until that ends. All tokens
    /// expire together, shortly afterwards. Its refunds and resets must be native too, since an
    /// [`Amendment`](crate::Amendment) has no kind.
    Period = 1,
    /// Each grant is a lease, and the window is its time to live.
    Lease = 2,
}

/// A second bucket, which blocks its owner for a time from the owner's first refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lockout {
    /// The bucket that holds a token during the lockout.
    pub id: BucketId,
    /// How long a lockout lasts.
    pub duration_ms: u64,
}

/// One bucket of a native request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BucketBlock {
    /// The bucket.
    pub id: BucketId,
    /// How its tokens expire.
    pub kind: BucketKind,
    /// See [`BucketKind`].
    pub window_ms: u64,
    /// The maximum number of used tokens. Only a check enforces it.
    pub limit: u64,
    /// The cost in a check or record; the total refund, the real usage or the credit in an amend.
    pub tokens: u64,
    /// In a record with an ID, how many of `tokens` have been refunded.
    pub refunded_tokens: u64,
    /// In a check, the bucket's lockout.
    pub lockout: Option<Lockout>,
}

impl BucketBlock {
    /// The largest limit or cost. A JavaScript number represents every integer up to it exactly.
    pub const MAX_AMOUNT: u64 = 1 << 53;
    /// The longest window or lockout: a leap year, plus 2 hours for changes of its UTC offset.
    pub const MAX_WINDOW_MS: u64 = (366 * 24 + 2) * 3_600_000;

    /// Creates the block of a sliding window with no lockout.
    #[inline]
    pub const fn new(id: BucketId, window_ms: u64, limit: u64, tokens: u64) -> Self {
        Self {
            id,
            kind: BucketKind::Sliding,
            window_ms,
            limit,
            tokens,
            refunded_tokens: 0,
            lockout: None,
        }
    }

    #[inline]
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let has_refund = self.refunded_tokens > 0;
        out.extend_from_slice(&self.id.0);
        out.push(
            self.kind as u8
                | (u8::from(self.lockout.is_some()) * LOCKOUT_FLAG)
                | (u8::from(has_refund) * REFUNDED_FLAG),
        );
        write_varint(self.window_ms, out);
        write_varint(self.limit, out);
        write_varint(self.tokens, out);
        if let Some(lockout) = self.lockout {
            out.extend_from_slice(&lockout.id.0);
            write_varint(lockout.duration_ms, out);
        }
        if has_refund {
            write_varint(self.refunded_tokens, out);
        }
    }

    /// Removes one block from the front of `bytes`. Returns `None` if it is incomplete, or has an
    /// unknown kind or flag.
    #[inline(always)]
    fn read(bytes: &mut &[u8]) -> Option<Self> {
        let id = BucketId(read_chunk(bytes)?);
        let [flags] = read_chunk(bytes)?;
        if flags & !(KIND_MASK | LOCKOUT_FLAG | REFUNDED_FLAG) != 0 {
            return None;
        }

        let mut block = Self {
            id,
            kind: BucketKind::from_repr(flags & KIND_MASK)?,
            window_ms: read_varint(bytes)?,
            limit: read_varint(bytes)?,
            tokens: read_varint(bytes)?,
            refunded_tokens: 0,
            lockout: None,
        };
        if flags & LOCKOUT_FLAG != 0 {
            block.lockout = Some(Lockout {
                id: BucketId(read_chunk(bytes)?),
                duration_ms: read_varint(bytes)?,
            });
        }
        if flags & REFUNDED_FLAG != 0 {
            block.refunded_tokens = read_varint(bytes)?;
        }
        Some(block)
    }
}

/// The encoded blocks of one request, which are decoded during iteration.
#[derive(Clone, Copy, Debug)]
pub struct BucketBlocks<'a> {
    bytes: &'a [u8],
    count: u16,
}

impl<'a> BucketBlocks<'a> {
    /// `bytes` should start with `count` blocks, which [`is_valid`](Self::is_valid) checks.
    #[inline]
    pub(super) fn new(bytes: &'a [u8], count: u16) -> Self {
        Self { bytes, count }
    }

    #[inline]
    pub(super) fn is_valid(&self) -> bool {
        self.iter().count() == self.len()
    }

    /// Returns the number of blocks.
    #[inline]
    pub fn len(&self) -> usize {
        self.count.into()
    }

    /// Returns whether there are no blocks.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Decodes the blocks in wire order, up to the first invalid one.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = BucketBlock> + use<'a> {
        BlockDecoder(*self)
    }
}

/// Iterates over the remaining blocks. Unlike an adapter's `next`, this one is always inlined.
struct BlockDecoder<'a>(BucketBlocks<'a>);

impl Iterator for BlockDecoder<'_> {
    type Item = BucketBlock;

    #[inline(always)]
    fn next(&mut self) -> Option<BucketBlock> {
        self.0.count = self.0.count.checked_sub(1)?;
        BucketBlock::read(&mut self.0.bytes)
    }
}
