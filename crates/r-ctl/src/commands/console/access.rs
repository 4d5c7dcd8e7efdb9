//! The checks of a request's `Host`, `Origin` and token.

use anyhow::Result;
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HOST, ORIGIN};
use r_service::http::has_local_host;
use subtle::ConstantTimeEq;

const TOKEN_BYTES: usize = 16;

/// The secret in the printed URL, which every API request must present.
pub struct Token(String);

impl Token {
    pub fn generate() -> Result<Self> {
        let mut bytes = [0; TOKEN_BYTES];
        getrandom::fill(&mut bytes)?;
        Ok(Self(hex::encode(bytes)))
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Whether `headers` have this token as their bearer token. Compares in constant time.
    pub fn is_presented_in(&self, headers: &HeaderMap) -> bool {
        headers
            .get(AUTHORIZATION)
            .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "))
            .is_some_and(|candidate| candidate.ct_eq(self.0.as_bytes()).into())
    }
}

/// Whether `Host` is a local name, and every `Origin` is that host's. The port is not compared
/// with the listener's, because an SSH tunnel can have another.
pub fn is_same_origin(headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(HOST) else {
        return false;
    };
    let mut origins = headers.get_all(ORIGIN).iter();
    has_local_host(headers)
        && origins.all(|origin| origin.as_bytes().strip_prefix(b"http://") == Some(host.as_bytes()))
}
