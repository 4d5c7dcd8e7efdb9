//! Helpers for tests of the state directory.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use r_harness::{Node, Process, wait_until};
use tempfile::TempDir;

/// A tmpfs in its own mount namespace, which ends when this is dropped. It needs root.
pub struct SmallFileSystem {
    namespace_holder: Process,
    mount_point: TempDir,
}

impl SmallFileSystem {
    /// `size` is the value of the mount option, such as `64k`.
    pub fn mount(size: &str) -> Self {
        let mount_point = TempDir::new().unwrap();
        let path = mount_point.path().display();
        let script = format!("mount -t tmpfs -o size={size} none '{path}'");
        Self {
            namespace_holder: Process::spawn_namespace_holder("--mount", &script),
            mount_point,
        }
    }

    /// The path at which other namespaces reach the file system.
    pub fn path(&self) -> PathBuf {
        let pid = self.namespace_holder.id();
        format!("/proc/{pid}/root{}", self.mount_point.path().display()).into()
    }
}

/// Waits until `node`, which needs `--http`, reports that every change so far is on disk.
#[track_caller]
pub fn wait_until_saved(node: &Node) {
    let started_at = Instant::now();
    wait_until("all changes to be on disk", || {
        let elapsed_seconds = started_at.elapsed().as_secs_f64();
        // The metric is rounded down to milliseconds.
        node.get_metric("r_server_snapshot_age_seconds") + 0.001 < elapsed_seconds
    });
}

/// Returns the paths of the segments of the node's operation log.
pub fn list_segment_paths(node: &Node) -> Vec<PathBuf> {
    fs::read_dir(node.path("state"))
        .unwrap()
        .map(Result::unwrap)
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("log-"))
        .map(|entry| entry.path())
        .collect()
}
