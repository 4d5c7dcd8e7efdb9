//! The name of a descriptor's bucket, and the form of it that may be logged and reported.

use r_client::names::{REDACTED, get_public_value};
use smallvec::SmallVec;

use crate::config::Node;
use crate::proto::Descriptor;

/// The default key of Envoy's action with a constant value. Despite its name, it holds no API key.
const GENERIC_KEY: &str = "generic_key";

/// Returns `envoy:DOMAIN|KEY=VALUE|KEY=VALUE`, with a backslash before each `|`, `=` or backslash
/// in a part, so that different descriptors have different names.
pub fn build_bucket_name(
    domain: &[u8],
    descriptor: &Descriptor,
    path: &[&Node],
) -> SmallVec<u8, 128> {
    let mut name = SmallVec::from(&b"envoy"[..]);
    let mut append_part = |separator: u8, part: &[u8]| {
        name.push(separator);
        for &byte in part {
            if matches!(byte, b'|' | b'=' | b'\\') {
                name.push(b'\\');
            }
            name.push(byte);
        }
    };

    append_part(b':', domain);
    for (index, entry) in descriptor.entries.iter().enumerate() {
        let shared_node = path.get(index).filter(|node| node.share_threshold);
        append_part(b'|', &entry.key);
        append_part(b'=', shared_node.map_or(&entry.value, |node| &node.value));
    }
    name
}

/// Returns `envoy:DOMAIN|KEY=VALUE|KEY=VALUE` for `bucket_name`, without escapes, and with each
/// value that may be a secret redacted.
pub fn format_public_name(bucket_name: &[u8]) -> String {
    let mut bytes = bucket_name.iter().copied();
    let mut take_until = |delimiter: u8| {
        let mut part = Vec::new();
        loop {
            match bytes.next() {
                Some(b'\\') => part.extend(bytes.next()),
                Some(byte) if byte != delimiter => part.push(byte),
                end => return (part, end.is_some()),
            }
        }
    };

    let mut name = String::from_utf8_lossy(&take_until(b'|').0).into_owned();
    // The index of a fixed window has no `=`, and is omitted.
    while let (key, true) = take_until(b'=') {
        let key = String::from_utf8_lossy(&key);
        let (value, _) = take_until(b'|');
        let field_name = if key == GENERIC_KEY { "" } else { &key };
        let value = get_public_value(field_name, &value).unwrap_or(REDACTED);
        name += &format!("|{key}={value}");
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn public_name_omits_secrets_and_the_window_index() {
        for (bucket_name, expected) in [
            (
                "envoy:d|generic_key=api|remote_address=192.0.2.1|473352",
                "envoy:d|generic_key=api|remote_address=192.0.2.1",
            ),
            (
                r"envoy:d|api_key=a\|user\=b|user=42",
                "envoy:d|api_key=<redacted>|user=42",
            ),
            (
                r"envoy:d|path=/a?token\=b|caller=9fQ2xLp07Tz",
                "envoy:d|path=<redacted>|caller=<redacted>",
            ),
        ] {
            assert_eq!(format_public_name(bucket_name.as_bytes()), expected);
        }
    }
}
