//! A rule's `key`: the request attributes that select its bucket.

use core::fmt::NumBuffer;
use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use http::HeaderName;
use http::header::HOST;
use smallvec::SmallVec;

use super::deserialize::impl_deserialize_from_str;
use super::values::parse_header_name;
use crate::error::RulesError;

/// `NAMESPACE/RULE/` followed by the encoded key parts. Only its hash is sent to the fleet.
pub type BucketName = SmallVec<u8, 96>;

/// The request attributes that select a rule's bucket, such as `identity + route | address`.
///
/// `+` joins the parts of one alternative, and `|` separates alternatives. The first alternative
/// for which the request has every part is used; if there is none, the client address is used.
///
/// The parts are `address`, `identity`, `bearer`, `host`, `header:NAME`, `path:NAME`, `query:NAME`,
/// `route` and `constant`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    alternatives: Vec<Vec<KeyPart>>,
}

/// One request attribute in a [`Key`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyPart {
    /// The client address, or its prefix for IPv6.
    Address,
    /// The authenticated user.
    Identity,
    /// The token in `Authorization: Bearer`.
    Bearer,
    /// The value of this header. The part `host` is the header `Host`.
    Header(HeaderName),
    /// The value of this `{name}` parameter in the pattern that matched.
    PathParameter(String),
    /// The value of this query parameter.
    QueryParameter(String),
    /// The text of the pattern that matched.
    Route,
    /// The same value for every request.
    Constant,
}

impl_deserialize_from_str!(Key);

impl Key {
    /// The parts of all alternatives.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &KeyPart> {
        self.alternatives.iter().flatten()
    }

    /// The alternatives in order, followed by the default alternative.
    pub(crate) fn iter_alternatives(&self) -> impl Iterator<Item = &[KeyPart]> {
        // If all requests without a key shared one bucket, one client could exhaust it for the
        // rest.
        const DEFAULT_ALTERNATIVE: &[KeyPart] = &[KeyPart::Address];

        let alternatives = self.alternatives.iter().map(Vec::as_slice);
        alternatives.chain([DEFAULT_ALTERNATIVE])
    }

    pub(crate) fn first_alternative(&self) -> &[KeyPart] {
        &self.alternatives[0]
    }

    /// Whether `part` can affect the buckets. Every per-caller key implicitly uses `address`, as its
    /// default alternative and for its per-address limit.
    pub(crate) fn uses_part(&self, part: &KeyPart) -> bool {
        self.parts()
            .any(|used| used == part || (*part == KeyPart::Address && used.is_per_caller()))
    }

    /// Appends to `name` the first alternative for which `get_value` has every part, and returns
    /// that alternative. Returns `None` if there is none and the address is missing too.
    pub(crate) fn encode_into<'a>(
        &self,
        name: &mut BucketName,
        get_value: impl Fn(&KeyPart) -> Option<Cow<'a, [u8]>>,
    ) -> Option<&[KeyPart]> {
        let prefix_len = name.len();
        self.iter_alternatives().find(|parts| {
            for part in *parts {
                let Some(value) = get_value(part) else {
                    name.truncate(prefix_len);
                    return false;
                };
                part.encode_into(name, &value);
            }
            true
        })
    }
}

impl KeyPart {
    /// Whether a client can send an arbitrary value for this part.
    pub fn is_client_controlled(&self) -> bool {
        matches!(
            self,
            Self::Bearer | Self::Header(_) | Self::PathParameter(_) | Self::QueryParameter(_)
        )
    }

    /// Whether the value can differ between two callers of one route.
    pub fn is_per_caller(&self) -> bool {
        !matches!(self, Self::Constant | Self::Route)
    }

    /// Appends `{kind}{label}={length}:{value}` to `name`.
    ///
    /// No kind or label contains `=`, and the value is length-prefixed, so different keys have
    /// different encodings.
    pub fn encode_into(&self, name: &mut BucketName, value: &[u8]) {
        let (kind, label) = match self {
            Self::Address => (b'a', ""),
            Self::Identity => (b'i', ""),
            // Encoded like `path:token`, so that a token has one bucket however it is sent.
            Self::Bearer => (b'p', "token"),
            Self::PathParameter(parameter) => (b'p', parameter.as_str()),
            Self::QueryParameter(parameter) => (b'q', parameter.as_str()),
            Self::Header(header) => (b'h', header.as_str()),
            Self::Route => (b'r', ""),
            Self::Constant => (b'c', ""),
        };
        name.push(kind);
        name.extend_from_slice_copy(label.as_bytes());
        name.push(b'=');
        name.extend_from_slice_copy(value.len().format_into(&mut NumBuffer::new()).as_bytes());
        name.push(b':');
        name.extend_from_slice_copy(value);
    }

