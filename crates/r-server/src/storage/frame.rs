//! The framing that snapshots and log segments share, which `docs/internals/formats.md` specifies.
//!
//! A file is a magic number followed by frames, each with a length and a checksum. The first frame
//! is the format version.

use std::io::{self, Read, Write};

use bytes::{Buf, TryGetError};
use r_engine::CorruptChunk;

/// The payload length and the checksum, each a `u32`.
pub const FRAME_HEADER_BYTES: usize = 8;

/// Why a file could not be read completely.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("format version {version} is newer than the supported version {max_version}")]
    UnsupportedVersion { version: u32, max_version: u32 },
    #[error("{0}")]
    Corrupt(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The cause of [`ReadError::Corrupt`] if the input ends within a frame.
pub const TRUNCATED_FILE: &str = "truncated file";
/// The cause of [`ReadError::Corrupt`] if a payload with a valid checksum cannot be decoded.
pub const INVALID_RECORD: &str = "invalid record";

impl From<CorruptChunk> for ReadError {
    fn from(_: CorruptChunk) -> Self {
        Self::Corrupt(INVALID_RECORD)
    }
}

impl From<TryGetError> for ReadError {
    fn from(_: TryGetError) -> Self {
        Self::Corrupt(INVALID_RECORD)
    }
}

/// Writes the magic number and the version frame.
pub fn write_preamble(output: &mut impl Write, magic: &[u8; 8], version: u32) -> io::Result<()> {
    output.write_all(magic)?;
    write_frame(output, &version.to_le_bytes())
}

/// Reads the magic number and the version frame, and returns a version in `1..=max_version`.
pub fn read_preamble(
    input: &mut impl Read,
    magic: &[u8; 8],
    max_version: u32,
) -> Result<u32, ReadError> {
    let mut buffer = Vec::new();
    if read_bytes(input, magic.len(), &mut buffer)? != magic {
        return Err(ReadError::Corrupt("invalid magic number"));
    }
    match read_frame(input, &mut buffer)?.try_get_u32_le()? {
        0 => Err(ReadError::Corrupt(INVALID_RECORD)),
        version if version <= max_version => Ok(version),
        version => Err(ReadError::UnsupportedVersion {
            version,
            max_version,
        }),
    }
}

pub fn write_frame(output: &mut impl Write, payload: &[u8]) -> io::Result<()> {
    output.write_all(&encode_frame_header(&[payload])?)?;
    output.write_all(payload)
}

/// Returns the header of the frame whose payload is the concatenation of `parts`.
///
/// The checksum includes the length. Otherwise a zeroed region would be a valid empty frame, which
/// marks the end of a snapshot.
pub fn encode_frame_header(parts: &[&[u8]]) -> io::Result<[u8; FRAME_HEADER_BYTES]> {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    let length = u32::try_from(length).map_err(io::Error::other)?;

    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&length.to_le_bytes());
    parts.iter().for_each(|part| hasher.update(part));
    Ok((u64::from(hasher.finalize()) << u32::BITS | u64::from(length)).to_le_bytes())
}

/// Reads one frame into `buffer`, and returns its verified payload.
pub fn read_frame<'a>(
    input: &mut impl Read,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8], ReadError> {
    let header = read_bytes(input, FRAME_HEADER_BYTES, buffer)?.get_u64_le();
    let payload = read_bytes(input, header as u32 as usize, buffer)?;
    verify_payload(&header.to_le_bytes(), payload)
}

/// Like [`read_frame`], without a copy. `input` advances only if the frame is valid.
pub fn split_frame<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], ReadError> {
    let truncated = || ReadError::Corrupt(TRUNCATED_FILE);
    let (header, rest) = input.split_first_chunk().ok_or_else(truncated)?;
    let length = u64::from_le_bytes(*header) as u32 as usize;
    let (payload, rest) = rest.split_at_checked(length).ok_or_else(truncated)?;
    verify_payload(header, payload)?;
    *input = rest;
    Ok(payload)
}

fn verify_payload<'a>(
    header: &[u8; FRAME_HEADER_BYTES],
    payload: &'a [u8],
) -> Result<&'a [u8], ReadError> {
    if encode_frame_header(&[payload])? == *header {
        Ok(payload)
    } else {
        Err(ReadError::Corrupt("checksum mismatch"))
    }
}

/// Reads exactly `length` bytes into `buffer`. The buffer grows only as bytes arrive, so a corrupt
/// `length` cannot exhaust memory.
fn read_bytes<'a>(
    input: &mut impl Read,
    length: usize,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8], ReadError> {
    buffer.clear();
    if input.take(length as u64).read_to_end(buffer)? == length {
        Ok(buffer)
    } else {
        Err(ReadError::Corrupt(TRUNCATED_FILE))
    }
}
