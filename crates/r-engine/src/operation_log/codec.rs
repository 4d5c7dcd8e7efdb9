//! The encoding of operations in a block, which `docs/internals/formats.md` specifies.
//!
//! Consecutive operations mostly differ only in their IDs. So each is divided into 4-byte words, and
//! only those that differ from the previous operation's are stored. The codec does not parse PDUs.

use r_wire::RequestId;

use super::operation::{Operation, Source};
use crate::corrupt_chunk::CorruptChunk;
use crate::prefetch::prefetch_value;
use crate::time::LocalTime;

/// The size of an operation's fields other than its PDU, before encoding.
pub const HEADER_BYTES: usize = size_of::<RequestId>() + FIELD_WORDS * WORD_BYTES;

const WORD_BYTES: usize = 4;
/// The words of the two times, and one for the tenant index, the PDU's length and the source.
const FIELD_WORDS: usize = 5;
/// Each mask has one bit for each of the following words.
const WORDS_PER_MASK: usize = u8::BITS as usize;
/// Set in the mask of the fields if the operation is compared with zeros, and not with the last one.
const RESTART_FLAG: u8 = 1 << 7;
/// The PDU's length shares a `u16` with the [`Source`].
const LENGTH_BITS: u32 = 12;
/// The lock operations between two appends wait for all stores, so a cache miss would stall them.
const PREFETCH_DISTANCE_BYTES: usize = 192;

const _: () = assert!(Operation::MAX_PDU_BYTES < 1 << LENGTH_BITS);

type Word = [u8; WORD_BYTES];

/// The words with which the next operation is compared.
#[derive(Default)]
struct Reference {
    fields: [Word; FIELD_WORDS],
    /// As long as the longest PDU so far. A shorter one leaves the remaining words unchanged.
    pdu: Vec<Word>,
}

impl Reference {
    fn clear(&mut self) {
        self.fields = Default::default();
        self.pdu.clear();
    }

    #[inline]
    fn reserve_pdu_words(&mut self, word_count: usize) {
        if self.pdu.len() < word_count {
            self.pdu.resize(word_count, Word::default());
        }
    }
}

/// Encodes one sequence of operations. Concatenated sequences decode as one.
#[derive(Default)]
pub struct OperationEncoder {
    bytes: Vec<u8>,
    unencoded_bytes: usize,
    reference: Reference,
}

impl OperationEncoder {
    #[inline]
    pub fn append_operation(&mut self, operation: &Operation<'_>, source: Source) {
        let out = &mut self.bytes;
        let reference = &mut self.reference;
        let flags = if out.is_empty() { RESTART_FLAG } else { 0 };
        let (pdu_words, pdu_tail) = operation.pdu.as_chunks();
        reference.reserve_pdu_words(pdu_words.len());

        out.extend_from_slice(&operation.request_id.0);
        let fields = pack_fields(operation, source);
        encode_words(&fields, &mut reference.fields, flags, out);
        let (chunks, last_words) = pdu_words.as_chunks::<WORDS_PER_MASK>();
        let (previous_chunks, previous_last_words) =
            reference.pdu[..pdu_words.len()].as_chunks_mut::<WORDS_PER_MASK>();
        for (words, previous_words) in chunks.iter().zip(previous_chunks) {
            encode_words(words, previous_words, 0, out);
        }
        if !last_words.is_empty() {
            encode_words(last_words, previous_last_words, 0, out);
        }
        pdu_tail.iter().for_each(|&byte| out.push(byte));

        self.unencoded_bytes += HEADER_BYTES + operation.pdu.len();
        prefetch_value(out.as_ptr_range().end.wrapping_add(PREFETCH_DISTANCE_BYTES));
    }

