//! The description of this machine that accompanies its results.

use std::{fs, thread};

use anyhow::Result;
use r_harness::read_total_memory_bytes;

/// Returns the CPU model, the core count, the memory size and the kernel version.
pub fn describe_machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let is_virtual = find_field(&cpuinfo, "flags").contains("hypervisor");
    let kernel_release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!(
        "{} (family {}, model {}), {} {}cores, {:.0} GiB, Linux {}",
        find_field(&cpuinfo, "model name"),
        find_field(&cpuinfo, "cpu family"),
        find_field(&cpuinfo, "model"),
        thread::available_parallelism()?,
        if is_virtual { "virtual " } else { "" },
        read_total_memory_bytes() as f64 / f64::from(1 << 30),
        kernel_release.trim().split('-').next().unwrap_or_default(),
    ))
}

/// Returns the value of the first `name: value` line in `cpuinfo`.
fn find_field<'a>(cpuinfo: &'a str, name: &str) -> &'a str {
    cpuinfo
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)
        .map_or("unknown", |(_, value)| value.trim())
}
