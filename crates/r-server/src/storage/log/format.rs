//! The segment file format, which `docs/internals/formats.md` specifies.
//!
//! A header is followed by one frame for each block. A segment that was closed ends with an index
//! frame, so that startup need not read its blocks.

use std::io::{self, Read};

use bytes::{Buf, BufMut};
use r_engine::{BlockHeader, ClockOffset, Span};

use super::extent::Extent;
use crate::storage::clock_reading::ClockReading;
use crate::storage::frame::{
    FRAME_HEADER_BYTES, INVALID_RECORD, ReadError, encode_frame_header, read_frame, read_preamble,
    split_frame, write_frame, write_preamble,
};

const FILE_NAME_PREFIX: &str = "log-";
const MAGIC: &[u8; 8] = b"RSRVOLOG";
const VERSION: u32 = 1;
const BLOCK_KIND: u8 = 1;
const INDEX_KIND: u8 = 2;

/// Random bytes that start the payload of each frame of one segment. A reader searches for them to
/// skip a corrupt range. Clients cannot know them, so a PDU cannot imitate a frame.
pub type SyncMarker = [u8; 8];
pub type EncodedBlockHeader = [u8; BlockHeader::BYTES];

pub fn format_file_name(sequence_number: u64) -> String {
    format!("{FILE_NAME_PREFIX}{sequence_number:010}")
}

/// Returns the sequence number in `file_name`, if that is the name of a segment.
pub fn parse_file_name(file_name: &str) -> Option<u64> {
    let sequence_number = file_name.strip_prefix(FILE_NAME_PREFIX)?.parse().ok()?;
    (format_file_name(sequence_number) == file_name).then_some(sequence_number)
}

/// The start of a segment file.
pub struct SegmentHeader {
    /// When the segment was created.
    pub clocks: ClockReading,
    pub sync_marker: SyncMarker,
    /// By the tenant index that the segment's operations use.
    pub tenant_names: Vec<String>,
}

/// A verified frame that follows the header.
pub struct Frame<'a> {
    /// When the frame was written.
    pub clocks: ClockReading,
    pub body: FrameBody<'a>,
}

pub enum FrameBody<'a> {
    Block {
        header: &'a EncodedBlockHeader,
        operations: &'a [u8],
    },
    Index {
        last_header: &'a EncodedBlockHeader,
        /// With the writer's times.
        extents: Vec<Extent>,
    },
}

impl SegmentHeader {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut payload = self.sync_marker.to_vec();
        for name in &self.tenant_names {
            payload.put_u8(name.len().try_into().map_err(io::Error::other)?);
            payload.put_slice(name.as_bytes());
        }

