//! Direct inspection of each node of a fleet, for `status` and `doctor`.
//!
//! `r-client` is designed to mask the failure of individual nodes, so these commands query DNS and
//! each node's HTTP and UDP ports themselves.

mod args;
mod clock;
mod endpoint;
mod http_status;
mod peers;
mod srv;
mod udp_probe;

pub use args::InspectArgs;
pub use clock::get_unix_time_ms;
pub use endpoint::{DnsProblem, Endpoint};
pub use http_status::{StatusError, StatusSample, fetch_endpoint_status, fetch_status};
pub use peers::{find_unlisted_peers, iter_current_peers};
pub use udp_probe::{ProbeReply, UdpProbe};
