//! The addresses of a datagram.

use std::net::{IpAddr, SocketAddr};

/// The remote and local addresses of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The source of a received datagram, or the destination of a sent one.
    pub remote: SocketAddr,
    /// On a wildcard socket from [`bind_reuseport`](crate::bind_reuseport), the local address that
    /// the datagram was sent to. The reply must use it as its source address.
    pub local: Option<IpAddr>,
}

impl From<SocketAddr> for Route {
    fn from(remote: SocketAddr) -> Self {
        Self {
            remote,
            local: None,
        }
    }
}
