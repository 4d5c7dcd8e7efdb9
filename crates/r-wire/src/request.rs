//! The request PDU and its blocks: guards and resources.

use bytes::BufMut;

use crate::block::{Block, Blocks, Layout};
use crate::dialect::Dialect;
use crate::id::{BucketId, TrackerId};
use crate::pdu::{Malformed, PduHeader, pdu_type, read_array, read_u16, read_u32, saturate_to_u16};
use crate::tlv::{Options, Tlvs};

/// The size of a resource block, in both a request and a reply.
pub(crate) const RESOURCE_BYTES: usize = 28;

/// The metrics label of an operator's peek. A request that has it and no cost is not counted as a
/// decision.
pub const INSPECTION_LABEL: &str = "r-ctl.inspection";

/// A latency tracker's ID and settings. A tracker keeps recent latency samples, which guards read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracker {
    /// The tracker's ID.
    pub id: TrackerId,
    /// The age at which a sample expires.
    pub ttl_ms: u32,
    /// How many of the newest samples determine the tracker's latency.
    pub max_samples: u32,
    /// Encoded in dialect A only. It decodes as 0 in the other dialects.
    pub buffer_size: u32,
    /// The tracker's latency is 0 while it has fewer unexpired samples than this.
    pub min_samples: u32,
}

/// A condition that refuses the request when a tracker's latency reaches a threshold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    /// The tracker to read.
    pub tracker: Tracker,
    /// The guard passes if `latency_ms` is below this value.
    pub threshold_ms: u32,
    /// In a reply, the tracker's latency. In a request, 0.
    pub latency_ms: u32,
}

/// A request for tokens from one bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resource {
    /// The bucket to charge.
    pub id: BucketId,
    /// The sliding window's length, in [the dialect's window unit](Dialect::window_unit_ms).
    pub window: u32,
    /// The maximum number of tokens that the bucket grants in one window.
    pub limit: u32,
    /// The cost. A cost of 0 reads the bucket without charging it.
    pub tokens: u16,
}

/// A decoded admission request. It is atomic: the server grants it only if every guard passes and
/// every resource has enough tokens, and otherwise charges nothing.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The dialect to reply in. Without guards, A and B have the same encoding, which decodes as B.
    pub dialect: Dialect,
    /// How long the server should answer duplicates with the original reply.
    pub dedup_ttl_ms: u32,
    /// The guards, in wire order.
    pub guards: Blocks<'a, Guard>,
    /// The resources, in wire order.
    pub resources: Blocks<'a, Resource>,
    /// The metrics label, which is not necessarily UTF-8.
    pub label: Option<&'a [u8]>,
    /// The requested extensions.
    pub options: Options,
}

impl<'a> Request<'a> {
    /// Appends a request PDU to `out`.
    pub fn encode(
        dialect: Dialect,
        dedup_ttl_ms: u32,
        guards: &[Guard],
        resources: &[Resource],
        label: Option<&[u8]>,
        options: Options,
        out: &mut Vec<u8>,
    ) {
        let header = PduHeader {
            pdu_type: match dialect {
                Dialect::A | Dialect::B => pdu_type::REQUEST,
                Dialect::T => pdu_type::REQUEST_T,
            },
            dedup_ttl_ms,
            counts: [guards.len(), resources.len()].map(saturate_to_u16),
        };

        header.encode(out, |out| {
            for guard in guards {
                guard.write(dialect, out);
            }
            for resource in resources {
                resource.write(out);
            }
            Tlvs { label, options }.encode(out);
        });
    }

    /// Detects the dialect and decodes `body`.
    ///
    /// Dialects A and B share a PDU type. A request is B if it decodes as B with `latency_ms` 0 in
    /// every guard, and otherwise A. (An A guard that is read as B has its threshold in that
    /// field.)
    #[inline]
    pub(crate) fn decode(header: &PduHeader, body: &'a [u8]) -> Result<Self, Malformed> {
        if header.pdu_type == pdu_type::REQUEST_T {
            return Self::decode_as(Dialect::T, header, body);
        }

        match Self::decode_as(Dialect::B, header, body) {
            Ok(request) if request.guards.iter().all(|guard| guard.latency_ms == 0) => Ok(request),
            _ => Self::decode_as(Dialect::A, header, body),
        }
    }

    #[inline]
    fn decode_as(
        dialect: Dialect,
        header: &PduHeader,
        mut body: &'a [u8],
    ) -> Result<Self, Malformed> {
        let guards = Blocks::split_from(&mut body, header.counts[0], dialect.into())?;
        let resources = Blocks::split_from(&mut body, header.counts[1], dialect.into())?;
        let Tlvs { label, options } = Tlvs::decode(body)?;

        Ok(Self {
            dialect,
            dedup_ttl_ms: header.dedup_ttl_ms,
            guards,
            resources,
            label,
            options,
        })
    }
}

impl Tracker {
    /// The encoded size in bytes. A tracker is the first part of a guard block or a sample block.
    pub(crate) fn size(dialect: Dialect) -> usize {
        if dialect.has_buffer_size() { 32 } else { 28 }
    }

    #[inline]
    pub(crate) fn read(bytes: &[u8], dialect: Dialect) -> Self {
        Self {
            id: TrackerId(read_array(bytes, 0)),
            ttl_ms: read_u32(bytes, 16),
            max_samples: read_u32(bytes, 20),
            buffer_size: if dialect.has_buffer_size() {
                read_u32(bytes, 24)
            } else {
                0
            },
            min_samples: read_u32(bytes, Self::size(dialect) - 4),
        }
    }

    #[inline]
    pub(crate) fn write(&self, dialect: Dialect, out: &mut Vec<u8>) {
        out.put_slice(&self.id.0);
        out.put_u32_le(self.ttl_ms);
        out.put_u32_le(self.max_samples);
        if dialect.has_buffer_size() {
            out.put_u32_le(self.buffer_size);
        }
        out.put_u32_le(self.min_samples);
    }
}

impl Guard {
    /// Whether `latency_ms` is below `threshold_ms`.
    pub fn passes(&self) -> bool {
        self.latency_ms < self.threshold_ms
    }

    #[inline]
    pub(crate) fn write(&self, dialect: Dialect, out: &mut Vec<u8>) {
        self.tracker.write(dialect, out);
        out.put_u32_le(self.threshold_ms);
        out.put_u32_le(self.latency_ms);
    }
}

impl Block for Guard {
    fn size(layout: Layout) -> usize {
        Tracker::size(layout.dialect) + 8
    }

    #[inline]
    fn read(bytes: &[u8], layout: Layout) -> Self {
        Self {
            tracker: Tracker::read(bytes, layout.dialect),
            threshold_ms: read_u32(bytes, bytes.len() - 8),
            latency_ms: read_u32(bytes, bytes.len() - 4),
        }
    }
}

impl Resource {
    fn write(&self, out: &mut Vec<u8>) {
        out.put_slice(&self.id.0);
        out.put_u32_le(self.window);
        out.put_u32_le(self.limit);
        out.put_u16_le(self.tokens);
        out.put_u16_le(0); // Padding.
    }
}

impl Block for Resource {
    fn size(_: Layout) -> usize {
        RESOURCE_BYTES
    }

    #[inline]
    fn read(bytes: &[u8], _: Layout) -> Self {
        // One bounds check here lets the compiler omit those of the fields.
        let bytes = &bytes[..RESOURCE_BYTES];
        Self {
            id: BucketId(read_array(bytes, 0)),
            window: read_u32(bytes, 16),
            limit: read_u32(bytes, 20),
            tokens: read_u16(bytes, 24),
        }
    }
}
