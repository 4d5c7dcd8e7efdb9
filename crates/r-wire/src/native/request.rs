//! The native PDU.
//!
//! It is framed as a published request that has no guards and no resources, with one TLV for each
//! native request. A server without the extension therefore charges nothing, and can still pass the
//! PDU from one peer to another.

use super::amend::Amend;
use super::bucket_block::BucketBlocks;
use super::check::Check;
use super::record::Record;
use super::section::{Operation, SECTION_TYPE, SectionHeader, iter_sections};
use crate::amendment::Amendment;
use crate::pdu::{Malformed, PDU_HEADER_BYTES, PduHeader, pdu_type};
use crate::tlv::{TLV_HEADER_BYTES, Tlvs, append_padding};

/// The operation code of a section that only keeps the indexes of those after it.
const PLACEHOLDER_CODE: u8 = 0;

/// A decoded native PDU: requests that share a datagram and are decided independently, in order.
/// The request at index `i` has the ID [`RequestId::with_index(i)`](crate::RequestId::with_index).
#[derive(Clone, Copy, Debug)]
pub struct NativeBatch<'a> {
    /// How long the server should answer duplicates with the original reply.
    pub dedup_ttl_ms: u32,
    tlvs: &'a [u8],
}

/// One request of a [`NativeBatch`].
#[derive(Clone, Copy, Debug)]
pub enum NativeRequest<'a> {
    /// Requests an admission decision.
    Check(Check<'a>),
    /// Charges buckets even past their limits.
    Record(Record<'a>),
    /// Changes what earlier requests charged.
    Amend(Amend<'a>),
    /// A request with an unknown operation or flag, or one that is too short for its blocks.
    Unsupported,
}

impl<'a> NativeRequest<'a> {
    /// Decodes a section that [`NativeBatch::iter_sections`] has yielded, or that an operation's
    /// `encode` has written.
    #[inline]
    pub fn decode(section: &'a [u8]) -> Self {
        let request = Self::decode_lazily(section);
        match request.get_blocks() {
            Some((_, blocks)) if blocks.is_valid() => request,
            _ => Self::Unsupported,
        }
    }

    /// Like [`decode`](Self::decode), but does not validate the blocks. If [`BucketBlocks::iter`]
    /// yields fewer than [`BucketBlocks::len`], the caller must treat the request as unsupported.
    #[inline(always)]
    pub fn decode_lazily(section: &'a [u8]) -> Self {
        let Some((header, body)) = SectionHeader::decode(section) else {
            return Self::Unsupported;
        };
        match Operation::from_repr(header.operation_code) {
            Some(Operation::Check) => Check::decode(header, body).map(Self::Check),
            Some(Operation::Record) => Record::decode(header, body).map(Self::Record),
            Some(Operation::Amend) => Amend::decode(header, body).map(Self::Amend),
            None => None,
        }
        .unwrap_or(Self::Unsupported)
    }

    /// Appends a section that changes nothing, and keeps the indexes of the sections after it.
    #[inline]
    pub fn encode_placeholder(out: &mut Vec<u8>) {
        let header = SectionHeader {
            operation_code: PLACEHOLDER_CODE,
            flags: 0,
            block_count: 0,
        };
        header.encode(out, |_| ());
    }

    /// Returns the request's operation and buckets, unless it is unsupported.
    #[inline]
    pub fn get_blocks(&self) -> Option<(Operation, BucketBlocks<'a>)> {
        match self {
            Self::Check(check) => Some((Operation::Check, check.blocks)),
            Self::Record(record) => Some((Operation::Record, record.blocks)),
            Self::Amend(amend) => Some((Operation::Amend, amend.blocks)),
            Self::Unsupported => None,
        }
    }
}

impl<'a> NativeBatch<'a> {
    /// The size of the PDU without its requests.
    pub const HEADER_BYTES: usize = PDU_HEADER_BYTES;
    /// The most that [`encode`](Self::encode) appends after the sections.
    pub const MAX_PADDING_BYTES: usize = Amendment::UNIT_BYTES + TLV_HEADER_BYTES - 1;

    /// Appends a native PDU to `out`. `write_sections` must append at least one section.
    ///
    /// A PDU that has only `amend` requests is padded to the size of an [`Amendment`], so that an
    /// overloaded server does not shed it.
    #[inline]
    pub fn encode(dedup_ttl_ms: u32, out: &mut Vec<u8>, write_sections: impl FnOnce(&mut Vec<u8>)) {
        let start = out.len();
        let header = PduHeader {
            pdu_type: pdu_type::REQUEST,
            dedup_ttl_ms,
            counts: [0, 0],
        };
        header.encode(out, |out| {
            write_sections(out);

            let tlvs = &out[start + PDU_HEADER_BYTES..];
            let size = out.len() - start;
            let batch = NativeBatch { dedup_ttl_ms, tlvs };
            if batch.has_only_amendments() && !size.is_multiple_of(Amendment::UNIT_BYTES) {
                let padded_size = (size + TLV_HEADER_BYTES).next_multiple_of(Amendment::UNIT_BYTES);
                append_padding(padded_size - size, out);
            }
        });
    }

    /// Returns whether the PDU with `header` and `body` is a native one.
    #[inline]
    pub(crate) fn is_native(header: &PduHeader, body: &[u8]) -> bool {
        header.counts == [0, 0]
            && header.pdu_type == pdu_type::REQUEST
            && body.starts_with(&SECTION_TYPE.to_le_bytes())
    }

    #[inline]
    pub(crate) fn decode(header: &PduHeader, body: &'a [u8]) -> Result<Self, Malformed> {
        Tlvs::decode(body)?;
        Ok(Self {
            dedup_ttl_ms: header.dedup_ttl_ms,
            tlvs: body,
        })
    }

    /// Yields the encoded section of each request, in wire order.
    #[inline]
    pub fn iter_sections(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        iter_sections(self.tlvs)
    }

    /// Decodes the requests in wire order.
    #[inline]
    pub fn iter_requests(&self) -> impl Iterator<Item = NativeRequest<'a>> + use<'a> {
        self.iter_sections().map(NativeRequest::decode)
    }

    /// Returns whether any request has `operation`. It does not decode the requests.
    #[inline]
    pub fn has_operation(&self, operation: Operation) -> bool {
        self.iter_operation_codes()
            .any(|code| code == operation as u8)
    }

    /// Returns whether there are requests, and all but the placeholders are `amend`. It does not
    /// decode them.
    #[inline]
    pub fn has_only_amendments(&self) -> bool {
        let mut codes = self
            .iter_operation_codes()
            .filter(|&code| code != PLACEHOLDER_CODE)
            .peekable();
        codes.peek().is_some() && codes.all(|code| code == Operation::Amend as u8)
    }

    #[inline]
    fn iter_operation_codes(&self) -> impl Iterator<Item = u8> + use<'a> {
        self.iter_sections()
            .filter_map(SectionHeader::decode)
            .map(|(header, _)| header.operation_code)
    }
}
