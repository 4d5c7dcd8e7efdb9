//! Appends the engine's blocks to segment files, and syncs those to disk.

use std::fs::{self, File};
use std::io::{self, IoSlice, Write};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use r_engine::{Block, ClockOffset, LocalTime};

use super::format::{EncodedBlockHeader, SegmentHeader, format_file_name};
use super::index::{LogIndex, SegmentFile};
use crate::storage::context::StorageContext;

/// The active segment is evicted from the page cache in multiples of this size, so that an append
/// never has to read the last page back.
const EVICTION_ALIGNMENT_BYTES: u64 = 2 << 20;

/// Writes the log. A commit makes blocks survive the process, and a sync makes them survive the
/// host. A commit never waits for a sync.
pub struct LogWriter {
    context: Arc<StorageContext>,
    index: Arc<LogIndex>,
    /// A segment is closed once it has this size.
    segment_bytes: u64,
    state: Mutex<WriterState>,
    /// Held during a sync.
    sync_lock: Mutex<()>,
    synced_at_us: AtomicU64,
    operations_end: AtomicU64,
    is_failing: AtomicBool,
    failure_count: AtomicU64,
}

#[derive(Default)]
struct WriterState {
    /// `None` until the first block of the next segment.
    active: Option<ActiveSegment>,
    next_sequence_number: u64,
    /// Every operation before this time is written, or the engine has counted an unlogged change.
    committed_at: LocalTime,
    unsynced_bytes: u64,
    /// The files of the segments that have ended since the last sync.
    unsynced_files: Vec<Arc<File>>,
    has_new_file: bool,
}

struct ActiveSegment {
    segment_file: Arc<SegmentFile>,
    file: Arc<File>,
    file_bytes: u64,
    /// `None` until a block is written.
    last_header: Option<EncodedBlockHeader>,
}

impl LogWriter {
    pub fn new(context: Arc<StorageContext>, index: Arc<LogIndex>, segment_bytes: u64) -> Self {
        Self {
            context,
            index,
            segment_bytes,
            state: Mutex::default(),
            sync_lock: Mutex::default(),
            synced_at_us: AtomicU64::new(0),
            operations_end: AtomicU64::new(0),
            is_failing: AtomicBool::new(false),
            failure_count: AtomicU64::new(0),
        }
    }

    pub fn set_next_sequence_number(&self, sequence_number: u64) {
        self.state.lock().next_sequence_number = sequence_number;
    }

    /// Every operation before this time was synced, unless a loss or an unlogged change is counted.
    pub fn synced_at(&self) -> LocalTime {
        LocalTime::from_micros(self.synced_at_us.load(SeqCst))
    }

    /// The number after that of the last block with operations that a commit tried to write.
    pub fn operations_end(&self) -> u64 {
        self.operations_end.load(SeqCst)
    }

    /// Whether the last commit failed.
    pub fn is_failing(&self) -> bool {
        self.is_failing.load(SeqCst)
    }

    /// The number of commits and syncs that failed.
    pub fn failure_count(&self) -> u64 {
        self.failure_count.load(SeqCst)
    }

    /// Writes the blocks that the engine has not stored yet, and returns the size of their
    /// operations. After an error, the next call retries the remaining blocks in a new segment.
    pub fn commit(&self) -> io::Result<u64> {
        let mut state = self.state.lock();
        let started_at = self.context.now().monotonic;
        let blocks = self.context.engine.commit_log(started_at);
        if let Some(block) = blocks.iter().rfind(|block| !block.operations.is_empty()) {
            self.operations_end
                .store(block.header.span.blocks.end, SeqCst);
        }

        let result = blocks
            .iter()
            .try_for_each(|block| self.append_block(&mut state, block));
        self.is_failing.store(result.is_err(), SeqCst);
        if let Err(error) = result {
            self.failure_count.fetch_add(1, SeqCst);
            state.abandon_segment();
            return Err(error);
        }
        state.committed_at = started_at;
        Ok(blocks
            .iter()
            .map(|block| block.operations.len() as u64)
            .sum())
    }

    /// Syncs all committed blocks to disk, and returns the size of those that were not synced yet.
    pub fn sync(&self) -> io::Result<u64> {
        let _guard = self.sync_lock.lock();
        let mut state = self.state.lock();
        let committed_at = state.committed_at;
        let unsynced_bytes = mem::take(&mut state.unsynced_bytes);
        let has_new_file = mem::take(&mut state.has_new_file);
        let ended_files = mem::take(&mut state.unsynced_files);
        let active = state.active.as_ref().filter(|_| unsynced_bytes > 0);
        let active = active.map(|active| (active.file.clone(), active.file_bytes));
        drop(state);

        let sync_files = || {
            for file in ended_files {
                sync_and_evict(&file, i64::MAX.cast_unsigned())?;
            }
            if let Some((file, file_bytes)) = active {
                sync_and_evict(&file, file_bytes - file_bytes % EVICTION_ALIGNMENT_BYTES)?;
            }
            if has_new_file {
                self.context.state_dir.sync_entries()?;
            }
            Ok(())
        };
        if let Err(error) = sync_files() {
            // The kernel reports a writeback error only once, so a retry would prove nothing.
            self.failure_count.fetch_add(1, SeqCst);
            self.index.record_loss();
            self.state.lock().abandon_segment();
            return Err(error);
        }
        self.synced_at_us.store(committed_at.as_micros(), SeqCst);
        Ok(unsynced_bytes)
    }

