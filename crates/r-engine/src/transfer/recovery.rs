//! Restoring a node's state from its snapshot and its operation log.
//!
//! A snapshot is written while requests are decided, so each of its chunks includes the log up to a
//! different block. That much of the log is replayed before the chunk is merged. The chunk's buckets
//! then replace the replayed ones, and later operations are added to them.

use r_wire::Message;

use super::import::Import;
use super::peer_operation::{apply_message, find_uncharged_requests};
use super::record::{KIND_LOG_POSITION, KIND_SYNC_STATE, Record, RecordReader};
use crate::corrupt_chunk::CorruptChunk;
use crate::decide::ResourceRef;
use crate::divergence::SyncState;
use crate::engine::Engine;
use crate::operation_log::{Checkpoint, LogReader, Operation, Source};
use crate::origin::Origin;
use crate::time::{ClockOffset, LocalTime, Now};

/// Loads the chunks of a snapshot into a new engine, and replays the log in its
/// [archive](Engine::attach_archive).
pub struct Recovery {
    clock_offset: ClockOffset,
    import: Import,
    /// Starts at the snapshot's first log position.
    reader: Option<LogReader>,
    /// The snapshot includes all blocks before this one, so they are not replayed.
    first_replayed_block: u64,
    has_snapshot: bool,
    replayed_count: u64,
    /// Working memory that is reused for each operation.
    resources: Vec<ResourceRef>,
}

impl Recovery {
    /// Creates a recovery that converts the snapshot's times with `clock_offset`.
    pub fn new(clock_offset: ClockOffset) -> Self {
        let mut import = Import::new(clock_offset);
        import.set_history_start(0);
        Self {
            clock_offset,
            import,
            reader: None,
            first_replayed_block: 0,
            has_snapshot: false,
            replayed_count: 0,
            resources: Vec::new(),
        }
    }

    /// Applies the next chunk of the snapshot.
    ///
    /// # Errors
    ///
    /// Fails like [`Import::apply_chunk`]. [`finish`](Self::finish) must still be called.
    pub fn apply_chunk(
        &mut self,
        engine: &Engine,
        chunk: &[u8],
        now: Now,
    ) -> Result<(), CorruptChunk> {
        self.has_snapshot = true;
        if !matches!(chunk.first(), Some(&(KIND_LOG_POSITION | KIND_SYNC_STATE))) {
            return self.import.apply_chunk(engine, chunk, now);
        }
        match RecordReader::new(chunk, self.clock_offset, now.monotonic)
            .read_record()?
            .1
        {
            Record::LogPosition(end_block, checkpoint) => {
                self.advance_to(engine, end_block, checkpoint, now);
            }
            Record::SyncState(state, slot_digests) => {
                restore_sync_state(engine, *state, &slot_digests);
            }
            _ => return Err(CorruptChunk),
        }
        Ok(())
    }

    /// Replays the rest of the log, or all of it if there was no snapshot. Returns the total number
    /// of operations that were replayed.
    pub fn finish(mut self, engine: &Engine, now: Now) -> u64 {
        let log = &engine.log;
        if self.has_snapshot {
            log.record_unlogged_change();
            if self.reader.is_none() {
                // A snapshot of version 1 includes operations that no log has.
                log.raise_history_start(engine.epochs.get_end_timestamp_ms(), now.monotonic);
            }
        }

        let end_block = log.get_cache_status().end_block;
        if end_block == 0 && self.reader.is_none() {
            log.set_repair_horizon(now.monotonic);
        }
        mark_logged_operations(engine, self.first_replayed_block, now.monotonic);
        self.replay_log(engine, end_block, now);
        self.replayed_count
    }

    fn advance_to(&mut self, engine: &Engine, end_block: u64, checkpoint: Checkpoint, now: Now) {
        let log = &engine.log;
        if end_block > log.get_cache_status().end_block {
            // The snapshot includes blocks that were never stored.
            log.raise_history_start(checkpoint.end_timestamp_ms, now.monotonic);
        }
        log.restore_position(end_block, checkpoint);

        if self.reader.is_none() {
            self.first_replayed_block = end_block;
            self.reader = Some(LogReader::new(end_block, LocalTime::ZERO));
        }
        self.replay_log(engine, end_block, now);
    }

    fn replay_log(&mut self, engine: &Engine, end_block: u64, now: Now) {
        let reader = self
            .reader
            .get_or_insert(LogReader::new(0, LocalTime::ZERO));
        // At this time no block has expired. An expired reset must still remove older tokens.
        let read_at = LocalTime::ZERO;
        while reader.read_batch(&engine.log, end_block, read_at, |source, operation| {
            replay_operation(engine, source, operation, &mut self.resources, now);
            self.replayed_count += 1;
        }) {
            engine.evict_excess_records(now.monotonic);
        }
    }
}

fn restore_sync_state(engine: &Engine, state: SyncState, slot_digests: &[(u64, u64)]) {
    *engine.sync_state.lock() = state;
    if let Some(writer) = &mut engine.get_import_worker_state().lock().log_writer
        && let Some(digests) = &mut writer.slot_digests
    {
        for &(timestamp_ms, sum) in slot_digests {
            digests.add_sum(timestamp_ms, sum);
        }
    }
}

/// Marks the dedup entries of the recent operations before `end_block` as logged. A snapshot has only
/// their fingerprints, which do not tell a client's write-back whether its request was charged.
fn mark_logged_operations(engine: &Engine, end_block: u64, now: LocalTime) {
    // If a client's clock is ahead, its dedup entries outlive `max_operation_age_us` by that much.
    let since = now.saturating_sub(2 * engine.max_operation_age_us());
    let mut reader = LogReader::new(0, since);
    while reader.read_batch(&engine.log, end_block, now, |_, operation| {
        let tenant = engine.tenants.read().get(operation.tenant_index).clone();
        let fingerprint = tenant.compute_fingerprint(operation.request_id);
        let key = engine.dedup.make_key(tenant.index, fingerprint);
        if let Ok(message) = Message::decode(operation.pdu) {
            let mut shard = engine.dedup.lock_shard(key);
            shard.mark_logged(key, &find_uncharged_requests(&message), now);
        }
    }) {}
}

fn replay_operation(
    engine: &Engine,
    source: Source,
    operation: &Operation<'_>,
    resources: &mut Vec<ResourceRef>,
    now: Now,
) {
    let tenant = engine.tenants.read().get(operation.tenant_index).clone();
    let applied_at = operation.applied_at.min(now.monotonic);
    let origin = match source {
        Source::Client => Some(Origin::Replay { applied_at }),
        Source::Peer => Some(Origin::Peer { applied_at }),
        Source::Merge => None,
    };
    let Ok(message) = Message::decode(operation.pdu) else {
        return;
    };
    if let Some(origin) = origin {
        let request_id = operation.request_id;
        apply_message(
            engine,
            &tenant,
            request_id,
            &message,
            origin,
            resources,
            now.monotonic,
        );
    }

    // The client may still retransmit the request, and peers may still send it.
    let expires_at = engine.accept_operation(&tenant, operation.timestamp_ms, applied_at, now);
    if expires_at > now.monotonic {
        let fingerprint = tenant.compute_fingerprint(operation.request_id);
        let key = engine.dedup.make_key(tenant.index, fingerprint);
        let uncharged_requests = find_uncharged_requests(&message);
        engine
            .dedup
            .insert_if_new(key, expires_at, Some(&uncharged_requests), now.monotonic);
    }
}
