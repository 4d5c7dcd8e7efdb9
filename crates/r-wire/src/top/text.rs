//! Names and labels: UTF-8 with a one-byte length.

use std::borrow::Cow;

/// The longest name of a bucket or tracker.
pub const MAX_NAME_BYTES: usize = 128;
/// The longest label in a row.
pub const MAX_LABEL_BYTES: usize = 63;

const ELLIPSIS: &str = "…";

/// Converts `name` to at most [`MAX_NAME_BYTES`] of UTF-8. Invalid bytes become U+FFFD. A longer
/// name is truncated at a character boundary and ends with `…`.
pub fn truncate_name(name: &[u8]) -> Cow<'_, str> {
    let name = String::from_utf8_lossy(name);
    if name.len() <= MAX_NAME_BYTES {
        return name;
    }
    let end = name.floor_char_boundary(MAX_NAME_BYTES - ELLIPSIS.len());
    [&name[..end], ELLIPSIS].concat().into()
}

/// Appends at most `max_bytes` of `text`, which must be below 256.
pub(super) fn write_text(text: &str, max_bytes: usize, out: &mut Vec<u8>) {
    let length = text.floor_char_boundary(max_bytes);
    out.push(length as u8);
    out.extend_from_slice(&text.as_bytes()[..length]);
}

/// Removes one text from the front of `bytes`. Returns `None` if it is incomplete, is not UTF-8 or
/// exceeds `max_bytes`.
pub(super) fn read_text<'a>(bytes: &mut &'a [u8], max_bytes: usize) -> Option<&'a str> {
    let length = usize::from(*bytes.split_off_first()?);
    let text = bytes.split_off(..length).filter(|_| length <= max_bytes)?;
    str::from_utf8(text).ok()
}
