//! DNS discovery of a fleet's servers.
//!
//! A [`Client`](crate::Client) runs discovery in the background by itself. This module is public
//! for programs that need the same lookups: [`Discovery`] lists the servers as a client would, and
//! [`Resolver::inspect_srv_targets`] also reports the records that a client would skip.

mod address_cache;
mod dns_server;
mod error;
mod inspect;
#[cfg(test)]
mod mock_dns;
mod resolver;
mod retention;
mod source;
mod target;

pub use dns_server::read_dns_server_from_env;
pub(crate) use dns_server::{DNS_SERVER_VARIABLE, parse_dns_server};
pub use error::LookupError;
pub use inspect::TargetDetails;
pub use resolver::Resolver;
pub use source::Discovery;
pub use target::{SRV_PREFIX, SrvName};