        let mut bytes = Vec::new();
        write_preamble(&mut bytes, MAGIC, VERSION)?;
        write_frame(&mut bytes, &self.clocks.encode())?;
        write_frame(&mut bytes, &payload)?;
        Ok(bytes)
    }

    pub fn read(input: &mut impl Read) -> Result<Self, ReadError> {
        let mut buffer = Vec::new();
        read_preamble(input, MAGIC, VERSION)?;
        let clocks = ClockReading::decode(read_frame(input, &mut buffer)?)?;

        let mut payload = read_frame(input, &mut buffer)?;
        let sync_marker = *split_array(&mut payload)?;
        let mut tenant_names = Vec::new();
        while let Some(&length) = payload.split_off_first() {
            let name = payload
                .split_off(..usize::from(length))
                .and_then(|name| str::from_utf8(name).ok())
                .ok_or(ReadError::Corrupt(INVALID_RECORD))?;
            tenant_names.push(name.to_owned());
        }
        Ok(Self {
            clocks,
            sync_marker,
            tenant_names,
        })
    }

    /// Returns the bytes of a block's frame that precede `operations`.
    pub fn encode_block_prefix(
        &self,
        clocks: &ClockReading,
        header: &EncodedBlockHeader,
        operations: &[u8],
    ) -> io::Result<Vec<u8>> {
        let mut prefix = self.start_frame(BLOCK_KIND, clocks);
        prefix.put_slice(header);
        finish_frame(prefix, operations)
    }

    /// Returns the index frame for the file offset `offset`.
    pub fn encode_index(
        &self,
        clocks: &ClockReading,
        last_header: &EncodedBlockHeader,
        extents: &[Extent],
        offset: u64,
    ) -> io::Result<Vec<u8>> {
        let mut frame = self.start_frame(INDEX_KIND, clocks);
        frame.put_slice(last_header);
        for extent in extents {
            frame.put_u64_le(extent.offsets.start);
            frame.put_u64_le(extent.offsets.end);
            frame.put_slice(&extent.span.to_bytes());
        }
        frame.put_u64_le(offset);
        finish_frame(frame, &[])
    }

    /// Decodes the frame at the start of `input`. `input` advances only if the frame is valid.
    pub fn split_frame<'a>(&self, input: &mut &'a [u8]) -> Result<Frame<'a>, ReadError> {
        let mut rest = *input;
        let mut payload = split_frame(&mut rest)?;
        if *split_array(&mut payload)? != self.sync_marker {
            return Err(ReadError::Corrupt(INVALID_RECORD));
        }
        let kind = payload.try_get_u8()?;
        let clocks = ClockReading {
            unix_ms: payload.try_get_u64_le()?,
            monotonic_us: payload.try_get_u64_le()?,
            boot_id: self.clocks.boot_id,
        };

        let header = split_array(&mut payload)?;
        let body = match kind {
            BLOCK_KIND => FrameBody::Block {
                header,
                operations: payload,
            },
            INDEX_KIND => FrameBody::Index {
                last_header: header,
                extents: decode_extents(payload)?,
            },
            _ => return Err(ReadError::Corrupt(INVALID_RECORD)),
        };
        *input = rest;
        Ok(Frame { clocks, body })
    }

    /// Returns the offset of the next possible frame in `input`, other than one at offset 0.
    pub fn find_next_frame(&self, input: &[u8]) -> Option<usize> {
        let mut candidates = input.get(FRAME_HEADER_BYTES + 1..)?.array_windows();
        let position = candidates.position(|bytes| *bytes == self.sync_marker)?;
        Some(position + 1)
    }

    /// Returns a placeholder for the frame header, and the fields that every payload starts with.
    fn start_frame(&self, kind: u8, clocks: &ClockReading) -> Vec<u8> {
        let mut frame = vec![0; FRAME_HEADER_BYTES];
        frame.put_slice(&self.sync_marker);
        frame.put_u8(kind);
        frame.put_u64_le(clocks.unix_ms);
        frame.put_u64_le(clocks.monotonic_us);
        frame
    }
}

/// Sets the header of `frame`, whose payload continues with `suffix`.
fn finish_frame(mut frame: Vec<u8>, suffix: &[u8]) -> io::Result<Vec<u8>> {
    let (header, payload) = frame.split_at_mut(FRAME_HEADER_BYTES);
    header.copy_from_slice(&encode_frame_header(&[payload, suffix])?);
    Ok(frame)
}

/// Decodes the extents of an index frame, which are followed by the frame's own offset.
fn decode_extents(mut input: &[u8]) -> Result<Vec<Extent>, ReadError> {
    let mut extents = Vec::new();
    while input.len() > size_of::<u64>() {
        extents.push(Extent {
            offsets: input.try_get_u64_le()?..input.try_get_u64_le()?,
            span: Span::from_bytes(split_array(&mut input)?, ClockOffset::ZERO),
        });
    }

    let index_offset = input.try_get_u64_le()?;
    let is_in_bounds = |extent: &Extent| {
        !extent.span.blocks.is_empty()
            && !extent.offsets.is_empty()
            && extent.offsets.end <= index_offset
    };
    if extents.iter().all(is_in_bounds) {
        Ok(extents)
    } else {
        Err(ReadError::Corrupt(INVALID_RECORD))
    }
}

fn split_array<'a, const N: usize>(input: &mut &'a [u8]) -> Result<&'a [u8; N], ReadError> {
    let (array, rest) = input
        .split_first_chunk()
        .ok_or(ReadError::Corrupt(INVALID_RECORD))?;
    *input = rest;
    Ok(array)
}
