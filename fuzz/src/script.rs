//! The input encoding that all targets share.
//!
//! An input is a *script*: a list of parts, each a postcard-encoded step followed by a payload.
//! Parts are delimited by a separator instead of a length, so a mutation of one part leaves the
//! others intact.
//!
//! postcard identifies variants and fields by position. Reordering those of a step type changes the
//! meaning of the inputs in `findings/` and in any saved corpus.

use serde::Serialize;
use serde::de::DeserializeOwned;

const SEPARATOR: [u8; 4] = *b"\n==\n";

/// Bounds the run time of one input.
const MAX_PARTS: usize = 128;

/// Returns each step of `input` with its payload. Parts that do not decode are skipped.
pub fn decode_steps<Step: DeserializeOwned>(input: &[u8]) -> impl Iterator<Item = (Step, &[u8])> {
    let mut remaining = Some(input);
    let parts = std::iter::from_fn(move || {
        let bytes = remaining?;
        let end = bytes
            .array_windows()
            .position(|window| *window == SEPARATOR);
        remaining = end.map(|end| &bytes[end + SEPARATOR.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    });

    parts
        .take(MAX_PARTS)
        .filter_map(|part| postcard::take_from_bytes(part).ok())
}

pub fn encode_steps<Step: Serialize>(steps: impl IntoIterator<Item = (Step, Vec<u8>)>) -> Vec<u8> {
    let parts: Vec<_> = steps
        .into_iter()
        .map(|(step, payload)| [postcard::to_vec(&step).unwrap(), payload].concat())
        .collect();
    parts.join(&SEPARATOR[..])
}

/// Pairs `step` with an empty payload.
pub fn without_payload<Step>(step: Step) -> (Step, Vec<u8>) {
    (step, Vec::new())
}

/// Truncates `message` to `max_length`, pads it with zeros to the length of `mask`, and XORs it
/// with `mask`. The fuzzer can thus change a few bits of a valid message, or replace all of it.
pub fn mutate_message(message: &mut Vec<u8>, max_length: u16, mask: &[u8]) {
    message.truncate(max_length.into());
    message.resize(message.len().max(mask.len()), 0);
    for (byte, mask_byte) in message.iter_mut().zip(mask) {
        *byte ^= mask_byte;
    }
}
