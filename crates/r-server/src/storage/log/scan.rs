//! Finds the blocks in a segment file at startup.

use std::fs::File;
use std::io::{self, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use r_engine::{BlockHeader, ClockOffset};

use super::extent::{Extent, add_block};
use super::format::{EncodedBlockHeader, Frame, FrameBody, SegmentHeader};
use crate::storage::clock_reading::ClockReading;
use crate::storage::frame::ReadError;

/// The contents of a segment file, with the writer's times.
pub struct ScannedSegment {
    pub header: SegmentHeader,
    pub file_bytes: u64,
    /// When the last valid frame was written.
    pub latest_clocks: ClockReading,
    pub extents: Vec<Extent>,
    /// `None` if the segment has no valid block.
    pub last_header: Option<EncodedBlockHeader>,
    /// The size of the invalid ranges that precede a valid frame. An invalid range at the end of
    /// the file is not counted, because a crash during a write leaves one.
    pub corrupt_bytes: u64,
}

impl ScannedSegment {
    /// Reads the index frame of the segment at `path`, or else all of its frames.
    pub fn read(path: &Path) -> Result<Self, ReadError> {
        let mut file = File::open(path)?;
        let header = SegmentHeader::read(&mut file)?;
        let offsets = file.stream_position()?..file.metadata()?.len();
        let mut segment = Self {
            latest_clocks: header.clocks,
            header,
            file_bytes: offsets.end,
            extents: Vec::new(),
            last_header: None,
            corrupt_bytes: 0,
        };

        if !segment.try_read_index(&file, offsets.clone())? {
            segment.scan_frames(&read_range(&file, offsets)?);
        }
        Ok(segment)
    }

    /// Returns whether the file ends with a valid index frame, whose last field is its own offset.
    fn try_read_index(&mut self, file: &File, offsets: Range<u64>) -> io::Result<bool> {
        let mut last_field = [0; size_of::<u64>()];
        file.read_exact_at(&mut last_field, offsets.end - size_of::<u64>() as u64)?;
        let index_offset = u64::from_le_bytes(last_field);
        if !offsets.contains(&index_offset) {
            return Ok(false);
        }

        let bytes = read_range(file, index_offset..offsets.end)?;
        let Ok(Frame {
            clocks,
            body:
                FrameBody::Index {
                    last_header,
                    extents,
                },
        }) = self.header.split_frame(&mut bytes.as_slice())
        else {
            return Ok(false);
        };
        self.latest_clocks = clocks;
        self.last_header = Some(*last_header);
        self.extents = extents;
        Ok(true)
    }

    /// Indexes every valid block in `input`, which extends to the end of the file.
    fn scan_frames(&mut self, mut input: &[u8]) {
        let mut skipped_bytes = 0;
        while !input.is_empty() {
            let start_offset = self.file_bytes - input.len() as u64;
            let Ok(frame) = self.header.split_frame(&mut input) else {
                let Some(distance) = self.header.find_next_frame(input) else {
                    return;
                };
                skipped_bytes += distance as u64;
                input = &input[distance..];
                continue;
            };

            let end_offset = self.file_bytes - input.len() as u64;
            self.corrupt_bytes += std::mem::take(&mut skipped_bytes);
            self.latest_clocks = frame.clocks;
            if let FrameBody::Block { header, .. } = frame.body {
                match BlockHeader::decode(header, ClockOffset::ZERO) {
                    Ok(decoded) => {
                        add_block(&mut self.extents, &decoded.span, start_offset..end_offset);
                        self.last_header = Some(*header);
                    }
                    Err(_) => self.corrupt_bytes += end_offset - start_offset,
                }
            }
        }
    }
}

pub fn read_range(file: &File, offsets: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (offsets.end - offsets.start) as usize];
    file.read_exact_at(&mut bytes, offsets.start)?;
    Ok(bytes)
}
