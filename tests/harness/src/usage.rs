//! The CPU time, memory, disk writes and file descriptors that a process uses.
//!
//! Each function that takes a `pid` panics if that process does not exist.

use std::fs;
use std::time::Duration;

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// Returns the user and system time of all of the process's threads, including those that have
/// exited.
pub fn read_cpu_time(pid: u32) -> Duration {
    clock_getcpuclockid(Pid::from_raw(pid.cast_signed()))
        .and_then(|clock| clock.now())
        .unwrap_or_else(|error| panic!("cannot read the CPU clock of process {pid}: {error}"))
        .into()
}

/// Returns the process's resident set size.
pub fn read_resident_bytes(pid: u32) -> u64 {
    read_size_field(&format!("/proc/{pid}/status"), "VmRSS:")
}

/// Returns the largest resident set size that the process has had.
pub fn read_peak_resident_bytes(pid: u32) -> u64 {
    read_size_field(&format!("/proc/{pid}/status"), "VmHWM:")
}

/// Returns the size of the machine's memory.
pub fn read_total_memory_bytes() -> u64 {
    read_size_field("/proc/meminfo", "MemTotal:")
}

/// Returns the number of file descriptors that the process has open.
pub fn count_open_descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// Returns the bytes that the process has passed to `write` calls, or the size of the disk pages
/// that it has made dirty if that is larger. The latter is zero on tmpfs.
pub fn read_written_bytes(pid: u32) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
    text.lines()
        .filter_map(|line| line.split_once(": "))
        .filter(|(field, _)| ["wchar", "write_bytes"].contains(field))
        .map(|(_, value)| value.parse().unwrap())
        .max()
        .unwrap()
}

/// Reads a line such as `VmRSS: 5120 kB` from the file at `path`, and returns its value in bytes.
fn read_size_field(path: &str, field: &str) -> u64 {
    let text = fs::read_to_string(path).unwrap();
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))
        .unwrap_or_else(|| panic!("{path} has no field {field}"));
    value.trim().parse::<u64>().unwrap() << 10
}

#[cfg(test)]
mod tests {
    use std::{process, thread};

    use nix::time::ClockId;

    use super::*;

    #[test]
    fn cpu_time_includes_exited_threads() {
        const BUSY_TIME: Duration = Duration::from_millis(20);
        let time_before = read_cpu_time(process::id());

        let busy_thread = thread::spawn(|| {
            let clock = ClockId::CLOCK_THREAD_CPUTIME_ID;
            while Duration::from(clock.now().unwrap()) < BUSY_TIME {}
        });
        busy_thread.join().unwrap();

        assert!(read_cpu_time(process::id()) - time_before >= BUSY_TIME);
    }

    #[test]
    fn memory_sizes_are_in_bytes() {
        for bytes in [
            read_resident_bytes(process::id()),
            read_peak_resident_bytes(process::id()),
        ] {
            assert!((1 << 20..read_total_memory_bytes()).contains(&bytes));
        }
    }
}
