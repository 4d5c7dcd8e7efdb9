//! API keys and their Bech32 text encoding.

use std::fmt;
use std::str::FromStr;

use bech32::primitives::decode::{CheckedHrpstring, CheckedHrpstringError};
use bech32::{Bech32, Hrp};
use bytes::{Buf, BufMut};
use strum::{Display, EnumString, VariantNames};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use crate::id::KeyId;
use crate::key_format::KeyFormat;
use crate::quotas::{QuotaError, Quotas};
use crate::random::generate_random_bytes;

/// Format 0: the ID, the secret and five 32-bit quotas.
const UNVERSIONED_PAYLOAD_BYTES: usize = 60;
/// Formats 1 and 2: a version byte, the ID, the secret and one 32-bit word of packed quotas.
const VERSIONED_PAYLOAD_BYTES: usize = 45;

/// How a key's datagrams are authenticated. It parses from and displays as `aes` or `cookie`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum AuthMethod {
    /// AES-256-GCM, which encrypts the PDU and authenticates the whole datagram.
    Aes,
    /// Each datagram contains the secret in plaintext. For trusted networks only.
    Cookie,
}

/// An API key: an ID, a secret and quotas. Only [`ApiKey::reveal`] exposes the secret.
#[derive(Clone)]
pub struct ApiKey {
    auth: AuthMethod,
    format: KeyFormat,
    id: KeyId,
    secret: Zeroizing<[u8; 32]>,
    quotas: Quotas,
}

/// An error from parsing an [`ApiKey`]. No message includes the input, which may contain a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    /// The input is empty or only white space.
    #[error("the key is empty")]
    Empty,
    /// The prefix is not that of a supported [`AuthMethod`].
    #[error("invalid prefix: a key starts with rl-aes1 or rl-cookie1")]
    Prefix,
    /// The input is not Bech32.
    #[error("the key contains a character that is not Bech32, or mixes upper and lower case")]
    Characters,
    /// The Bech32 checksum or padding is invalid.
    #[error("the key's checksum is invalid: the key is truncated or mistyped")]
    Checksum,
    /// The payload's length in bytes matches no [`KeyFormat`].
    #[error("the key's payload is {0} bytes; expected 45 or 60")]
    Length(usize),
    /// The version byte matches no [`KeyFormat`].
    #[error("key format {0} is unknown")]
    Format(u8),
    /// A quota field has a reserved value.
    #[error(transparent)]
    Quota(#[from] QuotaError),
}

impl AuthMethod {
    const ALL: [Self; 2] = [Self::Aes, Self::Cookie];

    /// The Bech32 human-readable part, which precedes the separator `1`.
    const fn prefix(self) -> &'static str {
        match self {
            Self::Aes => "rl-aes",
            Self::Cookie => "rl-cookie",
        }
    }
}

impl ApiKey {
    /// Builds a key, with `quotas` [rounded up](Quotas::rounded_up) to values that `format` can
    /// encode.
    ///
    /// # Errors
    ///
    /// Fails if a quota is outside the range of `format`.
    pub fn new(
        auth: AuthMethod,
        format: KeyFormat,
        id: KeyId,
        secret: [u8; 32],
        quotas: Quotas,
    ) -> Result<Self, QuotaError> {
        let secret = Zeroizing::new(secret);
        let quotas = quotas.rounded_up(format)?;

        Ok(Self {
            auth,
            format,
            id,
            secret,
            quotas,
        })
    }

    /// Generates a key with a random ID and secret.
    ///
    /// # Errors
    ///
    /// Fails if a quota is outside the range of `format`.
    pub fn generate(
        auth: AuthMethod,
        format: KeyFormat,
        quotas: Quotas,
    ) -> Result<Self, QuotaError> {
        // The ID is below 2^53, so that JSON parsers that use doubles represent it exactly.
        let id = KeyId(u64::from_le_bytes(generate_random_bytes()) >> 11);
        Self::new(auth, format, id, generate_random_bytes(), quotas)
    }

    /// Converts the key to `format`, keeping its ID and secret.
    ///
    /// # Errors
    ///
    /// Fails if a quota is outside the range of `format`.
    pub fn with_format(&self, format: KeyFormat) -> Result<Self, QuotaError> {
        Self::new(self.auth, format, self.id, *self.secret, self.quotas)
    }

