//! A cgroup with a memory limit that the kernel enforces.

use std::fs;
use std::path::{Path, PathBuf};

use r_harness::NodeBuilder;

/// A cgroup that this test creates. Drop its node first: only an empty cgroup can be removed.
pub struct Cgroup {
    directory: PathBuf,
}

impl Cgroup {
    /// Creates the cgroup `name`. Cgroups that exist at the same time need different names.
    pub fn with_memory_limit(name: &str, limit_bytes: u64) -> Self {
        let own_cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
        let v1_entry = own_cgroups
            .lines()
            .find_map(|line| line.split_once(":memory:/"));
        // In cgroup v2, a cgroup that has processes cannot limit its children, so the new cgroup is
        // a child of the root.
        let (parent, limit_file) = match v1_entry {
            Some((_, path)) => (Path::new("memory").join(path), "memory.limit_in_bytes"),
            None => (PathBuf::new(), "memory.max"),
        };

        // A run that panics leaves the directory behind, and the next run reuses it.
        let directory = Path::new("/sys/fs/cgroup").join(parent).join(name);
        fs::create_dir_all(&directory).expect("creating a cgroup needs root");
        let cgroup = Self { directory };
        fs::write(cgroup.directory.join(limit_file), limit_bytes.to_string())
            .expect("the cgroup needs the memory controller");
        cgroup
    }

    /// Makes the node enter this cgroup before `r-server` starts, so that it derives its default
    /// memory limit from the cgroup's.
    pub fn attach_node(&self, builder: NodeBuilder) -> NodeBuilder {
        let procs_file = self.directory.join("cgroup.procs");
        let script = r#"echo $$ >"$0" && exec "$@""#;
        builder.launcher(["sh", "-c", script, procs_file.to_str().unwrap()])
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.directory);
    }
}
