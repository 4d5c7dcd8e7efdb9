//! The TCP transport for [`r_fleet`].
//!
//! Every node pulls from every peer, so two nodes have two connections. `client` makes the outbound
//! one and drives a [`r_fleet::Link`] over it, and `server` responds on the inbound one.
//! `membership` runs one client task for each known peer address.

mod assignments;
mod channel;
mod client;
mod cpu_meter;
mod discovery;
mod duplicate_id;
mod membership;
mod pacing;
mod server;
mod service;
mod shedding_signal;
mod stats;

pub use channel::PROTOCOL_VERSION;
pub use discovery::PeerSource;
pub use service::PeerService;
pub use stats::PeerStats;
