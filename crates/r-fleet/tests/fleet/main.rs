//! Tests of one link between two real engines, on virtual time.
//!
//! `tests/sim` tests whole fleets under random faults.

mod abandonment;
mod budget;
mod cold;
mod event_capture;
mod events;
mod harness;
mod limit_polling;
mod refresh;
