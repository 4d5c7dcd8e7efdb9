//! Loads and replaces the snapshot in the state directory.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Write};

use anyhow::{Context, Result, bail};
use r_engine::Recovery;
use tracing::{error, info};

use super::format::{SnapshotHeader, read_chunks, write_snapshot};
use super::paced_writer::PacedWriter;
use crate::storage::context::StorageContext;
use crate::storage::frame::ReadError;

const FILE_NAME: &str = "snapshot";
const CORRUPT_FILE_NAME: &str = "snapshot.damaged";

/// Describes a complete snapshot. The default stands for none, which replaces no block.
#[derive(Clone, Copy, Default)]
pub struct SnapshotInfo {
    /// Recovery replays the log from this block.
    pub first_block: u64,
    pub file_bytes: u64,
}

/// A snapshot whose header has been read.
pub struct SnapshotFile {
    reader: BufReader<File>,
    header: SnapshotHeader,
    file_bytes: u64,
}

impl SnapshotFile {
    pub fn exists(context: &StorageContext) -> bool {
        context.state_dir.join(FILE_NAME).exists()
    }

    /// Returns `None` if there is no snapshot, or if its header is corrupt, which renames the file.
    ///
    /// # Errors
    ///
    /// The file is unreadable, has a newer format version, or is corrupt and cannot be renamed.
    pub fn open(context: &StorageContext) -> Result<Option<Self>> {
        let read_header = || {
            let file = File::open(context.state_dir.join(FILE_NAME))?;
            let file_bytes = file.metadata()?.len();
            let mut reader = BufReader::new(file);
            Ok(Self {
                header: SnapshotHeader::read(&mut reader)?,
                reader,
                file_bytes,
            })
        };
        match read_header() {
            Ok(file) => Ok(Some(file)),
            Err(error) => handle_read_error(context, error).map(|()| None),
        }
    }

    pub fn header(&self) -> SnapshotHeader {
        self.header
    }

    /// Passes the chunks to `recovery`. A corrupt snapshot is loaded up to the corruption, and then
    /// renamed, and the result is `None`.
    ///
    /// # Errors
    ///
    /// The file is unreadable, or is corrupt and cannot be renamed.
    pub fn load(
        mut self,
        context: &StorageContext,
        recovery: &mut Recovery,
    ) -> Result<Option<SnapshotInfo>> {
        match read_chunks(&mut self.reader, &context.engine, recovery, context.now()) {
            Ok(()) => Ok(Some(SnapshotInfo {
                first_block: self.header.first_block.unwrap_or(0),
                file_bytes: self.file_bytes,
            })),
            Err(error) => handle_read_error(context, error).map(|()| None),
        }
    }
}

/// Replaces the snapshot atomically. Calls `before_rename` once the new one is written.
pub fn save_snapshot(
    context: &StorageContext,
    before_rename: impl FnOnce(),
) -> io::Result<SnapshotInfo> {
    let mut info = SnapshotInfo::default();
    context.state_dir.replace_file(FILE_NAME, |file| {
        let mut writer = PacedWriter::new_buffered(file.get_ref());
        info.first_block = write_snapshot(
            &mut writer,
            &context.engine,
            context.boot_id,
            &context.clock,
        )?;
        writer.flush()?;
        info.file_bytes = file.get_ref().metadata()?.len();
        before_rename();
        Ok(())
    })?;
    Ok(info)
}

/// Returns the size that a snapshot would have now.
pub fn measure_snapshot(context: &StorageContext) -> io::Result<u64> {
    let mut counter = ByteCounter(0);
    write_snapshot(
        &mut counter,
        &context.engine,
        context.boot_id,
        &context.clock,
    )?;
    Ok(counter.0)
}

struct ByteCounter(u64);

impl Write for ByteCounter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns `Ok` if the node can start despite `error`.
fn handle_read_error(context: &StorageContext, error: ReadError) -> Result<()> {
    let path = context.state_dir.join(FILE_NAME);
    let display_path = path.display();
    match error {
        ReadError::Io(error) if error.kind() == ErrorKind::NotFound => {
            info!(path = %display_path, "no snapshot found");
        }
        ReadError::Io(error) => bail!("cannot read the snapshot {display_path}: {error}"),
        ReadError::UnsupportedVersion { .. } => bail!(
            "cannot use the snapshot {display_path}: {error}; run the newer release, or move the \
             snapshot and the log away so that this node synchronizes from its peers"
        ),
        ReadError::Corrupt(cause) => {
            let corrupt_path = context.state_dir.join(CORRUPT_FILE_NAME);
            fs::rename(&path, &corrupt_path)
                .with_context(|| format!("cannot rename the corrupt snapshot {display_path}"))?;
            error!(
                cause,
                moved_to = %corrupt_path.display(),
                buckets_kept = context.count_buckets(),
                "the snapshot is corrupt; the remaining state must come from the log or a peer"
            );
        }
    }
    Ok(())
}
