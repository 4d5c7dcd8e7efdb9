//! The entries of a rule's `hosts`.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use super::deserialize::impl_deserialize_from_str;
use crate::error::{RulesError, ensure};

/// A host such as `api.example.com`, or `*.example.com` for its subdomains at any depth.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPattern {
    /// In lowercase. For a wildcard it is the suffix, including the leading dot.
    text: String,
    is_wildcard: bool,
}

impl_deserialize_from_str!(HostPattern);

impl HostPattern {
    /// Whether the pattern matches `host`, which must be normalized.
    pub(crate) fn matches(&self, host: &[u8]) -> bool {
        self.equals(host) || (self.is_wildcard && host.ends_with(self.text.as_bytes()))
    }

    /// Whether the pattern is exactly `host`.
    pub(crate) fn equals(&self, host: &[u8]) -> bool {
        !self.is_wildcard && self.text.as_bytes() == host
    }

    /// Returns a host that the pattern matches.
    pub(crate) fn build_sample_host(&self) -> String {
        let label = if self.is_wildcard { "sample" } else { "" };
        format!("{label}{}", self.text)
    }
}

impl FromStr for HostPattern {
    type Err = RulesError;

    fn from_str(text: &str) -> Result<Self, RulesError> {
        let text = text.trim().trim_end_matches('.').to_ascii_lowercase();
        ensure!(
            text.is_ascii(),
            "write an international host name in its xn-- form"
        );

        let domain = text.strip_prefix("*.").unwrap_or(&text);
        let is_label_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        let is_domain = domain
            .split('.')
            .all(|label| !label.is_empty() && label.bytes().all(is_label_byte));
        let is_ipv6 = text
            .strip_prefix('[')
            .and_then(|text| text.strip_suffix(']'))
            .is_some_and(|address| address.parse::<Ipv6Addr>().is_ok());
        ensure!(
            is_domain || is_ipv6,
            "expected a host such as api.example.com or *.example.com, with no scheme, port or path"
        );

        Ok(Self {
            is_wildcard: text.starts_with('*'),
            text: text.trim_start_matches('*').to_owned(),
        })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let wildcard = if self.is_wildcard { "*" } else { "" };
        write!(formatter, "{wildcard}{}", self.text)
    }
}