    /// Whether `text` contains a key prefix. Such text may contain a secret even if it does not
    /// parse as a key, so it must not appear in logs or error messages.
    pub fn occurs_in(text: &str) -> bool {
        let text = text.to_ascii_lowercase();
        AuthMethod::ALL
            .iter()
            .any(|auth| text.contains(&format!("{}1", auth.prefix())))
    }

    /// Encodes the key as text, including its secret.
    pub fn reveal(&self) -> Zeroizing<String> {
        let mut payload = Zeroizing::new(Vec::with_capacity(UNVERSIONED_PAYLOAD_BYTES));
        if self.format != KeyFormat::V0 {
            payload.put_u8(self.format.number());
        }
        payload.put_u64_le(self.id.0);
        payload.put_slice(&*self.secret);
        self.quotas
            .encode(self.format, &mut payload)
            .expect("every constructor validates the quotas against the format");

        let prefix = Hrp::parse_unchecked(self.auth.prefix());
        let text = bech32::encode::<Bech32>(prefix, &payload)
            .expect("a key is shorter than Bech32's limit of 1,023 characters");
        Zeroizing::new(text)
    }

    /// How this key's datagrams are authenticated.
    pub fn auth(&self) -> AuthMethod {
        self.auth
    }

    /// The version of this key's encoding.
    pub fn format(&self) -> KeyFormat {
        self.format
    }

    /// The key's ID, which is not secret.
    pub fn id(&self) -> KeyId {
        self.id
    }

    /// The quotas encoded in this key.
    pub fn quotas(&self) -> Quotas {
        self.quotas
    }

    /// Whether both keys have the same ID, auth method and secret, so that a server cannot
    /// distinguish their datagrams. Their formats and quotas may differ.
    pub fn is_interchangeable_with(&self, other: &Self) -> bool {
        self.id == other.id && self.auth == other.auth && self.secret.ct_eq(&*other.secret).into()
    }

    pub(crate) fn secret(&self) -> &Zeroizing<[u8; 32]> {
        &self.secret
    }
}

impl FromStr for ApiKey {
    type Err = KeyError;

    /// Parses a key, ignoring a leading byte order mark and surrounding white space.
    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return Err(KeyError::Empty);
        }
        let (auth, payload) = decode_bech32(text)?;

        let mut remaining = payload.as_slice();
        let format = match payload.len() {
            UNVERSIONED_PAYLOAD_BYTES => KeyFormat::V0,
            VERSIONED_PAYLOAD_BYTES => match remaining.get_u8() {
                1 => KeyFormat::V1,
                2 => KeyFormat::V2,
                version => return Err(KeyError::Format(version)),
            },
            length => return Err(KeyError::Length(length)),
        };
        let id = KeyId(remaining.get_u64_le());
        let mut secret = Zeroizing::new([0; 32]);
        remaining.copy_to_slice(&mut *secret);
        let quotas = Quotas::decode(format, remaining)?;

        Ok(Self {
            auth,
            format,
            id,
            secret,
            quotas,
        })
    }
}

/// Validates the prefix, checksum and padding of `text`, and returns its auth method and payload.
fn decode_bech32(text: &str) -> Result<(AuthMethod, Zeroizing<Vec<u8>>), KeyError> {
    let (prefix, _) = text.split_once('1').ok_or(KeyError::Prefix)?;
    let auth = AuthMethod::ALL
        .into_iter()
        .find(|auth| auth.prefix().eq_ignore_ascii_case(prefix))
        .ok_or(KeyError::Prefix)?;

    let checked = CheckedHrpstring::new::<Bech32>(text).map_err(|error| match error {
        CheckedHrpstringError::Checksum(_) => KeyError::Checksum,
        _ => KeyError::Characters,
    })?;
    // Bech32 splits at the last `1`, whereas `prefix` ends at the first.
    if checked.hrp().len() != prefix.len() {
        return Err(KeyError::Prefix);
    }
    checked
        .validate_segwit_padding()
        .map_err(|_| KeyError::Checksum)?;

    Ok((auth, Zeroizing::new(checked.byte_iter().collect())))
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ApiKey")
            .field("auth", &self.auth)
            .field("format", &self.format)
            .field("id", &self.id)
            .field("quotas", &self.quotas)
            .finish_non_exhaustive()
    }
}
