//! Detecting memory and file descriptor leaks in a process that runs for the whole test.

use std::thread::sleep;
use std::time::Duration;

use r_harness::{count_open_descriptors, read_resident_bytes};

use crate::checks::Check;

/// The allowed growth of the resident set, in addition to 10%.
const MAX_EXTRA_KIB: u64 = 2048;

pub struct LeakMonitor {
    process_name: &'static str,
    pid: u32,
    initial_descriptor_count: usize,
    resident_kib_samples: Vec<u64>,
}

impl LeakMonitor {
    pub fn new(process_name: &'static str, pid: u32) -> Self {
        Self {
            process_name,
            pid,
            initial_descriptor_count: count_long_lived_descriptors(pid),
            resident_kib_samples: Vec::new(),
        }
    }

    /// Records and returns the current size of the resident set.
    pub fn sample_resident_kib(&mut self) -> u64 {
        let resident_kib = read_resident_bytes(self.pid) >> 10;
        self.resident_kib_samples.push(resident_kib);
        resident_kib
    }

    /// Compares the last quarter of the samples with the second. The first is the warm-up.
    pub fn check_memory(&self) -> Check {
        let early_kib = self.compute_quarter_median(1);
        let late_kib = self.compute_quarter_median(3);
        Check::new(
            late_kib <= early_kib + early_kib / 10 + MAX_EXTRA_KIB,
            format!(
                "{} had {early_kib} KiB resident in the second quarter and {late_kib} KiB in the \
                 last",
                self.process_name
            ),
        )
    }

    pub fn check_descriptors(&self) -> Check {
        let final_count = count_long_lived_descriptors(self.pid);
        Check::new(
            final_count <= self.initial_descriptor_count,
            format!(
                "{} had {} descriptors at the start and {final_count} at the end",
                self.process_name, self.initial_descriptor_count
            ),
        )
    }

    /// Returns the median of one quarter of the samples. The maximum would be misleading, because a
    /// state transfer briefly uses a few megabytes.
    fn compute_quarter_median(&self, quarter_index: usize) -> u64 {
        let sample_count = self.resident_kib_samples.len();
        let range = sample_count * quarter_index / 4..sample_count * (quarter_index + 1) / 4;
        let mut samples = self.resident_kib_samples[range].to_vec();
        samples.sort();
        samples.get(samples.len() / 2).copied().unwrap_or(0)
    }
}

/// Returns the minimum count over one second, which excludes briefly open files and connections.
fn count_long_lived_descriptors(pid: u32) -> usize {
    (0..10)
        .map(|_| {
            sleep(Duration::from_millis(100));
            count_open_descriptors(pid)
        })
        .min()
        .unwrap()
}
