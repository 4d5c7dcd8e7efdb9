//! Reports a node's state to operators and supervisors, over HTTP (`--http`) and to systemd.

mod collector;
mod http;
mod metrics;
mod status;
mod systemd;

pub use collector::StatsSources;
pub use http::start_http_server;
pub use systemd::SystemdNotifier;
