//! The UDP socket under every raw load: the benchmark's and
//! [`LoadGenerator`](crate::LoadGenerator).

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use r_sys::{RecvBatch, SendBatch};

const SINGLE_REPLY_BUFFER_BYTES: usize = 1500;

/// An IPv4 UDP socket that sends each datagram to every one of its servers, in GSO batches.
pub struct BatchSocket {
    socket: UdpSocket,
    servers: Vec<SocketAddr>,
    /// One for each server, because only consecutive datagrams to one server form a GSO batch.
    send_batches: Vec<SendBatch>,
    receiver: Receiver,
}

enum Receiver {
    /// For at most one reply in flight, where `recv` costs less than `recvmmsg`.
    Single(Vec<u8>),
    Batch(RecvBatch),
}

impl BatchSocket {
    /// Binds a socket that receives up to `batch_size` packets in one system call.
    ///
    /// [`BatchSocket::receive`] blocks for at most `read_timeout`, and never blocks if that is
    /// `None`. With one server and a `batch_size` of 1, only one request may be in flight.
    ///
    /// # Errors
    ///
    /// If the socket cannot be bound, configured or connected.
    pub fn bind(
        servers: &[SocketAddr],
        batch_size: usize,
        read_timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let local_ip = if servers[0].ip().is_loopback() {
            Ipv4Addr::LOCALHOST
        } else {
            Ipv4Addr::UNSPECIFIED
        };
        let socket = r_sys::bind((local_ip, 0).into())?;
        match read_timeout {
            Some(timeout) => socket.set_read_timeout(Some(timeout))?,
            None => socket.set_nonblocking(true)?,
        }
        if let [server] = servers {
            socket.connect(server)?;
        }

        let receiver = if batch_size == 1 && servers.len() == 1 {
            Receiver::Single(vec![0; SINGLE_REPLY_BUFFER_BYTES])
        } else {
            Receiver::Batch(RecvBatch::new(batch_size))
        };
        Ok(Self {
            socket,
            servers: servers.to_vec(),
            send_batches: servers.iter().map(|_| SendBatch::default()).collect(),
            receiver,
        })
    }

    /// The number of servers.
    #[inline]
    pub fn server_count(&self) -> usize {
        self.servers.len()
    }

    /// Queues `datagram` for every server, until [`BatchSocket::flush`].
    #[inline]
    pub fn queue(&mut self, datagram: &[u8]) {
        for (batch, &server) in self.send_batches.iter_mut().zip(&self.servers) {
            batch.push(server.into(), datagram);
        }
    }

    /// Queues `datagram` for the server with `server_index`, until [`BatchSocket::flush`].
    #[inline]
    pub fn queue_for_server(&mut self, server_index: usize, datagram: &[u8]) {
        self.send_batches[server_index].push(self.servers[server_index].into(), datagram);
    }

    /// Returns the number of packets that the kernel dropped because the receive buffer was full.
    ///
    /// # Errors
    ///
    /// If the system does not count them.
    pub fn get_drop_count(&self) -> io::Result<u32> {
        r_sys::get_drop_count(&self.socket)
    }

    /// Sends the queued datagrams, and returns the number that the kernel rejected.
    #[inline]
    pub fn flush(&mut self) -> usize {
        self.send_batches
            .iter_mut()
            .map(|batch| batch.flush(&self.socket))
            .sum()
    }

    /// Sends `datagram` to the only server, bypassing the queue.
    ///
    /// A connected socket caches its route, so this is cheaper than a batch of one datagram. The
    /// load needs that saving to be faster than the server.
    ///
    /// # Errors
    ///
    /// If the socket has several servers, or the kernel rejects the datagram.
    #[inline]
    pub fn send_unbatched(&self, datagram: &[u8]) -> io::Result<()> {
        self.socket.send(datagram).map(drop)
    }

    /// Receives once, and calls `on_datagram` with each datagram and the index of its server.
    /// Returns false if no datagram arrived.
    ///
    /// # Errors
    ///
    /// If the receive fails, a datagram's source is not one of the servers, or `on_datagram` fails.
    #[inline]
    pub fn receive<E: From<io::Error>>(
        &mut self,
        mut on_datagram: impl FnMut(&mut [u8], usize) -> Result<(), E>,
    ) -> Result<bool, E> {
        match &mut self.receiver {
            Receiver::Single(buffer) => match self.socket.recv(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                length => on_datagram(&mut buffer[..length?], 0)?,
            },
            Receiver::Batch(batch) => {
                match batch.receive(&self.socket) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                    result => result?,
                }
                for (route, datagram) in batch.datagrams() {
                    on_datagram(datagram, find_server_index(&self.servers, route.remote)?)?;
                }
            }
        }
        Ok(true)
    }
}

#[inline]
fn find_server_index(servers: &[SocketAddr], source: SocketAddr) -> io::Result<usize> {
    servers
        .iter()
        .position(|&server| server == source)
        .ok_or_else(|| io::Error::other(format!("a datagram came from unknown address {source}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wait::{WAIT_TIMEOUT, wait_until};

    /// Sends `datagrams` to `server_count` echo servers, and returns the sorted echoes with their
    /// server indexes.
    fn collect_echoes(server_count: usize, datagrams: &[&[u8]]) -> Vec<(usize, Vec<u8>)> {
        let servers: Vec<_> = (0..server_count)
            .map(|_| UdpSocket::bind("127.0.0.1:0").unwrap())
            .collect();
        let addresses: Vec<_> = servers
            .iter()
            .map(|server| server.local_addr().unwrap())
            .collect();
        let mut socket = BatchSocket::bind(&addresses, datagrams.len(), None).unwrap();
        assert!(!socket.receive(|_, _| io::Result::Ok(())).unwrap());

        for datagram in datagrams {
            socket.queue(datagram);
        }
        assert_eq!(socket.flush(), 0);

        for server in &servers {
            server.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
            for _ in datagrams {
                let mut buffer = [0; 16];
                let (length, source) = server.recv_from(&mut buffer).unwrap();
                server.send_to(&buffer[..length], source).unwrap();
            }
        }

        let mut echoes = Vec::new();
        wait_until("every echo", || {
            let result = socket.receive(|datagram, server_index| {
                echoes.push((server_index, datagram.to_vec()));
                io::Result::Ok(())
            });
            result.unwrap();
            echoes.len() == server_count * datagrams.len()
        });
        echoes.sort();
        echoes
    }

    #[test]
    fn single_datagram_is_echoed() {
        assert_eq!(collect_echoes(1, &[b"a"]), [(0, b"a".to_vec())]);
    }

    #[test]
    fn batch_reaches_every_server_and_replies_have_the_server_index() {
        let expected = [(0, b"a"), (0, b"b"), (1, b"a"), (1, b"b")]
            .map(|(server_index, datagram)| (server_index, datagram.to_vec()));
        assert_eq!(collect_echoes(2, &[b"a", b"b"]), expected);
    }
}
