//! Restores an engine's state at startup, from the snapshot and the log that follows it.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use r_engine::{ClockOffset, Recovery};
use tracing::info;

use super::clock_reading::ClockReading;
use super::context::StorageContext;
use super::log::{LogIndex, StoredLog};
use super::snapshot::{SnapshotFile, SnapshotInfo};

pub struct RecoveredState {
    /// The default if there is no valid snapshot.
    pub snapshot: SnapshotInfo,
    pub bucket_count: u64,
    /// Whether a valid snapshot was loaded, or there was no snapshot and a log was loaded.
    pub is_intact: bool,
    /// The number of operations that were replayed from the log.
    pub operation_count: u64,
    /// The sequence number for the next segment.
    pub next_sequence_number: u64,
}

/// Indexes the log in `index`, and merges the snapshot and the log into the engine.
///
/// # Errors
///
/// A file is unreadable, has a newer format version, or is corrupt and cannot be renamed.
pub fn recover_state(context: &StorageContext, index: &Arc<LogIndex>) -> Result<RecoveredState> {
    let started_at = Instant::now();
    let has_snapshot_file = SnapshotFile::exists(context);
    let snapshot_file = SnapshotFile::open(context)?;
    let mut log = StoredLog::open(&context.state_dir)?;
    let next_sequence_number = log.next_sequence_number;

    let snapshot_header = snapshot_file.as_ref().map(SnapshotFile::header);
    if let Some(header) = snapshot_header
        && header.first_block.is_none()
    {
        // A release without a log has run since, and replaying them could count tokens twice.
        log.delete_segments_before(&header.clocks)?;
    }

    let mut readings = log.list_clock_readings();
    readings.extend(snapshot_header.map(|header| header.clocks));
    let current = context.read_clocks();
    let compute_offset = |reading: ClockReading| {
        reading
            .find_latest_of_boot(&readings)
            .compute_offset(&current)
    };

    let replay_start = snapshot_header
        .and_then(|header| header.first_block)
        .unwrap_or(0);
    log.attach_to_engine(context, index, replay_start, compute_offset)?;

    let snapshot_offset =
        snapshot_header.map_or(ClockOffset::ZERO, |header| compute_offset(header.clocks));
    let mut recovery = Recovery::new(snapshot_offset);
    let snapshot = match snapshot_file {
        Some(file) => file.load(context, &mut recovery)?.unwrap_or_else(|| {
            // What was loaded from the corrupt file is now only in memory.
            index.record_loss();
            SnapshotInfo::default()
        }),
        None => SnapshotInfo::default(),
    };
    let operation_count = recovery.finish(&context.engine, context.now());

    let is_intact = if has_snapshot_file {
        snapshot.file_bytes > 0
    } else {
        !index.list_segments().is_empty()
    };
    let bucket_count = context.count_buckets();
    info!(
        buckets = bucket_count,
        snapshot_bytes = snapshot.file_bytes,
        replayed_operations = operation_count,
        took = ?started_at.elapsed(),
        "loaded the stored state"
    );
    Ok(RecoveredState {
        snapshot,
        bucket_count,
        is_intact,
        operation_count,
        next_sequence_number,
    })
}
