//! Decides how much of each tenant's load to shed. `worker/shed.rs` connects the parts.
//!
//! ```text
//! queue samples ─▶ QueueMeter ─▶ Controller ─▶ work budget ─▶ DemandMeter ─▶ AdmitLimits
//!                                                              (max-min)       ▲      │
//!                                                        older peers' limits ──┘      ▼
//!                                                                 each tenant's admit fraction
//! ```
//!
//! Each worker has its own meters and controller, because it has its own socket. They run once per
//! *control interval*. `AdmitLimits` is shared, and applies the lowest fraction for each tenant.

mod controller;
mod demand;
mod limits;
mod queue_meter;

pub use controller::{Controller, DeadlineTracker};
pub use demand::DemandMeter;
pub use limits::{AdmitLimit, AdmitLimits};
pub use queue_meter::{QueueMeasurement, QueueMeter, QueueSample};
