//! What a node's threads and tasks run on: the clock, shutdown, liveness and periodic work.

mod activity;
pub mod clock;
mod core;
mod liveness;
pub mod maintenance;
mod phase_tracker;
mod shutdown;
mod skew_log;
mod yield_budget;

pub use self::core::Core;
pub use activity::ActivitySignal;
pub use liveness::{Heartbeat, Liveness};
pub use phase_tracker::{PhaseTracker, Readiness};
pub use shutdown::Shutdown;
pub use skew_log::run_skew_log_loop;
pub use yield_budget::YieldBudget;
