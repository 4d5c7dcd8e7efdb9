//! The result for one bucket of a native request.

use super::section::{Operation, read_chunk};
use crate::reply::Reason;
use crate::varint::{read_varint, write_varint};

// These caps keep a result within 19 bytes, and the smallest block has 20. They also apply on
// receipt, so that sums of results cannot overflow.
const MAX_RESULT_AMOUNT: u64 = (1 << 56) - 1;
const MAX_RESULT_DURATION_MS: u64 = (1 << 35) - 1;

/// The result for one [`BucketBlock`](crate::BucketBlock). Durations are rounded up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockResult {
    /// Why the block was refused or not applied.
    pub reason: Option<Reason>,
    /// The bucket's used tokens after the request.
    pub used_tokens: u64,
    /// In a check or record, the time until all used tokens have expired.
    pub empty_after_ms: u64,
    /// In a check that is over the limit or locked out, the time until the cost fits.
    pub wait_ms: u64,
    /// In an amend, by how much the used tokens decreased.
    pub freed_tokens: u64,
}

impl BlockResult {
    #[inline]
    pub(super) fn write(&self, operation: Operation, out: &mut Vec<u8>) {
        out.push(Reason::encode(self.reason) as u8);
        write_varint(self.used_tokens.min(MAX_RESULT_AMOUNT), out);
        if operation == Operation::Amend {
            write_varint(self.freed_tokens.min(MAX_RESULT_AMOUNT), out);
        } else {
            write_varint(self.empty_after_ms.min(MAX_RESULT_DURATION_MS), out);
            write_varint(self.wait_ms.min(MAX_RESULT_DURATION_MS), out);
        }
    }

    #[inline(always)]
    fn read(operation: Operation, bytes: &mut &[u8]) -> Option<Self> {
        let [reason_code] = read_chunk(bytes)?;
        let mut result = Self {
            reason: Reason::decode(reason_code.into()),
            used_tokens: read_varint(bytes)?.min(MAX_RESULT_AMOUNT),
            ..Self::default()
        };
        if operation == Operation::Amend {
            result.freed_tokens = read_varint(bytes)?.min(MAX_RESULT_AMOUNT);
        } else {
            result.empty_after_ms = read_varint(bytes)?.min(MAX_RESULT_DURATION_MS);
            result.wait_ms = read_varint(bytes)?.min(MAX_RESULT_DURATION_MS);
        }
        Some(result)
    }
}

/// The encoded results of one request's blocks, which are decoded during iteration.
#[derive(Clone, Copy, Debug)]
pub struct BlockResults<'a> {
    operation: Operation,
    bytes: &'a [u8],
    count: u16,
}

impl<'a> BlockResults<'a> {
    /// Returns `None` unless `bytes` starts with `count` valid results.
    #[inline]
    pub(super) fn decode(operation: Operation, bytes: &'a [u8], count: u16) -> Option<Self> {
        let mut rest = bytes;
        for _ in 0..count {
            BlockResult::read(operation, &mut rest)?;
        }
        Some(Self {
            operation,
            bytes,
            count,
        })
    }

    /// Returns the number of results.
    #[inline]
    pub fn len(&self) -> usize {
        self.count.into()
    }

    /// Returns whether there are no results.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Decodes the results in the order of the request's blocks.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = BlockResult> + use<'a> {
        let Self {
            operation,
            mut bytes,
            count,
        } = *self;
        (0..count).map_while(move |_| BlockResult::read(operation, &mut bytes))
    }
}
