//! A node's periodic work. Each loop runs on its own thread until shutdown.

use std::time::Duration;

use r_engine::{Engine, Now};
use r_fleet::TICK_US;

use super::clock;
use super::core::Core;
use super::liveness::Heartbeat;
use super::phase_tracker::PhaseTracker;
use super::shutdown::Shutdown;
use super::yield_budget::YieldBudget;

const TICK_INTERVAL: Duration = Duration::from_micros(TICK_US);
const HEAP_TRIM_INTERVAL: Duration = Duration::from_secs(5);
/// Leaves two thirds of a tick for sweeping, however busy the UDP workers are.
const SWEEP_YIELD_BUDGET: Duration = Duration::from_micros(TICK_US / 3);

/// Every `TICK_US`, renews the serving lease and removes expired state.
pub fn run_tick_loop(core: &Core, phase_tracker: &PhaseTracker, heartbeat: &Heartbeat) {
    let mut last_tick_at = clock::monotonic_now();
    loop {
        let now = clock::now();
        let phase = core.fleet.tick(now.monotonic);
        core.fleet
            .advance_horizon_without_peers(&core.engine, now.monotonic);
        heartbeat.record(now.monotonic);
        phase_tracker.record_tick(&core.fleet, phase, now.monotonic - last_tick_at);
        last_tick_at = now.monotonic;

        sweep_due_shards(&core.engine, now);
        if core.shutdown.sleep(TICK_INTERVAL).is_break() {
            return;
        }
    }
}

/// Removes expired state for at most one tick. A longer sweep would delay the next tick, which the
/// fleet could detect as a stall.
fn sweep_due_shards(engine: &Engine, now: Now) {
    let deadline = now.monotonic + TICK_US;
    let mut yield_budget = YieldBudget::new(SWEEP_YIELD_BUDGET);
    while engine.sweep_next_shard(now) && clock::monotonic_now() < deadline {
        yield_budget.yield_if_due();
    }
}

/// Returns free heap pages to the operating system, so that memory use falls after a spike.
///
/// This is not part of the tick loop, because trimming a large heap is slow.
pub fn run_heap_trim_loop(shutdown: &Shutdown) {
    while shutdown.sleep(HEAP_TRIM_INTERVAL).is_continue() {
        r_sys::trim_heap();
    }
}
