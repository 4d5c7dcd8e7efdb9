//! What the log, the snapshot and compaction all use.

use std::fs;
use std::sync::Arc;

use r_engine::{Engine, Now};

use super::clock_reading::{BootId, ClockReading, UNKNOWN_BOOT_ID};
use super::state_dir::StateDir;
use crate::runtime::clock;

/// An engine, the directory that stores its state, and their clock.
pub struct StorageContext {
    pub state_dir: Arc<StateDir>,
    pub engine: Arc<Engine>,
    pub boot_id: BootId,
    /// Tests substitute a simulated clock.
    pub clock: Box<dyn Fn() -> Now + Send + Sync>,
}

impl StorageContext {
    /// Returns a context with the system's clocks.
    pub fn new(state_dir: Arc<StateDir>, engine: Arc<Engine>) -> Self {
        Self {
            state_dir,
            engine,
            boot_id: read_boot_id().unwrap_or(UNKNOWN_BOOT_ID),
            clock: Box::new(clock::now),
        }
    }

    pub fn now(&self) -> Now {
        (self.clock)()
    }

    pub fn read_clocks(&self) -> ClockReading {
        ClockReading::new(self.now(), self.boot_id)
    }

    pub fn count_buckets(&self) -> u64 {
        let tenants = self.engine.collect_stats().tenants;
        tenants.iter().map(|tenant| tenant.buckets).sum()
    }
}

fn read_boot_id() -> Option<BootId> {
    let uuid = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let value = u128::from_str_radix(&uuid.trim().replace('-', ""), 16).ok()?;
    Some(value.to_be_bytes())
}
