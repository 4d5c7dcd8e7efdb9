//! Detects the default for `--max-memory`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sysinfo::{MemoryRefreshKind, System};

const DETECTION_ERROR: &str = "cannot determine this machine's memory size; set --max-memory";

/// Returns half of the bytes that the machine and the cgroups allow this process. The other half is
/// for the kernel's socket buffers and page cache, and for other programs.
pub fn detect_default_memory_limit() -> Result<u64> {
    let mut system = System::new().context(DETECTION_ERROR)?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let machine_bytes = system.total_memory();
    ensure!(machine_bytes > 0, DETECTION_ERROR);

    let cgroup_lines = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let available_bytes = cgroup_lines
        .lines()
        .filter_map(read_cgroup_limit)
        .fold(machine_bytes, u64::min);
    Ok(available_bytes / 2)
}

/// Returns the lowest memory limit, in bytes, of a cgroup and its ancestors. `cgroup_line` is a
/// line of `/proc/self/cgroup`, in the form `ID:CONTROLLERS:/PATH`.
///
/// `sysinfo` cannot replace this: it finds no limit if the cgroup itself lacks the memory
/// controller, and it ignores `memory.high`, above which the kernel throttles the process.
fn read_cgroup_limit(cgroup_line: &str) -> Option<u64> {
    let (_, controllers_and_path) = cgroup_line.split_once(':')?;
    let (controllers, cgroup_path) = controllers_and_path.split_once(":/")?;
    let (mount_point, file_names): (_, &[_]) = match controllers {
        // cgroup v2
        "" => ("/sys/fs/cgroup", &["memory.max", "memory.high"]),
        // cgroup v1
        "memory" => ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"]),
        _ => return None,
    };

    // A container may have its own cgroup at `mount_point`. Only the last directory exists then.
    Path::new(cgroup_path)
        .ancestors()
        .map(|ancestor| Path::new(mount_point).join(ancestor))
        .flat_map(|directory| file_names.iter().map(move |name| directory.join(name)))
        .filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok())
        .min()
}
