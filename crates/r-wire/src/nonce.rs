//! Generation of AES-GCM nonces.

use crate::pdu::read_array;
use crate::random::generate_random_bytes;

/// One sender's source of nonces: a 96-bit counter with a random initial value.
///
/// All clients and servers of a tenant share one AES key. Independent random nonces are safe for
/// only 2^32 messages per key, which a busy tenant sends within hours. Counters collide only if the
/// ranges of two senders overlap.
#[derive(Debug)]
pub struct NonceSequence(u128);

impl NonceSequence {
    /// Creates a sequence with a random initial value.
    pub fn random() -> Self {
        Self::starting_at(generate_random_bytes())
    }

    /// Creates a sequence that starts at `nonce`, for test vectors and simulation only. Reusing a
    /// nonce with a production key lets an eavesdropper forge datagrams.
    pub fn starting_at(nonce: [u8; 12]) -> Self {
        let mut bytes = [0; 16];
        bytes[..12].copy_from_slice(&nonce);
        Self(u128::from_le_bytes(bytes))
    }

    /// Returns the low 96 bits of the counter, and increments it.
    pub(crate) fn next_nonce(&mut self) -> [u8; 12] {
        let nonce = read_array(&self.0.to_le_bytes(), 0);
        self.0 += 1;
        nonce
    }
}
