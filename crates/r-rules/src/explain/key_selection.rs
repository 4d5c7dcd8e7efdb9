//! Selects the alternative of a rule's key when only some of a caller's parts are known.

use http::header::HOST;

use crate::config::key::KeyPart;
use crate::config::table::Rule;

/// The alternative that the caller's requests use, as far as the query shows.
pub struct KeySelection<'a> {
    pub parts: &'a [KeyPart],
    /// Those of `parts` whose values are unknown.
    pub unknown_parts: Vec<&'a KeyPart>,
    /// The parts without which the earlier alternatives were skipped.
    pub absent_parts: Vec<&'a KeyPart>,
}

/// Selects the first alternative that is complete, or that would be complete in a real request.
///
/// A limiter skips every incomplete alternative. Here that would report the bucket of the address
/// for a caller whose requests are never charged to it. If `has_request`, only the address can be
/// unknown.
pub fn select_key(
    rule: &Rule,
    has_request: bool,
    has_value: impl Fn(&KeyPart) -> bool,
) -> KeySelection<'_> {
    let is_in_every_request = |part: &KeyPart| match part {
        KeyPart::Address => true,
        _ if has_request => false,
        KeyPart::Header(name) => name == HOST,
        KeyPart::PathParameter(name) => rule
            .paths
            .iter()
            .all(|pattern| pattern.find_parameter(name).is_some()),
        _ => false,
    };
    let identifies_caller =
        |part: &KeyPart| part.is_per_caller() && *part != KeyPart::Address && has_value(part);

    let mut absent_parts = Vec::new();
    for parts in rule.key.iter_alternatives() {
        let unknown_parts: Vec<_> = parts.iter().filter(|part| !has_value(part)).collect();
        let is_partly_given = !has_request && parts.iter().any(identifies_caller);
        if is_partly_given || unknown_parts.iter().all(|part| is_in_every_request(part)) {
            return KeySelection {
                parts,
                unknown_parts,
                absent_parts,
            };
        }
        for part in unknown_parts {
            if !is_in_every_request(part) && !absent_parts.contains(&part) {
                absent_parts.push(part);
            }
        }
    }
    unreachable!("the last alternative is the address, which is in every request")
}
