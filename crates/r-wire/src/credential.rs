//! Sealing and opening of datagrams.
//!
//! ```text
//! AES:     header (40) | auth header (4) | nonce (12) | tag (16) | encrypted PDU
//! Cookie:  header (40) | auth header (4) | secret (32)           | plaintext PDU
//! ```
//!
//! With AES, everything before the tag is GCM's associated data.

use std::fmt;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, Tag, UnboundKey};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use crate::header::{HEADER_BYTES, Header, MAX_DATAGRAM_BYTES};
use crate::key::{ApiKey, AuthMethod};
use crate::nonce::NonceSequence;
use crate::pdu::read_array;

// An auth header is the 16-bit auth type, then the 16-bit size of the whole auth section.
const AES_AUTH_HEADER: [u8; 4] = [0x41, 0x45, 32, 0];
const COOKIE_AUTH_HEADER: [u8; 4] = [0x43, 0x41, 36, 0];

/// The offset of the nonce (AES) or the secret (cookie).
const AUTH_BODY_OFFSET: usize = HEADER_BYTES + 4;
const TAG_OFFSET: usize = AUTH_BODY_OFFSET + 12;
const AES_PDU_OFFSET: usize = TAG_OFFSET + 16;
const COOKIE_PDU_OFFSET: usize = AUTH_BODY_OFFSET + 32;

/// Seals and opens the datagrams of one [`ApiKey`]. It caches the AES key schedule.
pub struct Credential(KeyMaterial);

#[expect(
    clippy::large_enum_variant,
    reason = "boxing the AES key would add a cache miss to the common case"
)]
enum KeyMaterial {
    Aes(LessSafeKey),
    Cookie(Zeroizing<[u8; 32]>),
}

/// An error from [`Credential::open`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OpenError {
    /// The auth section is truncated, or its type is not the key's [`AuthMethod`].
    #[error("the datagram has the wrong auth type")]
    WrongAuthType,
    /// The datagram was sealed with another secret, or modified in transit.
    #[error("the datagram failed authentication")]
    NotAuthentic,
}

impl Credential {
    /// Creates the credential for `key`.
    pub fn new(key: &ApiKey) -> Self {
        match key.auth() {
            AuthMethod::Aes => {
                let aes_key = UnboundKey::new(&AES_256_GCM, &**key.secret())
                    .expect("the secret is 32 bytes, as AES-256 requires");
                Self(KeyMaterial::Aes(LessSafeKey::new(aes_key)))
            }
            AuthMethod::Cookie => Self(KeyMaterial::Cookie(key.secret().clone())),
        }
    }

    /// The size of the largest PDU that fits in a datagram with this key's auth section.
    pub fn max_pdu_bytes(&self) -> usize {
        MAX_DATAGRAM_BYTES - self.pdu_offset()
    }

    /// Authenticates `datagram`, decrypts it in place and returns its PDU.
    #[inline]
    pub fn open<'a>(&self, datagram: &'a mut [u8]) -> Result<&'a [u8], OpenError> {
        let (prefix, pdu) = datagram
            .split_at_mut_checked(self.pdu_offset())
            .filter(|(prefix, _)| prefix[HEADER_BYTES..AUTH_BODY_OFFSET] == self.auth_header())
            .ok_or(OpenError::WrongAuthType)?;

        let is_authentic = match &self.0 {
            KeyMaterial::Aes(key) => {
                let nonce = Nonce::assume_unique_for_key(read_array(prefix, AUTH_BODY_OFFSET));
                let tag = Tag::from(read_array::<16>(prefix, TAG_OFFSET));
                let associated_data = Aad::from(&prefix[..TAG_OFFSET]);
                key.open_in_place_separate_tag(nonce, associated_data, tag, pdu, 0..)
                    .is_ok()
            }
            KeyMaterial::Cookie(secret) => prefix[AUTH_BODY_OFFSET..].ct_eq(&**secret).into(),
        };
        is_authentic.then_some(&*pdu).ok_or(OpenError::NotAuthentic)
    }

    /// Appends a complete datagram to `out`: `header`, the auth section and `pdu`. The caller must
    /// ensure that `pdu` is at most [`max_pdu_bytes`](Self::max_pdu_bytes) long.
    #[inline]
    pub fn seal(&self, header: &Header, pdu: &[u8], nonces: &mut NonceSequence, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&header.encode());
        out.extend_from_slice(&self.auth_header());

        match &self.0 {
            KeyMaterial::Aes(key) => {
                let nonce = nonces.next_nonce();
                out.extend_from_slice(&nonce);
                out.extend_from_slice(&[0; AES_PDU_OFFSET - TAG_OFFSET]);
                out.extend_from_slice(pdu);

                let (prefix, payload) = out[start..].split_at_mut(AES_PDU_OFFSET);
                let (associated_data, tag_field) = prefix.split_at_mut(TAG_OFFSET);
                let nonce = Nonce::assume_unique_for_key(nonce);
                let tag = key
                    .seal_in_place_separate_tag(nonce, Aad::from(associated_data), payload)
                    .expect("a PDU is below GCM's limit of 64 GiB");
                tag_field.copy_from_slice(tag.as_ref());
            }
            KeyMaterial::Cookie(secret) => {
                out.extend_from_slice(&**secret);
                out.extend_from_slice(pdu);
            }
        }
    }

    fn auth_header(&self) -> [u8; 4] {
        match self.0 {
            KeyMaterial::Aes(_) => AES_AUTH_HEADER,
            KeyMaterial::Cookie(_) => COOKIE_AUTH_HEADER,
        }
    }

    fn pdu_offset(&self) -> usize {
        match self.0 {
            KeyMaterial::Aes(_) => AES_PDU_OFFSET,
            KeyMaterial::Cookie(_) => COOKIE_PDU_OFFSET,
        }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Credential").finish_non_exhaustive()
    }
}
