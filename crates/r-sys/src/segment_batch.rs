//! A group of datagrams that the kernel handles as one packet under GSO or GRO.

use crate::route::Route;

/// `UDP_MAX_SEGMENTS` in the oldest kernels that support GSO.
pub const MAX_SEGMENTS: usize = 64;
/// The largest UDP payload over IPv4.
const MAX_BATCH_BYTES: usize = 65_507;

/// One or more datagrams (segments) that have the same route and are contiguous in a buffer. Every
/// segment is `segment_size` bytes long, except that the last may be shorter.
#[derive(Clone, Copy, Debug)]
pub struct SegmentBatch {
    pub route: Route,
    /// The position of the first segment in the buffer.
    pub offset: usize,
    /// The total size of all segments in bytes.
    pub len: usize,
    pub segment_size: usize,
}

impl SegmentBatch {
    /// Describes a single datagram of `len` bytes at `offset`.
    #[inline]
    pub fn from_datagram(route: Route, offset: usize, len: usize) -> Self {
        Self {
            route,
            offset,
            len,
            segment_size: len,
        }
    }

    /// Whether there are several segments, so that sending the batch requires GSO.
    #[inline]
    pub fn needs_gso(&self) -> bool {
        self.len > self.segment_size
    }

    /// Whether a datagram of `datagram_len` bytes can be the next segment. It must be non-empty and
    /// at most `segment_size` long, fit in the kernel's limits, and not follow a short segment.
    #[inline]
    pub fn can_append(&self, datagram_len: usize) -> bool {
        (1..=self.segment_size).contains(&datagram_len)
            && self.len + datagram_len <= MAX_BATCH_BYTES.min(MAX_SEGMENTS * self.segment_size)
            && (self.len as u32).is_multiple_of(self.segment_size as u32)
    }

    /// Returns a single-datagram batch for each segment. `segment_size` must not be 0.
    pub fn split_into_datagrams(self) -> impl Iterator<Item = Self> {
        let end = self.offset + self.len;
        (self.offset..end)
            .step_by(self.segment_size)
            .map(move |offset| {
                Self::from_datagram(self.route, offset, self.segment_size.min(end - offset))
            })
    }
}
