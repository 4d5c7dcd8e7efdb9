//! The cache of recent replies, from which duplicates are answered.
//!
//! Each worker appends to its own log, so caching a reply is a sequential write that causes no
//! cache miss.

use std::ops::RangeInclusive;

use bytes::Buf;
use parking_lot::Mutex;

use crate::time::LocalTime;

/// If there are more workers than this, they share logs.
const MAX_LOGS: usize = 64;
/// The alignment of records, and the unit of offsets.
const WORD_BYTES: usize = 4;
/// Offsets wrap at this value, because a [`ReplyHandle`] also has to store the log index.
const OFFSET_MODULUS: usize = 1 << (u32::BITS - MAX_LOGS.ilog2());
/// Enough for about a million single-bucket replies. When both pages of a log are full, the older
/// one is evicted early, and duplicates of its requests are dropped.
const MAX_PAGE_BYTES: usize = 64 << 20;
/// A record's header: the request's hash (8 bytes), the expiry time (8) and the reply's length (4).
const HEADER_BYTES: usize = 20;
/// A log's memory is freed this long after its last reply has expired.
const IDLE_TIMEOUT_US: u64 = 1_000_000;

/// The location of a cached reply: a log index, and a word offset from the start of that log.
///
/// Offsets wrap, so a handle can become stale. Each record includes its request's hash to detect
/// that.
#[derive(Clone, Copy)]
pub struct ReplyHandle(pub(super) u32);

impl ReplyHandle {
    /// The handle of a request that has no cached reply. A lookup fails because no record has that
    /// request's hash.
    pub const NONE: Self = Self(0);
}

pub struct ReplyCache {
    logs: Box<[AlignedLog]>,
    max_page_bytes: usize,
}

/// Aligned to prevent false sharing between workers.
#[derive(Default)]
#[repr(align(128))]
struct AlignedLog(Mutex<Log>);

/// A double buffer: replies are appended to `current` while those in `previous` expire.
#[derive(Default)]
struct Log {
    previous: Page,
    current: Page,
}

#[derive(Default)]
struct Page {
    /// The word offset of the first record.
    start_offset: usize,
    bytes: Vec<u8>,
    /// When the last of the page's replies expires.
    expires_at: LocalTime,
}

impl Page {
    /// Returns the word offset at which the next record starts.
    #[inline]
    fn end_offset(&self) -> usize {
        (self.start_offset + self.bytes.len() / WORD_BYTES) % OFFSET_MODULUS
    }

    /// Returns the reply at `word_offset` and its expiry time, if a record for `request_hash`
    /// starts there.
    fn find_reply(&self, word_offset: usize, request_hash: u64) -> Option<(&[u8], LocalTime)> {
        let start = word_offset.wrapping_sub(self.start_offset) % OFFSET_MODULUS * WORD_BYTES;
        let (mut header, body) = self.bytes.get(start..)?.split_at_checked(HEADER_BYTES)?;
        let hash = header.get_u64_le();
        let expires_at = LocalTime::from_micros(header.get_u64_le());
        let length = header.get_u32_le() as usize;

        let reply = body.get(..length).filter(|_| hash == request_hash)?;
        Some((reply, expires_at))
    }
}

impl ReplyCache {
    pub fn new(worker_count: usize, max_bytes: usize) -> Self {
        let log_count = worker_count.clamp(1, MAX_LOGS);
        Self {
            logs: (0..log_count).map(|_| AlignedLog::default()).collect(),
            max_page_bytes: MAX_PAGE_BYTES.min(max_bytes / log_count / 2),
        }
    }

    /// Appends `reply` to the worker's log.
    #[inline]
    pub fn insert(
        &self,
        worker_index: usize,
        request_hash: u64,
        reply: &[u8],
        now: LocalTime,
        expires_at: LocalTime,
    ) -> ReplyHandle {
        let log_index = worker_index % MAX_LOGS;
        let Log { previous, current } = &mut *self.logs[log_index].0.lock();
        if previous.expires_at <= now || current.bytes.len() >= self.max_page_bytes {
            std::mem::swap(previous, current);
            current.start_offset = previous.end_offset();
            current.bytes.clear();
            current.expires_at = LocalTime::ZERO;
        }
        let handle = ReplyHandle((current.end_offset() * MAX_LOGS + log_index) as u32);

        let bytes = &mut current.bytes;
        bytes.extend_from_slice(&request_hash.to_le_bytes());
        bytes.extend_from_slice(&expires_at.as_micros().to_le_bytes());
        bytes.extend_from_slice(&(reply.len() as u32).to_le_bytes());
        bytes.extend_from_slice(reply);
        bytes.resize(bytes.len().next_multiple_of(WORD_BYTES), 0);
        current.expires_at = current.expires_at.max(expires_at);
        handle
    }

    /// Appends the reply to `out`, or nothing if it was evicted or its expiry time is outside
    /// `expiry_range`.
    pub fn copy_reply(
        &self,
        ReplyHandle(handle): ReplyHandle,
        request_hash: u64,
        expiry_range: RangeInclusive<LocalTime>,
        out: &mut Vec<u8>,
    ) {
        let word_offset = handle as usize / MAX_LOGS;
        let log_index = handle as usize % MAX_LOGS;

        let log = self.logs[log_index].0.lock();
        let reply = [&log.current, &log.previous]
            .into_iter()
            .find_map(|page| page.find_reply(word_offset, request_hash));
        if let Some((reply, expires_at)) = reply
            && expiry_range.contains(&expires_at)
        {
            out.extend_from_slice(reply);
        }
    }

    /// Frees the pages of idle logs.
    pub fn sweep(&self, now: LocalTime) {
        for AlignedLog(log) in &self.logs {
            let mut log = log.lock();
            if log.previous.expires_at.max(log.current.expires_at) + IDLE_TIMEOUT_US <= now {
                *log = Log::default();
            }
        }
    }
}
