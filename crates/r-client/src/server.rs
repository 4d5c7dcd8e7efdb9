//! A server's ID and addresses, as discovery produces them and delivery consumes them.

use std::net::SocketAddr;

use r_wire::ServerId;

/// The maximum number of servers that a client uses. If DNS lists more, it keeps the oldest.
pub const MAX_SERVERS: usize = 64;

/// One server of a fleet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Server {
    /// The server's ID from DNS. If `None`, the client learns the ID from authenticated replies
    /// that come from one of `addresses`.
    pub id: Option<ServerId>,
    /// The server's addresses. Requests go to all of them until one replies, and to all of them
    /// again when that address misses a first round.
    pub addresses: Vec<SocketAddr>,
}

impl From<SocketAddr> for Server {
    fn from(address: SocketAddr) -> Self {
        Self {
            id: None,
            addresses: vec![address],
        }
    }
}
