//! Runs a [`Dispatcher`](crate::delivery::Dispatcher) on tokio.
//!
//! Callers submit requests through the [`DriverHandle`]. One [`DriverTask`] per client does all of
//! the sending, receiving and timer handling, through a [`Transport`].

mod handle;
mod query;
mod task;
mod transport;
mod udp;

pub(crate) use handle::DriverHandle;
pub(crate) use task::DriverTask;
pub(crate) use transport::Transport;
pub(crate) use udp::UdpTransport;