    #[inline]
    pub fn encoded_bytes(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn unencoded_bytes(&self) -> usize {
        self.unencoded_bytes
    }

    /// Appends the sequence to `out`, and starts a new one.
    pub fn move_to(&mut self, out: &mut Vec<u8>) {
        out.append(&mut self.bytes);
        self.unencoded_bytes = 0;
        self.reference.clear();
    }
}

/// Calls `visit` with each of the operations in `bytes`.
///
/// # Errors
///
/// Fails at the first operation that is truncated or invalid, or for which `visit` fails.
pub fn decode_operations(
    mut bytes: &[u8],
    mut visit: impl FnMut(Source, Operation<'_>) -> Result<(), CorruptChunk>,
) -> Result<(), CorruptChunk> {
    let mut reference = Reference::default();
    let mut pdu = Vec::new();
    while !bytes.is_empty() {
        let (source, operation) =
            decode_operation(&mut bytes, &mut reference, &mut pdu).ok_or(CorruptChunk)?;
        visit(source, operation)?;
    }
    Ok(())
}

#[inline]
fn decode_operation<'a>(
    bytes: &mut &[u8],
    reference: &mut Reference,
    pdu: &'a mut Vec<u8>,
) -> Option<(Source, Operation<'a>)> {
    let request_id = RequestId(split_array(bytes)?);
    if bytes.first()? & RESTART_FLAG != 0 {
        reference.clear();
    }
    decode_words(bytes, &mut reference.fields)?;
    let fields = reference.fields.map(u32::from_le_bytes).map(u64::from);
    let length_and_source = (fields[4] >> u16::BITS) as u16;
    let pdu_bytes = usize::from(length_and_source % (1 << LENGTH_BITS));

    let word_count = pdu_bytes / WORD_BYTES;
    reference.reserve_pdu_words(word_count);
    let pdu_words = &mut reference.pdu[..word_count];
    for words in pdu_words.chunks_mut(WORDS_PER_MASK) {
        decode_words(bytes, words)?;
    }
    pdu.clear();
    pdu.extend_from_slice(pdu_words.as_flattened());
    pdu.extend_from_slice(bytes.split_off(..pdu_bytes % WORD_BYTES)?);

    let operation = Operation {
        tenant_index: fields[4] as u16,
        request_id,
        timestamp_ms: fields[2] | fields[3] << u32::BITS,
        applied_at: LocalTime::from_micros(fields[0] | fields[1] << u32::BITS),
        pdu,
    };
    Source::from_repr(length_and_source >> LENGTH_BITS).map(|source| (source, operation))
}

#[inline]
fn pack_fields(operation: &Operation<'_>, source: Source) -> [Word; FIELD_WORDS] {
    let applied_at_us = operation.applied_at.as_micros();
    let length_and_source = operation.pdu.len() as u32 | (source as u32) << LENGTH_BITS;
    [
        applied_at_us as u32,
        (applied_at_us >> u32::BITS) as u32,
        operation.timestamp_ms as u32,
        (operation.timestamp_ms >> u32::BITS) as u32,
        u32::from(operation.tenant_index) | length_and_source << u16::BITS,
    ]
    .map(u32::to_le_bytes)
}

/// Appends a mask that includes `flags`, and then those `words` that differ from `previous_words`.
#[inline(always)]
fn encode_words(words: &[Word], previous_words: &mut [Word], flags: u8, out: &mut Vec<u8>) {
    // Every word is written, and overwritten by the next if it is unchanged. That needs no branch.
    let start = out.len();
    out.extend_from_slice(&[0; 1 + WORDS_PER_MASK * WORD_BYTES]);
    let (mask_byte, body) = out[start..].split_at_mut(1);
    let (changed_words, _) = body.as_chunks_mut();
    let mut mask = flags;
    let mut changed_count = 0;
    for (index, (word, previous)) in words.iter().zip(previous_words).enumerate() {
        let is_changed = *word != std::mem::replace(previous, *word);
        changed_words[changed_count] = *word;
        changed_count += usize::from(is_changed);
        mask |= u8::from(is_changed) << index;
    }
    mask_byte[0] = mask;
    out.truncate(start + 1 + changed_count * WORD_BYTES);
}

/// Reads a mask, and replaces the `words` that it selects.
#[inline]
fn decode_words(bytes: &mut &[u8], words: &mut [Word]) -> Option<()> {
    let mask = bytes.split_off_first()?;
    for (index, word) in words.iter_mut().enumerate() {
        if mask & 1 << index != 0 {
            *word = split_array(bytes)?;
        }
    }
    Some(())
}

#[inline]
fn split_array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (array, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*array)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use r_wire::MAX_DATAGRAM_BYTES;

