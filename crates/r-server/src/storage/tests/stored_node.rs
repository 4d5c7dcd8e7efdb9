//! A [`TestNode`] with a state directory. Dropping it simulates SIGKILL.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use r_engine::Now;
use r_wire::ServerId;
use tempfile::TempDir;

use super::test_node::{MINUTE_MS, TestNode, WRITER_BOOT_ID, WRITTEN_UNIX_MS};
use crate::storage::clock_reading::BootId;
use crate::storage::{StateDir, Storage, StorageContext};

/// The smallest valid size bound. Segments then have 64 KiB.
pub const MAX_LOG_BYTES: u64 = 1 << 20;

pub struct StoredNode {
    node: TestNode,
    pub storage: Storage,
    pub is_intact: bool,
    clock: Arc<Mutex<Now>>,
}

impl StoredNode {
    /// Starts a node after `uptime_minutes` of the boot in which the samples were written.
    pub fn start_at(directory: &Path, uptime_minutes: u64) -> Self {
        let uptime_ms = uptime_minutes * MINUTE_MS;
        let node = TestNode::new(uptime_ms, WRITTEN_UNIX_MS + uptime_ms - 30 * MINUTE_MS);
        Self::start(directory, node, WRITER_BOOT_ID)
    }

    pub fn start(directory: &Path, node: TestNode, boot_id: BootId) -> Self {
        Self::try_start(directory, node, boot_id).unwrap()
    }

    pub fn try_start(directory: &Path, node: TestNode, boot_id: BootId) -> anyhow::Result<Self> {
        let clock = Arc::new(Mutex::new(node.now));
        let storage_clock = clock.clone();
        let context = StorageContext {
            state_dir: Arc::new(StateDir::open(directory)?),
            engine: node.engine.clone(),
            boot_id,
            clock: Box::new(move || *storage_clock.lock()),
        };
        let storage = Storage::new(context, ServerId(1), MAX_LOG_BYTES);
        let is_intact = storage.load()?.is_intact;
        Ok(Self {
            node,
            storage,
            is_intact,
            clock,
        })
    }

    pub fn advance_clock(&mut self, duration_ms: u64) {
        self.node.now.monotonic += duration_ms * 1000;
        self.step_wall_clock(duration_ms);
    }

    pub fn step_wall_clock(&mut self, step_ms: u64) {
        self.node.now.unix_ms += step_ms;
        *self.clock.lock() = self.node.now;
    }

    pub fn commit_log(&self) {
        self.storage.writer().commit().unwrap();
    }

    /// Logs `block_count` blocks, each of which creates `bucket_count` buckets.
    pub fn log_blocks(&self, block_count: u32, bucket_count: u32) {
        for _ in 0..block_count {
            self.create_buckets(bucket_count);
            self.commit_log();
        }
    }

    /// Runs a compaction step when the minimum interval between snapshots has passed.
    pub fn run_compaction(&mut self) {
        self.advance_clock(4000);
        self.storage.run_compaction_step(true);
    }
}

impl Deref for StoredNode {
    type Target = TestNode;

    fn deref(&self) -> &TestNode {
        &self.node
    }
}

/// Returns the paths of the log segments in `directory`, oldest first.
pub fn list_segment_paths(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(directory)
        .unwrap()
        .map(Result::unwrap)
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("log-"))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

pub fn copy_directory(source: &Path) -> TempDir {
    let directory = TempDir::new().unwrap();
    for entry in fs::read_dir(source).unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), directory.path().join(entry.file_name())).unwrap();
    }
    directory
}

/// Returns the number of buckets that a node restores from a copy of `directory`, shortly after the
/// time of the samples.
pub fn count_restored_buckets(directory: &Path) -> u64 {
    StoredNode::start_at(copy_directory(directory).path(), 40).count_buckets()
}
