//! Registration of a UDP socket with tokio.

use std::io;
use std::net::UdpSocket;
use std::ops::Deref;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A non-blocking UDP socket that is registered with tokio for read readiness only.
///
/// `tokio::net::UdpSocket` also registers for write readiness, which wakes the runtime after every
/// send.
pub struct AsyncUdpSocket(AsyncFd<UdpSocket>);

impl AsyncUdpSocket {
    /// Makes `socket` non-blocking and registers it with the current runtime.
    pub fn new(socket: UdpSocket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // SAFETY: the socket owns its file descriptor, and this type gives no mutable access to it.
        let registered = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) };
        Ok(Self(registered?))
    }
}

impl Deref for AsyncUdpSocket {
    type Target = AsyncFd<UdpSocket>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
