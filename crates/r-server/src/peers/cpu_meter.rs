//! Measures the CPU time of repair for the fleet's repair budget.

use std::sync::Arc;
use std::time::Duration;

use r_fleet::{CpuSample, TICK_US};
use rustix::time::{ClockId, clock_gettime};

use super::shedding_signal::SheddingSignal;
use crate::runtime::{Core, clock};

/// Reports CPU usage to the fleet whenever the node sheds, until it is aborted.
///
/// It must run on the same thread as all other peer tasks. That thread's CPU time then covers every
/// export and import, with their encryption and system calls. Its other tasks, such as the admin
/// HTTP server, add little.
pub async fn run_cpu_meter(core: Arc<Core>, shedding_signal: SheddingSignal) {
    loop {
        shedding_signal.wait_until_shedding().await;
        report_samples(&core).await;
    }
}

/// Reports a sample now and then every `TICK_US`, until the repair budget is no longer in effect.
async fn report_samples(core: &Core) {
    let mut previous = CpuTimes::read();
    loop {
        let current = CpuTimes::read();
        let repair_us = current.thread_us.saturating_sub(previous.thread_us);
        let process_us = current.process_us.saturating_sub(previous.process_us);
        previous = current;

        let sample = CpuSample {
            repair_us,
            other_us: process_us.saturating_sub(repair_us),
            is_overloaded: core.engine.is_shedding(),
        };
        let now = clock::monotonic_now();
        core.fleet.record_cpu_sample(sample, now);
        if !core.fleet.has_repair_budget(now) {
            return;
        }
        tokio::time::sleep(Duration::from_micros(TICK_US)).await;
    }
}

struct CpuTimes {
    thread_us: u64,
    process_us: u64,
}

impl CpuTimes {
    fn read() -> Self {
        Self {
            thread_us: read_clock_us(ClockId::ThreadCPUTime),
            process_us: read_clock_us(ClockId::ProcessCPUTime),
        }
    }
}

fn read_clock_us(clock_id: ClockId) -> u64 {
    Duration::try_from(clock_gettime(clock_id)).map_or(0, |time| time.as_micros() as u64)
}
