//! The plaintext header at the start of every datagram.

use crate::id::RequestId;
use crate::pdu::{Malformed, read_array, read_u16, read_u64};

/// The size of the largest datagram that a client or server sends or accepts.
pub const MAX_DATAGRAM_BYTES: usize = 1200;

pub(crate) const HEADER_BYTES: usize = 40;
const MAGIC: u16 = 0x4C52;

/// The unencrypted first 40 bytes of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The key ID in a client's datagram, and the server ID in a server's.
    pub sender: u64,
    /// The ID shared by a request, its retransmissions and its replies.
    pub request_id: RequestId,
    /// The sender's Unix time in milliseconds.
    pub timestamp_ms: u64,
    /// In a reply, `false` requests that the client change its source port. Ignored in a request.
    /// The specification calls it `steering`.
    pub keep_port: bool,
}

impl Header {
    /// Decodes the header of `datagram`. Its fields are unauthenticated until
    /// [`Credential::open`](crate::Credential::open) succeeds.
    ///
    /// # Errors
    ///
    /// Fails if `datagram` is shorter than a header or longer than [`MAX_DATAGRAM_BYTES`], has the
    /// wrong magic number or header size, or sets the management flag, which is not supported.
    #[inline]
    pub fn decode(datagram: &[u8]) -> Result<Self, Malformed> {
        let bytes: &[u8; HEADER_BYTES] = datagram.first_chunk().ok_or(Malformed)?;
        let is_management = bytes[37] != 0;
        if datagram.len() > MAX_DATAGRAM_BYTES
            || read_u16(bytes, 0) != MAGIC
            || usize::from(read_u16(bytes, 2)) != HEADER_BYTES
            || is_management
        {
            return Err(Malformed);
        }

        Ok(Self {
            sender: read_u64(bytes, 4),
            request_id: RequestId(read_array(bytes, 12)),
            timestamp_ms: read_u64(bytes, 28),
            keep_port: bytes[36] != 0,
        })
    }

    #[inline]
    pub(crate) fn encode(&self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[0..2].copy_from_slice(&MAGIC.to_le_bytes());
        bytes[2..4].copy_from_slice(&(HEADER_BYTES as u16).to_le_bytes());
        bytes[4..12].copy_from_slice(&self.sender.to_le_bytes());
        bytes[12..28].copy_from_slice(&self.request_id.0);
        bytes[28..36].copy_from_slice(&self.timestamp_ms.to_le_bytes());
        bytes[36] = self.keep_port.into();
        bytes
    }
}
