//! The native operation `check`: an admission request.

use super::bucket_block::{BucketBlock, BucketBlocks};
use super::section::{Operation, SectionHeader, read_chunk};
use crate::block::{Blocks, Layout};
use crate::request::Guard;
use crate::varint::{read_varint, write_varint};

const REFUNDABLE_FLAG: u8 = 1;
const LABEL_FLAG: u8 = 2;
const GUARDS_FLAG: u8 = 4;

/// A decoded `check` request. Like a published [`Request`](crate::Request), it is granted only if
/// every guard passes and the cost fits in every bucket, and otherwise charges nothing.
#[derive(Clone, Copy, Debug)]
pub struct Check<'a> {
    /// Whether the grant can be refunded or settled.
    pub is_refundable: bool,
    /// The metrics label, which is not necessarily UTF-8.
    pub label: Option<&'a [u8]>,
    /// The guards, in wire order.
    pub guards: Blocks<'a, Guard>,
    /// The buckets, in wire order.
    pub blocks: BucketBlocks<'a>,
}

impl<'a> Check<'a> {
    /// Appends a section to `out`. It needs at least one guard or block.
    #[inline]
    pub fn encode(
        is_refundable: bool,
        label: Option<&[u8]>,
        guards: &[Guard],
        blocks: &[BucketBlock],
        out: &mut Vec<u8>,
    ) {
        let flags = (u8::from(is_refundable) * REFUNDABLE_FLAG)
            | (u8::from(label.is_some()) * LABEL_FLAG)
            | (u8::from(!guards.is_empty()) * GUARDS_FLAG);
        SectionHeader::new(Operation::Check, flags, blocks.len()).encode(out, |out| {
            if let Some(label) = label {
                write_varint(label.len() as u64, out);
                out.extend_from_slice(label);
            }
            if !guards.is_empty() {
                // So many guards exceed the size of a datagram, which the sender checks.
                out.push(guards.len().try_into().unwrap_or(u8::MAX));
                for guard in guards {
                    guard.write(Layout::NATIVE.dialect, out);
                }
            }
            for block in blocks {
                block.write(out);
            }
        });
    }

    #[inline(always)]
    pub(super) fn decode(section: SectionHeader, mut body: &'a [u8]) -> Option<Self> {
        let flags = section.flags;
        if flags & !(REFUNDABLE_FLAG | LABEL_FLAG | GUARDS_FLAG) != 0 {
            return None;
        }

        let mut label = None;
        if flags & LABEL_FLAG != 0 {
            let length: usize = read_varint(&mut body)?.try_into().ok()?;
            label = Some(body.split_off(..length)?);
        }
        let mut guard_count = 0;
        if flags & GUARDS_FLAG != 0 {
            [guard_count] = read_chunk(&mut body)?;
        }
        if guard_count == 0 && section.block_count == 0 {
            return None;
        }

        Some(Self {
            is_refundable: flags & REFUNDABLE_FLAG != 0,
            label,
            guards: Blocks::split_from(&mut body, guard_count.into(), Layout::NATIVE).ok()?,
            blocks: BucketBlocks::new(body, section.block_count),
        })
    }
}