    use super::*;

    /// The tenant index, the request ID, the timestamp, the time in microseconds and the PDU.
    type Fields = (u16, [u8; 16], u64, u64, Vec<u8>);

    fn encode_sequence(sequence: &[Fields], encoder: &mut OperationEncoder, out: &mut Vec<u8>) {
        for (tenant_index, request_id, timestamp_ms, applied_at_us, pdu) in sequence {
            let operation = Operation {
                tenant_index: *tenant_index,
                request_id: RequestId(*request_id),
                timestamp_ms: *timestamp_ms,
                applied_at: LocalTime::from_micros(*applied_at_us),
                pdu,
            };
            encoder.append_operation(&operation, Source::Merge);
        }
        encoder.move_to(out);
    }

    fn decode_fields(bytes: &[u8]) -> Result<Vec<Fields>, CorruptChunk> {
        let mut decoded = Vec::new();
        decode_operations(bytes, |source, operation| {
            assert!(source == Source::Merge);
            decoded.push((
                operation.tenant_index,
                operation.request_id.0,
                operation.timestamp_ms,
                operation.applied_at.as_micros(),
                operation.pdu.to_vec(),
            ));
            Ok(())
        })?;
        Ok(decoded)
    }

    /// Most values repeat, so that words are often omitted.
    fn arbitrary_fields() -> impl Strategy<Value = Fields> {
        let time = || prop_oneof![0..2_u64, 0..1_u64 << 60];
        let pdu = prop_oneof![
            5 => prop::collection::vec(0..2_u8, 0..70),
            1 => prop::collection::vec(any::<u8>(), MAX_DATAGRAM_BYTES - 40..=MAX_DATAGRAM_BYTES),
        ];
        let tenant_index = prop_oneof![0..2_u16, any::<u16>()];
        let timestamp_ms = prop_oneof![time(), any::<u64>(), Just(u64::MAX)];
        (tenant_index, any::<[u8; 16]>(), timestamp_ms, time(), pdu)
    }

    proptest! {
        #[test]
        fn concatenated_sequences_round_trip_and_truncation_is_detected(
            sequences in prop::collection::vec(prop::collection::vec(arbitrary_fields(), 1..6), 1..4),
        ) {
            let mut encoder = OperationEncoder::default();
            let mut bytes = Vec::new();
            for sequence in &sequences {
                encode_sequence(sequence, &mut encoder, &mut bytes);
            }

            prop_assert_eq!(decode_fields(&bytes).ok(), Some(sequences.concat()));
            prop_assert!(decode_fields(&bytes[..bytes.len() - 1]).is_err());
        }

        #[test]
        fn corrupt_sequence_expands_by_a_bounded_factor(
            sequence in prop::collection::vec(arbitrary_fields(), 1..6),
            changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..20),
        ) {
            let mut bytes = Vec::new();
            encode_sequence(&sequence, &mut OperationEncoder::default(), &mut bytes);
            for (index, byte) in changes {
                *index.get_mut(&mut bytes) = byte;
            }

            let mut pdu_bytes = 0;
            let _ = decode_operations(&bytes, |_, operation| {
                pdu_bytes += operation.pdu.len();
                Ok(())
            });
            prop_assert!(pdu_bytes <= WORDS_PER_MASK * WORD_BYTES * bytes.len());
        }
    }

    #[test]
    fn operation_that_differs_in_one_bucket_id_takes_35_bytes() {
        let measure_bytes = |count: u8| {
            let create_pdu = |id| [&[7; 12][..], &[id; 16], &[9; 16]].concat();
            let sequence: Vec<_> = (1..=count)
                .map(|id| (3, [id; 16], 1 << 40, 1 << 41, create_pdu(id)))
                .collect();
            let mut bytes = Vec::new();
            encode_sequence(&sequence, &mut OperationEncoder::default(), &mut bytes);
            bytes.len()
        };
        assert_eq!(measure_bytes(11) - measure_bytes(1), 350);
    }
}
