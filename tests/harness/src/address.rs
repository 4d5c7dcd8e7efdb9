//! Free socket addresses for servers that have not started yet.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

use crate::wait::wait_for;

/// Below Linux's ephemeral range, so the kernel never assigns one of these to another socket.
const PORTS: Range<u16> = 10_000..30_000;

/// Returns a loopback address that is free for both UDP and TCP.
///
/// The IP address is random within 127.0.0.0/8 and the port is not ephemeral. The address can
/// therefore be given to peers before it is bound, and it stays free while its server restarts.
pub fn find_free_address() -> SocketAddr {
    // Only a wildcard socket can conflict, and it conflicts on every IP address. So the port is
    // tested on one random IP address and returned with another, which has never been bound.
    let port = find_free_address_on(generate_loopback_ip()).port();
    SocketAddr::new(generate_loopback_ip(), port)
}

/// Returns an address on `ip` whose port is not ephemeral, and is free for both UDP and TCP.
pub fn find_free_address_on(ip: IpAddr) -> SocketAddr {
    wait_for(&format!("a free port on {ip}"), || {
        let address = SocketAddr::new(ip, rand::random_range(PORTS));
        let is_free = UdpSocket::bind(address).is_ok() && TcpListener::bind(address).is_ok();
        is_free.then_some(address)
    })
}

fn generate_loopback_ip() -> IpAddr {
    Ipv4Addr::from_bits(rand::random_range(0x7F01_0000..0x7FFF_0000)).into()
}
