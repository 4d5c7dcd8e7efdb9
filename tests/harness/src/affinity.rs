//! Pinning threads and processes to cores.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Returns the cores that the current thread may run on, in ascending order.
pub fn get_allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU)
        .filter(|&core| allowed.is_set(core))
        .collect()
}

/// Runs `job` with the current thread pinned to `core`. The threads and processes that `job` starts
/// inherit the affinity, and keep it afterwards.
pub fn run_on_core<T>(core: usize, job: impl FnOnce() -> T) -> T {
    let previous_affinity = sched_getaffinity(None).unwrap();
    let mut affinity = CpuSet::new();
    affinity.set(core);

    sched_setaffinity(None, &affinity).unwrap();
    let result = job();
    sched_setaffinity(None, &previous_affinity).unwrap();
    result
}
