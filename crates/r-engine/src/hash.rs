//! Hash functions for IDs.

use std::hash::Hasher;

use r_wire::{KeyId, RequestId};
use siphasher::sip::SipHasher13;

/// Returns a hasher that has the keys of `keyed_hasher` and has consumed `id`.
///
/// A newly constructed hasher that is given whole words compiles to branch-free code, because its
/// buffer state is known at compile time.
#[inline(always)]
pub fn hash_id(keyed_hasher: &SipHasher13, id: [u8; 16]) -> SipHasher13 {
    let (key0, key1) = keyed_hasher.keys();
    let words = u128::from_le_bytes(id);

    let mut hasher = SipHasher13::new_with_keys(key0, key1);
    hasher.write_u64((words as u64).to_le());
    hasher.write_u64(((words >> u64::BITS) as u64).to_le());
    hasher
}

/// Hashes a key ID by folded multiplication. The hash needs no secret, because the operator chooses
/// the IDs in the table.
#[inline]
pub fn hash_key_id(id: KeyId) -> u64 {
    multiply_and_fold(id.0)
}

/// Hashes a request ID for load shedding. Nodes of different releases must agree on the result. It
/// is much cheaper than a fingerprint, which a client can compute too.
#[inline]
pub fn hash_request_id(id: RequestId) -> u16 {
    let words = u128::from_le_bytes(id.0);
    let mixed = multiply_and_fold(words as u64) ^ (words >> u64::BITS) as u64;
    (multiply_and_fold(multiply_and_fold(mixed)) >> (u64::BITS - u16::BITS)) as u16
}

#[inline]
fn multiply_and_fold(value: u64) -> u64 {
    let product = u128::from(value) * 0x9E37_79B9_7F4A_7C15;
    product as u64 ^ (product >> u64::BITS) as u64
}