    /// Removes one result of [`encode_into`](Self::encode_into) from the start of `encoded`, and
    /// returns its part and value. The value is `None` if it is truncated. `bearer` is decoded as
    /// `path:token`.
    pub fn decode_from<'a>(encoded: &mut &'a [u8]) -> Option<(Self, Option<&'a [u8]>)> {
        let mut take_until = |delimiter: u8| {
            let index = encoded.iter().position(|&byte| byte == delimiter)?;
            str::from_utf8(&encoded.split_off(..=index)?[..index]).ok()
        };
        let part = match take_until(b'=')?.split_at_checked(1)? {
            ("a", "") => Self::Address,
            ("i", "") => Self::Identity,
            ("p", label) => Self::PathParameter(label.to_owned()),
            ("q", label) => Self::QueryParameter(label.to_owned()),
            ("h", label) => Self::Header(label.parse().ok()?),
            ("r", "") => Self::Route,
            ("c", "") => Self::Constant,
            _ => return None,
        };
        let value_len: usize = take_until(b':')?.parse().ok()?;
        let value = encoded.split_off(..value_len);
        if value.is_none() {
            *encoded = &[];
        }
        Some((part, value))
    }
}

impl Default for Key {
    fn default() -> Self {
        Self {
            alternatives: vec![vec![KeyPart::Address]],
        }
    }
}

impl FromStr for Key {
    type Err = RulesError;

    fn from_str(text: &str) -> Result<Self, RulesError> {
        let alternatives = text
            .split('|')
            .map(|alternative| alternative.split('+').map(str::parse).collect())
            .collect::<Result<_, _>>()?;
        Ok(Self { alternatives })
    }
}

impl FromStr for KeyPart {
    type Err = RulesError;

    fn from_str(text: &str) -> Result<Self, RulesError> {
        let is_reserved = |character: char| character.is_control() || "=&".contains(character);
        let (kind, label) = text.split_once(':').unwrap_or((text, ""));
        match (kind.trim().to_ascii_lowercase().as_str(), label.trim()) {
            ("address", "") => Ok(Self::Address),
            ("identity", "") => Ok(Self::Identity),
            ("bearer", "") => Ok(Self::Bearer),
            ("host", "") => Ok(Self::Header(HOST)),
            ("route", "") => Ok(Self::Route),
            ("constant", "") => Ok(Self::Constant),
            ("header", name) if !name.is_empty() => parse_header_name(name).map(Self::Header),
            ("path", name) if !name.is_empty() => Ok(Self::PathParameter(name.to_owned())),
            ("query", name) if !name.is_empty() && !name.contains(is_reserved) => {
                Ok(Self::QueryParameter(name.to_ascii_lowercase()))
            }
            _ => Err(RulesError::new(
                "a key part must be address, identity, bearer, host, header:NAME, path:NAME, \
                 query:NAME, route or constant",
            )),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut alternatives = Vec::new();
        for parts in &self.alternatives {
            let parts: Vec<_> = parts.iter().map(KeyPart::to_string).collect();
            alternatives.push(parts.join(" + "));
        }
        formatter.write_str(&alternatives.join(" | "))
    }
}

impl fmt::Display for KeyPart {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address => write!(formatter, "address"),
            Self::Identity => write!(formatter, "identity"),
            Self::Bearer => write!(formatter, "bearer"),
            Self::Header(name) if name == HOST => write!(formatter, "host"),
            Self::Header(name) => write!(formatter, "header:{name}"),
            Self::PathParameter(name) => write!(formatter, "path:{name}"),
            Self::QueryParameter(name) => write!(formatter, "query:{name}"),
            Self::Route => write!(formatter, "route"),
            Self::Constant => write!(formatter, "constant"),
        }
    }
}
