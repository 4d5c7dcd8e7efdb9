//! Reads request headers as key values.
//!
//! If a header is repeated, the service may use any of its lines. A client could then vary the line
//! that the limiter reads, and get a new bucket each time. Repeated lines are therefore accepted
//! only for headers that are known to be lists.

use std::borrow::Cow;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};

/// Returns the token in `Authorization: Bearer`, or `None` if that header is absent, is repeated or
/// has another scheme.
pub fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"bearer";

    let credentials = get_single_header(headers, &AUTHORIZATION)?;
    let (scheme, token) = credentials.split_at_checked(SCHEME.len())?;
    // The grammar requires spaces after the scheme, but many services also accept a tab.
    let is_bearer = scheme.eq_ignore_ascii_case(SCHEME) && token.first()?.is_ascii_whitespace();
    is_bearer.then_some(token.trim_ascii())
}

/// Returns the trimmed value of the header `name`, or `None` if it is absent, empty or repeated.
pub fn get_single_header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a [u8]> {
    let mut lines = headers.get_all(name).iter();
    let value = lines.next()?.as_bytes().trim_ascii();
    (!value.is_empty() && lines.next().is_none()).then_some(value)
}

/// Like [`get_single_header`], but joins the lines of a list header, as a proxy may already have
/// done.
pub fn get_joined_header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<Cow<'a, [u8]>> {
    if let Some(value) = get_single_header(headers, name) {
        return Some(value.into());
    }
    let separator = get_list_separator(name)?;
    let lines: Vec<_> = headers
        .get_all(name)
        .iter()
        .map(|line| line.as_bytes().trim_ascii())
        .filter(|line| !line.is_empty())
        .collect();
    (!lines.is_empty()).then(|| lines.join(separator).into())
}

/// Whether the header `name` has several lines and is not a list header.
pub fn is_header_repeated(headers: &HeaderMap, name: &HeaderName) -> bool {
    headers.get_all(name).iter().nth(1).is_some() && get_list_separator(name).is_none()
}

/// Returns the separator that joins the lines of `name`, if it is a known list header.
fn get_list_separator(name: &HeaderName) -> Option<&'static [u8]> {
    match name.as_str() {
        "cookie" => Some(b"; "),
        "accept" | "accept-encoding" | "accept-language" | "baggage" | "cache-control"
        | "cdn-loop" | "forwarded" | "tracestate" | "via" | "x-forwarded-for" => Some(b", "),
        _ => None,
    }
}
