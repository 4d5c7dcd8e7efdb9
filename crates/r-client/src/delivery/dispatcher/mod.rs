//! The [`Dispatcher`]: its state in `state`, and its methods grouped by the event that they handle.

mod backoff;
mod queries;
mod receive;
mod state;
mod timeouts;
mod transmit;

pub use state::Dispatcher;
