//! Measures stalls of the test machine: periods in which a CPU did not schedule a runnable thread.
//!
//! A stall of the machine makes every node lose its serving lease at once. That is a fault which
//! the test did not inject, so the checks in `call_checks` need to know when it happened.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The shortest gap between two samples that counts as a stall. A node's lease lapses after 250 ms
/// and is renewed every 50 ms, so a shorter delay cannot make a node stop serving.
const MIN_STALL: Duration = Duration::from_millis(200);

const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);

/// Records stalls from its start until it is finished or dropped.
///
/// It runs one sampling thread on each CPU, because a hypervisor can pause a single virtual CPU.
pub struct StallMonitor {
    is_stopping: Arc<AtomicBool>,
    samplers: Vec<JoinHandle<Vec<Range<Instant>>>>,
}

impl StallMonitor {
    pub fn start() -> Self {
        let is_stopping = Arc::new(AtomicBool::new(false));
        let allowed_cpus = sched_getaffinity(None).unwrap();
        let samplers = (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed_cpus.is_set(cpu))
            .map(|cpu| spawn_sampler(cpu, Arc::clone(&is_stopping)))
            .collect();

        Self {
            is_stopping,
            samplers,
        }
    }

    /// Stops sampling and returns the stalls of all CPUs, which may overlap.
    pub fn finish(mut self) -> Vec<Range<Instant>> {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.samplers
            .drain(..)
            .flat_map(|sampler| sampler.join().unwrap())
            .collect()
    }
}

impl Drop for StallMonitor {
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }
}

fn spawn_sampler(cpu: usize, is_stopping: Arc<AtomicBool>) -> JoinHandle<Vec<Range<Instant>>> {
    // Taken before the spawn, so that a stall which delays the thread's start is recorded too.
    let started_at = Instant::now();

    thread::spawn(move || {
        let mut affinity = CpuSet::new();
        affinity.set(cpu);
        sched_setaffinity(None, &affinity).unwrap();

        let samples = std::iter::from_fn(|| {
            (!is_stopping.load(Ordering::Relaxed)).then(|| {
                thread::sleep(SAMPLE_INTERVAL);
                Instant::now()
            })
        });
        find_stalls(started_at, samples)
    })
}

/// Returns each gap of at least [`MIN_STALL`] between consecutive sample times.
fn find_stalls(started_at: Instant, samples: impl Iterator<Item = Instant>) -> Vec<Range<Instant>> {
    let mut stalls = Vec::new();
    let mut previous = started_at;
    for sample in samples {
        if sample - previous >= MIN_STALL {
            stalls.push(previous..sample);
        }
        previous = sample;
    }
    stalls
}

mod tests {
    use super::*;

    #[test]
    fn only_gaps_of_at_least_min_stall_are_reported() {
        let start = Instant::now();
        let to_instant = |offset_ms| start + Duration::from_millis(offset_ms);
        let samples = [200, 210, 409, 420, 1420, 1430].map(to_instant);

        assert_eq!(
            find_stalls(start, samples.into_iter()),
            [start..to_instant(200), to_instant(420)..to_instant(1420)]
        );
    }
}
