//! Keeps an engine's state on disk: loads it at startup, and runs the loops that save it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use r_engine::LocalTime;
use r_wire::ServerId;
use tracing::{error, info};

use super::compaction::{CompactionStats, Compactor};
use super::context::StorageContext;
use super::log::{LogIndex, LogWriter};
use super::pacing::Pacing;
use super::recovery::recover_state;
use super::server_id::store_server_id;
use crate::runtime::{Core, Shutdown};

const COMPACTION_INTERVAL: Duration = Duration::from_millis(500);
/// After this many consecutive empty commits, the commit thread waits for activity.
const IDLE_COMMIT_COUNT: u64 = 5;
/// The timeout of that wait. An empty commit still advances the time up to which all is saved.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_millis(500);
/// The delay after a failed commit or sync.
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A series of failures ends with a success at least this long after the last of them.
const RECOVERY_DELAY: Duration = Duration::from_secs(10);
/// The log is deleted in segments, so it has at least this many when it is full.
const MIN_SEGMENT_COUNT: u64 = 16;
/// After a crash, startup reads the whole of the last segment.
const MAX_SEGMENT_BYTES: u64 = 16 << 20;

/// The operation log and the snapshot of one engine.
pub struct Storage {
    context: Arc<StorageContext>,
    index: Arc<LogIndex>,
    writer: Arc<LogWriter>,
    compactor: Mutex<Compactor>,
    compaction_stats: Arc<CompactionStats>,
    server_id: ServerId,
    is_server_id_stored: AtomicBool,
    max_log_bytes: u64,
}

/// The result of [`Storage::load`].
#[derive(Clone, Copy)]
pub struct LoadedState {
    pub bucket_count: u64,
    /// Whether the directory had a snapshot or a log, and no corrupt snapshot.
    pub is_intact: bool,
}

pub struct StorageStats {
    /// Every change before this time is on disk. It is zero until the first sync.
    pub saved_at: LocalTime,
    pub snapshot_count: u64,
    pub snapshot_failures: u64,
    pub log_bytes: u64,
    pub max_log_bytes: u64,
    pub log_failures: u64,
    /// The size of the segments that were deleted while a peer might still have needed them.
    pub discarded_bytes: u64,
}

impl Storage {
    pub fn new(context: StorageContext, server_id: ServerId, max_log_bytes: u64) -> Self {
        let context = Arc::new(context);
        let index = Arc::new(LogIndex::new(&context.engine));
        let segment_bytes = (max_log_bytes / MIN_SEGMENT_COUNT).min(MAX_SEGMENT_BYTES);
        let writer = Arc::new(LogWriter::new(
            context.clone(),
            index.clone(),
            segment_bytes,
        ));
        let compaction_stats = Arc::<CompactionStats>::default();
        let compactor = Compactor::new(
            context.clone(),
            index.clone(),
            writer.clone(),
            compaction_stats.clone(),
            max_log_bytes,
        );
        Self {
            context,
            index,
            writer,
            compactor: Mutex::new(compactor),
            compaction_stats,
            server_id,
            is_server_id_stored: AtomicBool::new(false),
            max_log_bytes,
        }
    }

    /// Restores the stored state. It must be called once, before any loop runs.
    ///
    /// # Errors
    ///
    /// A file is unreadable, has a newer format version, or is corrupt and cannot be renamed.
    pub fn load(&self) -> Result<LoadedState> {
        let recovered = recover_state(&self.context, &self.index)?;
        self.writer
            .set_next_sequence_number(recovered.next_sequence_number);
        self.compactor
            .lock()
            .finish_loading(recovered.snapshot, recovered.operation_count > 0);
        Ok(LoadedState {
            bucket_count: recovered.bucket_count,
            is_intact: recovered.is_intact,
        })
    }

