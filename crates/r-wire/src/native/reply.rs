//! The reply to a native PDU.

use super::block_result::{BlockResult, BlockResults};
use super::request::{NativeBatch, NativeRequest};
use super::section::{Operation, SectionHeader, iter_sections, read_chunk};
use crate::pdu::{Malformed, PduHeader, pdu_type};
use crate::tlv::Tlvs;

const PROCESSED_STATUS: u8 = 0;
const UNSUPPORTED_STATUS: u8 = 1;

/// A server's reply to a [`NativeBatch`], with one section for each request.
#[derive(Clone, Copy, Debug)]
pub struct NativeReply<'a> {
    tlvs: &'a [u8],
}

/// The result of one [`NativeRequest`] that the server processed.
#[derive(Clone, Copy, Debug)]
pub struct NativeResult<'a> {
    /// The request's operation.
    pub operation: Operation,
    /// One result for each of the request's blocks, in order.
    pub blocks: BlockResults<'a>,
    latencies: &'a [[u8; 4]],
}

impl<'a> NativeResult<'a> {
    /// Appends a section to `out`. Only a check has `guard_latencies_ms`.
    #[inline(always)]
    pub fn encode(
        operation: Operation,
        guard_latencies_ms: impl ExactSizeIterator<Item = u32>,
        results: impl ExactSizeIterator<Item = BlockResult>,
        out: &mut Vec<u8>,
    ) {
        SectionHeader::new(operation, PROCESSED_STATUS, results.len()).encode(out, |out| {
            if operation == Operation::Check {
                out.push(guard_latencies_ms.len() as u8);
                for latency_ms in guard_latencies_ms {
                    out.extend_from_slice(&latency_ms.to_le_bytes());
                }
            }
            for result in results {
                result.write(operation, out);
            }
        });
    }

    /// Appends the section that answers a [`NativeRequest::Unsupported`].
    pub fn encode_unsupported(out: &mut Vec<u8>) {
        let header = SectionHeader {
            operation_code: 0,
            flags: UNSUPPORTED_STATUS,
            block_count: 0,
        };
        header.encode(out, |_| ());
    }

    /// Decodes a section that [`NativeReply::iter_sections`] has yielded. Returns `None` if the
    /// server did not process the request, or the section is invalid.
    #[inline]
    pub fn decode(section: &'a [u8]) -> Option<Self> {
        let (header, mut body) = SectionHeader::decode(section)?;
        let operation = Operation::from_repr(header.operation_code)?;
        if header.flags != PROCESSED_STATUS {
            return None;
        }

        let mut guard_count = 0;
        if operation == Operation::Check {
            [guard_count] = read_chunk(&mut body)?;
        }
        let (latencies, _) = body.split_off(..usize::from(guard_count) * 4)?.as_chunks();
        Some(Self {
            operation,
            blocks: BlockResults::decode(operation, body, header.block_count)?,
            latencies,
        })
    }

    /// Yields the latency of each of a check's guards. A guard passes if it is below its threshold.
    #[inline]
    pub fn iter_guard_latencies_ms(&self) -> impl ExactSizeIterator<Item = u32> + use<'a> {
        self.latencies.iter().copied().map(u32::from_le_bytes)
    }

    /// Returns whether this result has the operation of `request`, and as many guards and blocks.
    #[inline]
    pub fn matches_request(&self, request: &NativeRequest<'_>) -> bool {
        let guard_count = match request {
            NativeRequest::Check(check) => check.guards.len(),
            _ => 0,
        };
        self.latencies.len() == guard_count
            && request.get_blocks().is_some_and(|(operation, blocks)| {
                operation == self.operation && blocks.len() == self.blocks.len()
            })
    }
}

impl<'a> NativeReply<'a> {
    /// Appends a native reply PDU to `out`, with the sections that `write_sections` appends.
    #[inline]
    pub fn encode(out: &mut Vec<u8>, write_sections: impl FnOnce(&mut Vec<u8>)) {
        let header = PduHeader {
            pdu_type: pdu_type::NATIVE_REPLY,
            dedup_ttl_ms: 0,
            counts: [0, 0],
        };
        header.encode(out, write_sections);
    }

    /// Decodes a native reply PDU.
    ///
    /// # Errors
    ///
    /// Fails if `pdu` has another PDU type, or if its sizes are inconsistent.
    #[inline]
    pub fn decode(pdu: &'a [u8]) -> Result<Self, Malformed> {
        let (header, tlvs) = PduHeader::decode(pdu)?;
        if header.pdu_type != pdu_type::NATIVE_REPLY {
            return Err(Malformed);
        }
        Tlvs::decode(tlvs)?;
        Ok(Self { tlvs })
    }

    /// Yields the encoded section of each result, in wire order.
    #[inline]
    pub fn iter_sections(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        iter_sections(self.tlvs)
    }

    /// Decodes the results in wire order. See [`NativeResult::decode`].
    #[inline]
    pub fn iter_results(&self) -> impl Iterator<Item = Option<NativeResult<'a>>> + use<'a> {
        self.iter_sections().map(NativeResult::decode)
    }

    /// Returns whether this reply has one section for each request of `batch`, and each processed
    /// result [matches](NativeResult::matches_request) its request.
    pub fn matches_batch(&self, batch: &NativeBatch<'_>) -> bool {
        let mut results = self.iter_results();
        let has_all_results = batch.iter_requests().all(|request| {
            results
                .next()
                .is_some_and(|result| result.is_none_or(|result| result.matches_request(&request)))
        });
        has_all_results && results.next().is_none()
    }
}
