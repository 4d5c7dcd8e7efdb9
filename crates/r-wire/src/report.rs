//! The report PDU: latency samples that a client sends to trackers.

use bytes::BufMut;

use crate::block::{Block, Blocks, Layout};
use crate::dialect::Dialect;
use crate::pdu::{Malformed, PDU_HEADER_BYTES, PduHeader, pdu_type, read_u32, saturate_to_u16};
use crate::request::Tracker;

/// One latency measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// The tracker that records the sample.
    pub tracker: Tracker,
    /// The measured latency.
    pub observed_ms: u32,
}

/// A decoded batch of latency samples. Servers do not reply to it.
#[derive(Clone, Copy, Debug)]
pub struct Report<'a> {
    /// The samples, oldest first.
    pub samples: Blocks<'a, Sample>,
}

impl<'a> Report<'a> {
    /// The number of samples that fit in a PDU of `pdu_bytes`.
    pub fn capacity(dialect: Dialect, pdu_bytes: usize) -> usize {
        pdu_bytes.saturating_sub(PDU_HEADER_BYTES) / Sample::size(dialect.into())
    }

    /// Appends a report PDU to `out`.
    pub fn encode(dialect: Dialect, samples: &[Sample], out: &mut Vec<u8>) {
        let header = PduHeader {
            pdu_type: pdu_type::REPORT,
            dedup_ttl_ms: 0,
            counts: [saturate_to_u16(samples.len()), 0],
        };

        header.encode(out, |out| {
            for sample in samples {
                sample.tracker.write(dialect, out);
                out.put_u32_le(sample.observed_ms);
            }
        });
    }

    /// Infers the layout from the length of `body`: samples are larger in dialect A than in B and
    /// T, whose reports are identical.
    pub(crate) fn decode(header: &PduHeader, mut body: &'a [u8]) -> Result<Self, Malformed> {
        let sample_count = header.counts[0];
        let layout = [Dialect::B, Dialect::A]
            .map(Layout::from)
            .into_iter()
            .find(|&layout| usize::from(sample_count) * Sample::size(layout) == body.len())
            .ok_or(Malformed)?;

        Ok(Self {
            samples: Blocks::split_from(&mut body, sample_count, layout)?,
        })
    }
}

impl Block for Sample {
    fn size(layout: Layout) -> usize {
        Tracker::size(layout.dialect) + 4
    }

    #[inline]
    fn read(bytes: &[u8], layout: Layout) -> Self {
        Self {
            tracker: Tracker::read(bytes, layout.dialect),
            observed_ms: read_u32(bytes, bytes.len() - 4),
        }
    }
}
