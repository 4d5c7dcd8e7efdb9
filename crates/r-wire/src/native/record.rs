//! The native operation `record`, which charges buckets even past their limits.

use super::bucket_block::{BucketBlock, BucketBlocks};
use super::section::{Operation, SectionHeader, read_chunk};
use crate::id::RequestId;
use crate::varint::{read_varint, write_varint};

const ID_FLAG: u8 = 1;
const ORIGINAL_INDEX_FLAG: u8 = 2;

/// The fields of a [`Record`] that apply to all of its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordHeader {
    /// With an ID, the charge counts once even if it is sent again in another datagram, and an
    /// amendment can refer to it as to a grant. Without one, only retransmissions count once.
    pub id: Option<RequestId>,
    /// How long ago the tokens were used. They expire this much earlier than a window from now.
    pub age_ms: u64,
    /// Set if `id` belongs to a non-refundable request for the same tokens that got no reply: that
    /// request's index in its datagram. A server that charged it does not charge the record too.
    pub original_index: Option<u8>,
}

impl RecordHeader {
    /// Returns the request ID of the datagram that may have charged the same tokens.
    pub fn get_original_datagram_id(&self) -> Option<RequestId> {
        Some(self.id?.with_index(self.original_index?))
    }
}

/// A decoded `record` request.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// The ID and age.
    pub header: RecordHeader,
    /// The charges, in wire order. Each is applied independently.
    pub blocks: BucketBlocks<'a>,
}

impl<'a> Record<'a> {
    /// Appends a section to `out`.
    #[inline]
    pub fn encode(header: &RecordHeader, blocks: &[BucketBlock], out: &mut Vec<u8>) {
        let flags = (u8::from(header.id.is_some()) * ID_FLAG)
            | (u8::from(header.original_index.is_some()) * ORIGINAL_INDEX_FLAG);
        SectionHeader::new(Operation::Record, flags, blocks.len()).encode(out, |out| {
            write_varint(header.age_ms, out);
            if let Some(id) = header.id {
                out.extend_from_slice(&id.0);
            }
            out.extend(header.original_index);
            for block in blocks {
                block.write(out);
            }
        });
    }

    #[inline]
    pub(super) fn decode(section: SectionHeader, mut body: &'a [u8]) -> Option<Self> {
        if section.flags & !(ID_FLAG | ORIGINAL_INDEX_FLAG) != 0 {
            return None;
        }

        let mut header = RecordHeader {
            age_ms: read_varint(&mut body)?,
            ..RecordHeader::default()
        };
        if section.flags & ID_FLAG != 0 {
            header.id = Some(RequestId(read_chunk(&mut body)?));
        }
        if section.flags & ORIGINAL_INDEX_FLAG != 0 {
            header.original_index = Some(*body.split_off_first()?);
        }
        let blocks = BucketBlocks::new(body, section.block_count);
        Some(Self { header, blocks })
    }
}
