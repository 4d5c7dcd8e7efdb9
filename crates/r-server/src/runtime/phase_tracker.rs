//! Logs and broadcasts changes of the node's [`Phase`], and measures the time spent not ready.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use r_fleet::{Fleet, Phase};
use tokio::sync::watch;
use tracing::{info, warn};

/// A node's phase, and whether it serves as a cold node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Readiness {
    pub phase: Phase,
    pub is_cold: bool,
}

impl Readiness {
    pub fn is_warm(self) -> bool {
        self.phase == Phase::Serving && !self.is_cold
    }
}

/// The node's readiness as of the last maintenance tick.
pub struct PhaseTracker {
    readiness: watch::Sender<Readiness>,
    not_ready_us: AtomicU64,
}

impl Default for PhaseTracker {
    fn default() -> Self {
        Self {
            readiness: watch::Sender::new(Readiness {
                phase: Phase::Loading,
                is_cold: false,
            }),
            not_ready_us: AtomicU64::new(0),
        }
    }
}

impl PhaseTracker {
    /// Returns a receiver that wakes when the readiness changes.
    pub fn subscribe(&self) -> watch::Receiver<Readiness> {
        self.readiness.subscribe()
    }

    /// The total time spent synchronizing instead of serving, accurate to one tick.
    pub fn not_ready_ms(&self) -> u64 {
        self.not_ready_us.load(Relaxed) / 1000
    }

    /// Records that `fleet` is in `phase`, `elapsed_us` after the previous tick.
    pub fn record_tick(&self, fleet: &Fleet, phase: Phase, elapsed_us: u64) {
        if phase != Phase::Serving {
            self.not_ready_us.fetch_add(elapsed_us, Relaxed);
        }

        let is_cold = fleet.is_cold();
        let readiness = Readiness { phase, is_cold };
        let previous = *self.readiness.borrow();
        if phase != previous.phase {
            log_phase_change(fleet, previous.phase, phase);
        }
        match (previous.is_cold, is_cold) {
            (false, true) => {
                warn!(
                    "node is cold: it may lack a peer's counts, so it decides only retransmissions"
                );
            }
            (true, false) => info!("node is warm"),
            _ => {}
        }
        if readiness != previous {
            self.readiness.send_replace(readiness);
        }
    }
}

fn log_phase_change(fleet: &Fleet, previous_phase: Phase, phase: Phase) {
    const NOT_SERVING: &str = "not serving until synchronized with peers";

    match (previous_phase, phase) {
        // Scripts wait for this line. No line that can precede it may contain the word.
        (_, Phase::Serving) => info!(server_id = %fleet.identity().server_id, "serving"),
        (Phase::Serving, _) => match fleet.last_stall() {
            Some(stall) => {
                let stall_ms = stall.as_millis() as u64;
                warn!(reason = "stall", stall_ms, "{NOT_SERVING}");
            }
            // The node had started to serve without state, and has now reached a peer with state.
            None => warn!(reason = "new_peer", "{NOT_SERVING}"),
        },
        _ => info!("synchronizing with peers"),
    }
}
