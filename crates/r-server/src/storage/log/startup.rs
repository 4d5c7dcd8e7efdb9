//! Opens the segments that earlier processes wrote.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use r_engine::{BlockHeader, ClockOffset, Span};
use tracing::error;

use super::format::{format_file_name, parse_file_name};
use super::index::{LogIndex, Segment, SegmentFile};
use super::scan::ScannedSegment;
use crate::storage::clock_reading::ClockReading;
use crate::storage::context::StorageContext;
use crate::storage::frame::{ReadError, TRUNCATED_FILE};
use crate::storage::state_dir::StateDir;

const CORRUPT_FILE_NAME: &str = "log.damaged";

/// The segments in a state directory, before their times are converted.
#[derive(Default)]
pub struct StoredLog {
    /// Oldest first. Each has at least one block, and follows the blocks of the previous one.
    segments: Vec<(PathBuf, ScannedSegment)>,
    /// Whether a range or a file was skipped.
    is_corrupt: bool,
    /// The sequence number for the next segment.
    pub next_sequence_number: u64,
}

impl StoredLog {
    /// Scans the segments. Deletes those without a block, and renames those that are unusable.
    ///
    /// # Errors
    ///
    /// A segment is unreadable, has a newer format version, or cannot be deleted or renamed.
    pub fn open(state_dir: &StateDir) -> Result<Self> {
        let file_names = state_dir
            .list_file_names()
            .context("cannot list the state directory")?;
        let mut sequence_numbers: Vec<u64> = file_names
            .iter()
            .filter_map(|file_name| parse_file_name(file_name))
            .collect();
        sequence_numbers.sort_unstable();

        let mut log = Self::default();
        for sequence_number in sequence_numbers {
            log.next_sequence_number = sequence_number.saturating_add(1);
            let path = state_dir.join(&format_file_name(sequence_number));
            log.open_segment(state_dir, &path)
                .with_context(|| format!("cannot use the log segment {}", path.display()))?;
        }
        Ok(log)
    }

    /// Deletes the segments that were last written before `clocks`.
    pub fn delete_segments_before(&mut self, clocks: &ClockReading) -> Result<()> {
        let stale_segments = self
            .segments
            .extract_if(.., |(_, segment)| segment.latest_clocks.is_before(clocks));
        for (path, _) in stale_segments {
            fs::remove_file(&path)
                .with_context(|| format!("cannot delete the log segment {}", path.display()))?;
        }
        Ok(())
    }

    /// Returns the latest clock reading of each segment.
    pub fn list_clock_readings(&self) -> Vec<ClockReading> {
        let segments = self.segments.iter();
        segments.map(|(_, segment)| segment.latest_clocks).collect()
    }

    /// Adds the segments to `index`, and makes that the engine's archive. `replay_start` is the
    /// first block that the snapshot does not replace.
    pub fn attach_to_engine(
        self,
        context: &StorageContext,
        index: &Arc<LogIndex>,
        replay_start: u64,
        compute_offset: impl Fn(ClockReading) -> ClockOffset,
    ) -> Result<()> {
        let gaps = self.list_gaps();
        let mut last_header = None;
        for (path, mut segment) in self.segments {
            let clock_offset = compute_offset(segment.latest_clocks);
            for extent in &mut segment.extents {
                extent.span = Span::from_bytes(&extent.span.to_bytes(), clock_offset);
            }
            if let Some(header) = &segment.last_header {
                last_header = Some(BlockHeader::decode(header, clock_offset)?);
            }
            index.push_segment(Segment {
                end_block: get_block_range(&segment).end,
                file: Arc::new(SegmentFile::new(path, segment.header, clock_offset)),
                file_bytes: segment.file_bytes,
                extents: Arc::new(segment.extents),
            });
        }
        let engine = &context.engine;
        engine.attach_archive(index.clone(), last_header.as_ref());

        // Compaction leaves gaps before `replay_start`, and has already recorded those.
        let now = context.now();
        for gap in gaps {
            if self.is_corrupt || gap.end > replay_start {
                engine.record_discarded(&Span::for_unknown(gap, now), now.monotonic);
            }
        }
        if self.is_corrupt {
            index.record_loss();
        }
        Ok(())
    }

    /// Returns the ranges of block numbers that are missing before the last stored block.
    fn list_gaps(&self) -> Vec<Range<u64>> {
        let mut gaps = Vec::new();
        let mut expected_block = 0;
        for extent in self
            .segments
            .iter()
            .flat_map(|(_, segment)| &segment.extents)
        {
            if extent.span.blocks.start > expected_block {
                gaps.push(expected_block..extent.span.blocks.start);
            }
            expected_block = extent.span.blocks.end;
        }
        gaps
    }

    fn open_segment(&mut self, state_dir: &StateDir, path: &Path) -> Result<()> {
        let end_block = self
            .segments
            .last()
            .map_or(0, |(_, segment)| get_block_range(segment).end);
        let cause = match ScannedSegment::read(path) {
            // The process was killed during its first write to the file.
            Err(ReadError::Corrupt(TRUNCATED_FILE)) => return Ok(fs::remove_file(path)?),
            Ok(segment) if segment.extents.is_empty() => return Ok(fs::remove_file(path)?),

            Ok(segment) if get_block_range(&segment).start < end_block => {
                "its blocks overlap those of the previous segment"
            }
            Ok(segment) => {
                if segment.corrupt_bytes > 0 {
                    self.is_corrupt = true;
                    error!(
                        path = %path.display(),
                        skipped_bytes = segment.corrupt_bytes,
                        "part of the operation log is corrupt; skipping it"
                    );
                }
                self.segments.push((path.to_owned(), segment));
                return Ok(());
            }
            Err(ReadError::Corrupt(cause)) => cause,
            Err(ReadError::Io(error)) => return Err(error.into()),
            Err(error @ ReadError::UnsupportedVersion { .. }) => bail!(
                "{error}; run the newer release, or move the snapshot and the log away so that \
                 this node synchronizes from its peers"
            ),
        };

        let corrupt_path = state_dir.join(CORRUPT_FILE_NAME);
        fs::rename(path, &corrupt_path)?;
        self.is_corrupt = true;
        error!(
            path = %path.display(),
            cause,
            moved_to = %corrupt_path.display(),
            "a segment of the operation log is corrupt; skipping it"
        );
        Ok(())
    }
}

fn get_block_range(segment: &ScannedSegment) -> Range<u64> {
    match (segment.extents.first(), segment.extents.last()) {
        (Some(first), Some(last)) => first.span.blocks.start..last.span.blocks.end,
        _ => 0..0,
    }
}
