//! Sealing and opening raw datagrams with one key.

use std::time::SystemTime;

use r_wire::{ApiKey, Credential, Header, NonceSequence, OpenError, RequestId};

/// Returns the wall clock in the unit of `Header::timestamp_ms`.
pub fn get_unix_time_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

/// Creates headers, seals requests and opens replies as a client with one key.
pub struct Sealer {
    key_id: u64,
    credential: Credential,
}

impl Sealer {
    /// Creates a sealer for `key`.
    pub fn new(key: &ApiKey) -> Self {
        Self {
            key_id: key.id().0,
            credential: Credential::new(key),
        }
    }

    /// Returns a header with a random request ID and the current time.
    pub fn create_header(&self) -> Header {
        self.create_header_with(RequestId(rand::random()), get_unix_time_ms())
    }

    /// Returns a header with `request_id` and `timestamp_ms`.
    #[inline]
    pub fn create_header_with(&self, request_id: RequestId, timestamp_ms: u64) -> Header {
        Header {
            sender: self.key_id,
            request_id,
            timestamp_ms,
            keep_port: false,
        }
    }

    /// Appends the datagram for `header` and `pdu` to `output`.
    #[inline]
    pub fn seal(
        &self,
        header: &Header,
        pdu: &[u8],
        nonces: &mut NonceSequence,
        output: &mut Vec<u8>,
    ) {
        self.credential.seal(header, pdu, nonces, output);
    }

    /// Authenticates and decrypts `datagram` in place, and returns its PDU.
    ///
    /// # Errors
    ///
    /// If `datagram` is malformed or was not sealed with this key.
    #[inline]
    pub fn open<'a>(&self, datagram: &'a mut [u8]) -> Result<&'a [u8], OpenError> {
        self.credential.open(datagram)
    }
}
