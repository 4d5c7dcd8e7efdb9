//! Operations on the fleet: each encodes a PDU, passes it to the driver, and decodes the reply.
//!
//! - `limiter` has the shared state, the probes and the test for native support.
//! - `check` requests a decision.
//! - `updates` sends amendments and records.
//! - `top` reads the heavy hitters, and `names` reports their names.

mod check;
mod limiter;
mod names;
mod top;
mod updates;

pub(crate) use limiter::RemoteLimiter;
pub(crate) use updates::AmendmentReply;
