//! The 12-byte header that starts every PDU, and readers for little-endian fields.

use bytes::BufMut;

/// The error for bytes that do not follow the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the datagram is malformed")]
pub struct Malformed;

/// The values of [`PduHeader::pdu_type`]. Those that end in `_T` belong to dialect T.
pub(crate) mod pdu_type {
    pub const REQUEST: u16 = 0x5452;
    pub const REPLY: u16 = 0x5252;
    pub const REQUEST_T: u16 = 0x3254;
    pub const REPLY_T: u16 = 0x3252;
    pub const REPORT: u16 = 0x524C;
    pub const AMENDMENT: u16 = 0x4D41;
    pub const RECEIPT: u16 = 0x5241;
    pub const NATIVE_REPLY: u16 = 0x524E;
    pub const TOP_QUERY: u16 = 0x5148;
    pub const TOP_PAGE: u16 = 0x5048;
    pub const TOP_NAMES: u16 = 0x4E48;
}

pub(crate) const PDU_HEADER_BYTES: usize = 12;

/// The fields that precede a PDU's body, except its size, which `encode` and `decode` handle.
pub(crate) struct PduHeader {
    pub pdu_type: u16,
    pub dedup_ttl_ms: u32,
    /// The guard and resource counts in a request or reply; the sample count and 0 in a report;
    /// the action code (0 in a receipt) and the item count in an amendment or receipt.
    pub counts: [u16; 2],
}

impl PduHeader {
    /// Splits `pdu` into its header and body. Fails unless the size field equals `pdu.len()`.
    #[inline]
    pub fn decode(pdu: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (bytes, body) = pdu
            .split_first_chunk::<PDU_HEADER_BYTES>()
            .ok_or(Malformed)?;
        if usize::from(read_u16(bytes, 2)) != pdu.len() {
            return Err(Malformed);
        }

        let header = Self {
            pdu_type: read_u16(bytes, 0),
            dedup_ttl_ms: read_u32(bytes, 4),
            counts: [read_u16(bytes, 8), read_u16(bytes, 10)],
        };
        Ok((header, body))
    }

    /// Appends a PDU to `out`: this header, then the body that `write_body` appends.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>, write_body: impl FnOnce(&mut Vec<u8>)) {
        let start = out.len();
        let mut bytes = [0; PDU_HEADER_BYTES];
        let mut fields = &mut bytes[..];
        fields.put_u16_le(self.pdu_type);
        fields.put_u16_le(0); // The size, which is set below.
        fields.put_u32_le(self.dedup_ttl_ms);
        fields.put_u16_le(self.counts[0]);
        fields.put_u16_le(self.counts[1]);
        out.extend_from_slice(&bytes);

        write_body(out);

        let size = saturate_to_u16(out.len() - start);
        out[start + 2..start + 4].copy_from_slice(&size.to_le_bytes());
    }
}

/// Converts a size or count to a 16-bit field. A saturated value is never sent: its PDU exceeds the
/// datagram size limit, which the sender checks after encoding.
pub(crate) fn saturate_to_u16(value: usize) -> u16 {
    u16::try_from(value).unwrap_or(u16::MAX)
}

/// Copies `N` bytes from `offset`. Like the readers below, it panics if they are out of bounds, so
/// the caller must check the length first.
#[inline]
pub(crate) fn read_array<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    let mut array = [0; N];
    array.copy_from_slice(&bytes[offset..offset + N]);
    array
}

#[inline]
pub(crate) fn read_u16(bytes: &[u8], offset: usize) -> u16 {
    u16::from_le_bytes(read_array(bytes, offset))
}

#[inline]
pub(crate) fn read_u32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(read_array(bytes, offset))
}

#[inline]
pub(crate) fn read_u64(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(read_array(bytes, offset))
}
