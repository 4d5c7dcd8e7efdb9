//! Creating and binding UDP sockets.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use socket2::{Domain, SockRef, Socket, Type};

use crate::os;

/// The requested `SO_RCVBUF` and `SO_SNDBUF`: enough for about 5,000 datagrams without GRO.
pub const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// Binds a blocking socket with large buffers and GRO enabled. An IPv6 socket is IPv6-only.
pub fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = create_socket(address, false)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// Binds `count` sockets to `address` with `SO_REUSEPORT`, one for each worker. The kernel delivers
/// all datagrams from one source to the same socket. Systems other than Linux do not distribute
/// datagrams among sockets, so there the result is a single socket.
///
/// If `dual_stack` is set, an IPv6 wildcard socket also receives IPv4.
///
/// # Errors
///
/// Fails with `AddrInUse` if any other socket is bound to `address`, even one with `SO_REUSEPORT`.
pub fn bind_reuseport(
    mut address: SocketAddr,
    count: usize,
    dual_stack: bool,
) -> io::Result<Vec<UdpSocket>> {
    let count = if cfg!(target_os = "linux") { count } else { 1 };
    let mut sockets = Vec::with_capacity(count);
    for index in 0..count {
        let socket = create_socket(address, dual_stack)?;
        if address.ip().is_unspecified() {
            os::enable_pktinfo(&socket, address)?;
        }

        // The first socket sets `SO_REUSEPORT` only after its bind, so that a second server's bind
        // fails instead of joining the group and receiving half of the traffic.
        if index > 0 {
            os::enable_reuseport(&socket)?;
        }
        socket.bind(&address.into())?;
        if index == 0 && count > 1 {
            os::enable_reuseport(&socket)?;
        }

        // If the port was 0, the remaining sockets bind to the port that the kernel assigned.
        let socket = UdpSocket::from(socket);
        address = socket.local_addr()?;
        sockets.push(socket);
    }
    Ok(sockets)
}

/// Returns the receive buffer size that the kernel granted, which is comparable with
/// [`SOCKET_BUFFER_BYTES`].
pub fn get_recv_buffer_bytes(socket: &UdpSocket) -> io::Result<usize> {
    // Linux doubles the value to allow for its own overhead, and reports the doubled value.
    let factor = if cfg!(target_os = "linux") { 2 } else { 1 };
    Ok(SockRef::from(socket).recv_buffer_size()? / factor)
}

fn create_socket(address: SocketAddr, dual_stack: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(!dual_stack)?;
    }

    // These options affect only performance, so their errors are ignored.
    let _ = socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
    let _ = socket.set_send_buffer_size(SOCKET_BUFFER_BYTES);
    let _ = os::enable_gro(&socket);
    Ok(socket)
}