    pub fn collect_stats(&self) -> StorageStats {
        let stats = &self.compaction_stats;
        StorageStats {
            saved_at: LocalTime::from_micros(stats.saved_at_us.load(Relaxed)),
            snapshot_count: stats.snapshot_count.load(Relaxed),
            snapshot_failures: stats.snapshot_failures.load(Relaxed),
            log_bytes: self.index.get_size_bytes(),
            max_log_bytes: self.max_log_bytes,
            log_failures: self.writer.failure_count(),
            discarded_bytes: stats.discarded_bytes.load(Relaxed),
        }
    }

    /// Appends new operations to the log until shutdown.
    pub fn run_commit_loop(&self, core: &Core) {
        let mut empty_count: u64 = 0;
        run_paced_loop(&core.shutdown, &Pacing::COMMIT, "write", || {
            loop {
                let is_idle = empty_count >= IDLE_COMMIT_COUNT;
                if is_idle {
                    core.activity.arm();
                }
                let bytes = self.writer.commit()?;
                empty_count = if bytes == 0 { empty_count + 1 } else { 0 };
                if bytes > 0 || !is_idle || core.shutdown.is_requested() {
                    return Ok(bytes);
                }
                if core.activity.wait(IDLE_COMMIT_INTERVAL) {
                    empty_count = 0;
                }
            }
        });
    }

    /// Syncs the log to disk until shutdown.
    pub fn run_sync_loop(&self, shutdown: &Shutdown) {
        run_paced_loop(shutdown, &Pacing::SYNC, "sync", || self.writer.sync());
    }

    /// Writes snapshots and deletes segments until shutdown.
    pub fn run_compaction_loop(&self, core: &Core) {
        let has_peers = || {
            let status = core.fleet.get_status(self.context.now().monotonic);
            !status.peers.is_empty()
        };
        while core.shutdown.sleep(COMPACTION_INTERVAL).is_continue() {
            self.run_compaction_step(has_peers());
        }
    }

    /// Saves the state after the workers and the loops have stopped.
    ///
    /// # Errors
    ///
    /// Some changes could not be saved.
    pub fn save_final_state(&self) -> io::Result<()> {
        self.retry_server_id();
        self.compactor.lock().run_final_step()
    }

    pub(super) fn run_compaction_step(&self, has_peers: bool) {
        self.compactor.lock().run_step(has_peers);
        self.retry_server_id();
    }

    /// The ID is not on disk yet if the disk was full at startup, which has been logged.
    fn retry_server_id(&self) {
        if !self.is_server_id_stored.load(Relaxed) {
            let result = store_server_id(&self.context.state_dir, self.server_id);
            self.is_server_id_stored.store(result.is_ok(), Relaxed);
        }
    }

    #[cfg(test)]
    pub(super) fn writer(&self) -> &LogWriter {
        &self.writer
    }

    #[cfg(test)]
    pub(super) fn index(&self) -> &LogIndex {
        &self.index
    }
}

/// Calls `run_round`, which returns the bytes that it handled, until shutdown. A series of failures
/// is logged once, under the name `action`, and does not stop the node from serving.
fn run_paced_loop(
    shutdown: &Shutdown,
    pacing: &Pacing,
    action: &str,
    mut run_round: impl FnMut() -> io::Result<u64>,
) {
    let mut previous_start = Instant::now();
    let mut failed_at: Option<Instant> = None;
    loop {
        let started_at = Instant::now();
        let delay = match run_round() {
            Ok(bytes) => {
                let has_recovered =
                    |time: &mut Instant| bytes > 0 && time.elapsed() >= RECOVERY_DELAY;
                if failed_at.take_if(has_recovered).is_some() {
                    info!(action, "the operation log has recovered");
                }
                pacing
                    .compute_interval(bytes, started_at - previous_start)
                    .saturating_sub(started_at.elapsed())
            }
            Err(error) => {
                if failed_at.replace(Instant::now()).is_none() {
                    error!(%error, "cannot {action} the operation log; retrying");
                }
                RETRY_DELAY
            }
        };

        previous_start = started_at;
        if shutdown.sleep(delay).is_break() {
            return;
        }
    }
}
