//! Detects a blocked UDP worker or maintenance thread, for `/healthz` and the systemd watchdog.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use r_engine::LocalTime;

use super::clock;

/// The time of one thread's last loop iteration. It is aligned to prevent false sharing between
/// threads.
#[repr(align(128))]
pub struct Heartbeat(AtomicU64);

impl Heartbeat {
    #[inline]
    pub fn record(&self, now: LocalTime) {
        self.0.store(now.as_micros(), Relaxed);
    }

    fn recorded_at(&self) -> LocalTime {
        LocalTime::from_micros(self.0.load(Relaxed))
    }
}

/// The heartbeats of the threads that a node needs in order to serve.
#[derive(Default)]
pub struct Liveness {
    heartbeats: Mutex<Vec<Arc<Heartbeat>>>,
}

impl Liveness {
    /// Starts to monitor one more thread, which must keep updating the returned heartbeat.
    pub fn register_thread(&self) -> Arc<Heartbeat> {
        let heartbeat = Arc::new(Heartbeat(clock::monotonic_now().as_micros().into()));
        self.heartbeats.lock().push(heartbeat.clone());
        heartbeat
    }

    /// Returns the age of the oldest heartbeat, or zero if no thread is registered.
    pub fn get_max_heartbeat_age(&self) -> Duration {
        let now = clock::monotonic_now();
        let max_age_us = self
            .heartbeats
            .lock()
            .iter()
            .map(|heartbeat| now.saturating_micros_since(heartbeat.recorded_at()))
            .max();
        Duration::from_micros(max_age_us.unwrap_or(0))
    }
}
