//! The snapshot file format, which `docs/internals/formats.md` specifies.
//!
//! The frames are the version, the writer's clocks, the first block to replay, the chunks that the
//! engine exports, and an empty frame that marks the end.

use std::io::{self, Read, Write};

use bytes::Buf;
use r_engine::{Engine, Export, Now, Recovery};

use crate::storage::clock_reading::{BootId, ClockReading};
use crate::storage::frame::{ReadError, read_frame, read_preamble, write_frame, write_preamble};

const MAGIC: &[u8; 8] = b"RSRVSNAP";
const VERSION: u32 = 2;

/// The frames that precede the chunks.
#[derive(Clone, Copy)]
pub struct SnapshotHeader {
    pub clocks: ClockReading,
    /// Recovery replays the log from this block. Version 1 predates the log, and has none.
    pub first_block: Option<u64>,
}

impl SnapshotHeader {
    pub fn read(input: &mut impl Read) -> Result<Self, ReadError> {
        let mut buffer = Vec::new();
        let version = read_preamble(input, MAGIC, VERSION)?;
        let clocks = ClockReading::decode(read_frame(input, &mut buffer)?)?;
        let first_block = match version {
            1 => None,
            _ => Some(read_frame(input, &mut buffer)?.try_get_u64_le()?),
        };
        Ok(Self {
            clocks,
            first_block,
        })
    }
}

/// Writes the state of `engine` to `output`, and returns the first block that recovery replays.
/// `read_clock` is called for each chunk, because the engine keeps deciding requests meanwhile.
pub fn write_snapshot(
    output: &mut impl Write,
    engine: &Engine,
    boot_id: BootId,
    mut read_clock: impl FnMut() -> Now,
) -> io::Result<u64> {
    write_preamble(output, MAGIC, VERSION)?;
    write_frame(output, &ClockReading::new(read_clock(), boot_id).encode())?;

    let mut export = Export::for_snapshot(engine);
    let first_block = export.first_block();
    write_frame(output, &first_block.to_le_bytes())?;
    while let Some(chunk) = export.next_chunk(engine, read_clock()) {
        write_frame(output, &chunk)?;
        export.recycle_chunk(chunk);
    }
    write_frame(output, &[])?;
    Ok(first_block)
}

/// Merges the chunks that follow the header into `engine`.
///
/// # Errors
///
/// After [`ReadError::Corrupt`], `engine` keeps everything that precedes the corruption.
pub fn read_chunks(
    input: &mut impl Read,
    engine: &Engine,
    recovery: &mut Recovery,
    now: Now,
) -> Result<(), ReadError> {
    let mut buffer = Vec::new();
    loop {
        let chunk = read_frame(input, &mut buffer)?;
        if chunk.is_empty() {
            return Ok(());
        }
        recovery.apply_chunk(engine, chunk, now)?;
    }
}
