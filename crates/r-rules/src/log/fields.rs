//! The attributes of a request that may be logged.

use std::net::IpAddr;

use crate::request::info::RequestInfo;
use crate::request::path::take_before;
use crate::rules::Rules;

/// The length to which a logged identity, method or path is truncated.
pub const MAX_FIELD_BYTES: usize = 200;

/// The request attributes that appear in a log line.
pub struct RequestLogFields {
    pub address: Option<IpAddr>,
    pub identity: Option<String>,
    pub method: String,
    pub path: String,
}

/// A request whose fields are needed only if it is logged.
pub enum LoggedRequest<'a> {
    Borrowed(&'a RequestInfo<'a>),
    /// The fields were copied, for a task that outlives the request.
    Copied(RequestLogFields),
}

impl LoggedRequest<'_> {
    pub fn get_identity(&self) -> Option<&str> {
        match self {
            Self::Borrowed(request) => request.identity,
            Self::Copied(fields) => fields.identity.as_deref(),
        }
    }

    pub fn find_address(&self, rules: &Rules) -> Option<IpAddr> {
        match self {
            Self::Borrowed(request) => rules.find_client_address(request),
            Self::Copied(fields) => fields.address,
        }
    }

    pub fn into_fields(self, rules: &Rules) -> RequestLogFields {
        match self {
            Self::Borrowed(request) => RequestLogFields::new(rules, request),
            Self::Copied(fields) => fields,
        }
    }
}

impl RequestLogFields {
    pub fn new(rules: &Rules, request: &RequestInfo) -> Self {
        Self {
            address: rules.find_client_address(request),
            identity: request
                .identity
                .map(|identity| truncate_field(identity.as_bytes())),
            method: truncate_field(request.method.as_str().as_bytes()),
            path: truncate_field(redact_path(rules, request)),
        }
    }
}

pub fn truncate_field(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(MAX_FIELD_BYTES)]).into_owned()
}

/// Returns the request path without the parts that may be secret.
///
/// A `{name}` parameter may be a token, so a path that could contain one is replaced by its pattern.
/// Any other path is truncated at the first `#` or `;`, because `;parameters` may hold a session
/// ID.
fn redact_path<'a>(rules: &'a Rules, request: &RequestInfo<'a>) -> &'a [u8] {
    let path = request.parse_path();
    let table = &rules.table;
    let capturing_pattern = table
        .rules
        .iter()
        .flat_map(|rule| rule.paths.iter().chain(&rule.exclude))
        .chain(&table.exclude)
        .find(|pattern| pattern.may_capture_parameter(&path));
    match capturing_pattern {
        Some(pattern) => pattern.as_str().as_bytes(),
        None => take_before(take_before(path.raw, b'#'), b';'),
    }
}