    /// Commits and syncs. It syncs the earlier blocks even if the commit fails.
    pub fn flush(&self) -> io::Result<()> {
        self.commit().and(self.sync()).map(drop)
    }

    /// Ends the active segment, if there is one.
    pub fn close_segment(&self) {
        self.close_active_segment(&mut self.state.lock());
    }

    fn append_block(&self, state: &mut WriterState, block: &Block) -> io::Result<()> {
        let engine = &self.context.engine;
        if let Some(active) = &state.active
            && (active.file_bytes >= self.segment_bytes
                || active.segment_file.header.tenant_names.len() < engine.count_tenants())
        {
            self.close_active_segment(state);
        }
        let active = match &mut state.active {
            Some(active) => active,
            None => self.create_segment(state)?,
        };

        let header = block.header.encode();
        let prefix = active.segment_file.header.encode_block_prefix(
            &self.context.read_clocks(),
            &header,
            &block.operations,
        )?;
        let start_offset = active.file_bytes;
        let written_bytes = active.append([&prefix, &block.operations])?;
        active.last_header = Some(header);

        let span = &block.header.span;
        self.index
            .add_block(&active.segment_file, span, start_offset..active.file_bytes);
        engine.confirm_stored(span.blocks.end);
        state.unsynced_bytes += written_bytes;
        Ok(())
    }

    fn create_segment<'a>(&self, state: &'a mut WriterState) -> io::Result<&'a mut ActiveSegment> {
        let header = SegmentHeader {
            clocks: self.context.read_clocks(),
            sync_marker: getrandom::u64().map_err(io::Error::other)?.to_le_bytes(),
            tenant_names: self.context.engine.list_tenant_names(),
        };
        let encoded_header = header.encode()?;

        let file_name = format_file_name(state.next_sequence_number);
        state.next_sequence_number = state.next_sequence_number.saturating_add(1);
        let file = self.context.state_dir.create_file(&file_name)?;
        state.has_new_file = true;

        let path = self.context.state_dir.join(&file_name);
        let active = state.active.insert(ActiveSegment {
            segment_file: Arc::new(SegmentFile::new(path, header, ClockOffset::ZERO)),
            file: Arc::new(file),
            file_bytes: 0,
            last_header: None,
        });
        active.append([&encoded_header])?;
        Ok(active)
    }

    fn close_active_segment(&self, state: &mut WriterState) {
        if let Some(active) = &mut state.active {
            // Without the index frame, the next start only has to scan the segment.
            let _ = self.append_index(active);
        }
        state.abandon_segment();
    }

    fn append_index(&self, active: &mut ActiveSegment) -> io::Result<()> {
        let extents = self
            .index
            .update_segment(&active.segment_file, |segment| segment.extents.clone());
        let (Some(extents), Some(last_header)) = (extents, &active.last_header) else {
            return Ok(());
        };

        let frame = active.segment_file.header.encode_index(
            &self.context.read_clocks(),
            last_header,
            &extents,
            active.file_bytes,
        )?;
        active.append([&frame])?;
        self.index.update_segment(&active.segment_file, |segment| {
            segment.file_bytes = active.file_bytes;
        });
        Ok(())
    }
}

impl WriterState {
    /// Stops using the active segment, without writing to it. Deletes it if it has no block.
    fn abandon_segment(&mut self) {
        match self.active.take() {
            Some(active) if active.last_header.is_some() => self.unsynced_files.push(active.file),
            Some(active) => _ = fs::remove_file(&active.segment_file.path),
            None => {}
        }
    }
}

impl ActiveSegment {
    /// Appends `parts`, normally with one system call, and returns their total size. After an
    /// error, the segment must not be appended to again.
    fn append<const N: usize>(&mut self, parts: [&[u8]; N]) -> io::Result<u64> {
        if let Err(error) = write_all_vectored(&self.file, &mut parts.map(IoSlice::new)) {
            // On a full disk, a partial frame would hold space that the snapshot needs.
            let _ = self.file.set_len(self.file_bytes);
            return Err(error);
        }
        let written_bytes = parts.iter().map(|part| part.len() as u64).sum();
        self.file_bytes += written_bytes;
        Ok(written_bytes)
    }
}

/// `Write::write_all_vectored` is unstable.
fn write_all_vectored(mut file: &File, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
    while !slices.is_empty() {
        match file.write_vectored(slices) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written_bytes) => IoSlice::advance_slices(&mut slices, written_bytes),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Syncs `file`, and evicts its first `evicted_bytes` from the page cache. They are rarely read,
/// and would otherwise fill the node's memory cgroup.
fn sync_and_evict(file: &File, evicted_bytes: u64) -> io::Result<()> {
    file.sync_data()?;
    #[cfg(target_os = "linux")]
    if let Some(length) = std::num::NonZero::new(evicted_bytes) {
        let _ = rustix::fs::fadvise(file, 0, Some(length), rustix::fs::Advice::DontNeed);
    }
    Ok(())
}
