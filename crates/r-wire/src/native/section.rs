//! A section: the TLV that holds one request of a native PDU, or one result of its reply.

use crate::pdu::{read_u16, saturate_to_u16};

pub(super) const SECTION_TYPE: u16 = 0x4E58;
pub(super) const SECTION_HEADER_BYTES: usize = 8;

/// The kind of a native request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Operation {
    /// See [`Record`](crate::Record).
    Record = 1,
    /// See [`Check`](crate::Check).
    Check = 2,
    /// See [`Amend`](crate::Amend).
    Amend = 3,
}

/// The fields that follow a section's TLV type and size.
#[derive(Clone, Copy)]
pub(super) struct SectionHeader {
    pub operation_code: u8,
    /// The flags of a request, or the status of a result.
    pub flags: u8,
    pub block_count: u16,
}

impl SectionHeader {
    #[inline]
    pub fn new(operation: Operation, flags: u8, block_count: usize) -> Self {
        Self {
            operation_code: operation as u8,
            flags,
            block_count: saturate_to_u16(block_count),
        }
    }

    /// Appends a section to `out`: this header, then the body that `write_body` appends.
    #[inline]
    pub fn encode(self, out: &mut Vec<u8>, write_body: impl FnOnce(&mut Vec<u8>)) {
        let start = out.len();
        let mut bytes = [0; SECTION_HEADER_BYTES];
        bytes[..2].copy_from_slice(&SECTION_TYPE.to_le_bytes());
        bytes[4] = self.operation_code;
        bytes[5] = self.flags;
        bytes[6..].copy_from_slice(&self.block_count.to_le_bytes());
        out.extend_from_slice(&bytes);

        write_body(out);

        let section = &mut out[start..];
        let size = saturate_to_u16(section.len());
        section[2..4].copy_from_slice(&size.to_le_bytes());
    }

    /// Splits `section`, which [`iter_sections`] has yielded, into its header and body.
    #[inline]
    pub fn decode(section: &[u8]) -> Option<(Self, &[u8])> {
        let (bytes, body) = section.split_first_chunk::<SECTION_HEADER_BYTES>()?;
        let header = Self {
            operation_code: bytes[4],
            flags: bytes[5],
            block_count: read_u16(bytes, 6),
        };
        Some((header, body))
    }
}

/// Yields each section in `tlvs`, which must be complete TLVs. TLVs of other types, and those
/// shorter than a section header, are skipped.
#[inline]
pub(super) fn iter_sections(mut tlvs: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let size = read_u16(tlvs.first_chunk::<4>()?, 2);
        tlvs.split_off(..usize::from(size))
    })
    .filter(|tlv| tlv.len() >= SECTION_HEADER_BYTES && read_u16(tlv, 0) == SECTION_TYPE)
}

/// Removes `N` bytes from the front of `bytes`.
#[inline]
pub(super) fn read_chunk<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (chunk, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*chunk)
}
