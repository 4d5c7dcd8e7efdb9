//! The UDP transport.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::task::{Context, Poll};
use std::time::Duration;

use r_sys::{AsyncUdpSocket, RecvBatch, SendBatch};

use super::transport::Transport;

/// The number of packets received in one system call. With GRO (generic receive offload), each
/// packet may contain up to 64 replies.
const RECV_BATCH_SLOTS: usize = 32;

/// A transport with one socket for each server address.
///
/// - The sockets are separate because datagrams for a dead host on the same link stay in the send
///   buffer while they wait for ARP, and would fill a shared buffer.
/// - They are unconnected, so that ICMP errors are never reported.
/// - Each keeps its source port unless a server requests a change or its replies stop arriving. A
///   server selects its worker by source port, and two workers could handle one client's datagrams
///   out of order.
pub(crate) struct UdpTransport {
    endpoints: Vec<Endpoint>,
    /// The indexes of the endpoints that have queued datagrams, in the order of queueing.
    indexes_to_send: Vec<usize>,
    /// The endpoint that the last batch came from. The next receive tries it first.
    next_receive_index: usize,
    /// Whether an endpoint has been added since the last pruning.
    has_new_endpoints: bool,
    recv_batch: RecvBatch,
    /// Whether every socket will wake the task when it becomes readable. False after a socket was
    /// bound or returned a batch, until all sockets have been polled and found empty.
    is_waker_registered: bool,
}

/// The socket and the send queue for one server address.
struct Endpoint {
    destination: SocketAddr,
    send_batch: SendBatch,
    /// The number of datagrams in `send_batch`.
    queued_count: usize,
    /// Bound on first use, and again after a failure: the host may lack this IP version.
    socket: Option<AsyncUdpSocket>,
    previous_socket: Option<PreviousSocket>,
}

/// The socket that was used before the last port change, where replies may still arrive.
struct PreviousSocket {
    socket: AsyncUdpSocket,
    close_at: Duration,
}

impl UdpTransport {
    pub fn new() -> Self {
        Self {
            endpoints: Vec::new(),
            indexes_to_send: Vec::new(),
            next_receive_index: 0,
            has_new_endpoints: false,
            recv_batch: RecvBatch::new(RECV_BATCH_SLOTS),
            is_waker_registered: true,
        }
    }

    /// Returns the index of the endpoint for `destination`, which is added if there is none.
    fn find_or_add_endpoint(&mut self, destination: SocketAddr) -> usize {
        let existing_index = self
            .endpoints
            .iter()
            .position(|endpoint| endpoint.destination == destination);

        existing_index.unwrap_or_else(|| {
            self.endpoints.push(Endpoint::new(destination));
            self.has_new_endpoints = true;
            self.endpoints.len() - 1
        })
    }
}

impl Transport for UdpTransport {
    fn queue_datagram(&mut self, destination: SocketAddr, datagram: &[u8]) {
        // The dispatcher groups datagrams by destination, so the last endpoint usually matches.
        let index = match self.indexes_to_send.last() {
            Some(&index) if self.endpoints[index].destination == destination => index,
            _ => {
                let index = self.find_or_add_endpoint(destination);
                self.indexes_to_send.push(index);
                index
            }
        };

        let endpoint = &mut self.endpoints[index];
        endpoint.send_batch.push(destination.into(), datagram);
        endpoint.queued_count += 1;
    }

    fn send_queued(&mut self) -> usize {
        let mut error_count = 0;
        for index in self.indexes_to_send.drain(..) {
            let endpoint = &mut self.endpoints[index];
            if endpoint.socket.is_none() {
                match endpoint.bind_socket() {
                    Ok(socket) => endpoint.socket = Some(socket),
                    Err(error) => {
                        let destination = endpoint.destination;
                        tracing::debug!(%error, %destination, "cannot bind a UDP socket");
                    }
                }
                self.is_waker_registered = false;
            }
            error_count += endpoint.send_queued();
        }
        error_count
    }

    fn prune_destinations(&mut self, is_server_address: impl Fn(SocketAddr) -> bool) {
        if std::mem::take(&mut self.has_new_endpoints) {
            self.endpoints
                .retain(|endpoint| is_server_address(endpoint.destination));
            self.next_receive_index = 0;
        }
    }

    fn receive_batch(&mut self, context: &mut Context, force_read: bool) -> bool {
        let first_index = self.next_receive_index;
        let received_index = (first_index..self.endpoints.len())
            .chain(0..first_index)
            .find(|&index| {
                self.endpoints[index].receive_batch(&mut self.recv_batch, context, force_read)
            });

        self.next_receive_index = received_index.unwrap_or(0);
        self.is_waker_registered = received_index.is_none();
        received_index.is_some()
    }

    fn needs_poll(&self) -> bool {
        !self.is_waker_registered
    }

    fn process_batch(&mut self, mut handle_datagram: impl FnMut(SocketAddr, &mut [u8])) {
        for (route, datagram) in self.recv_batch.datagrams() {
            handle_datagram(route.remote, datagram);
        }
    }

    fn change_source_port(&mut self, close_at: Duration) {
        for endpoint in &mut self.endpoints {
            endpoint.replace_socket(close_at);
        }
        self.is_waker_registered = false;
    }

    fn replace_socket(&mut self, destination: SocketAddr, close_at: Duration) {
        for endpoint in &mut self.endpoints {
            if endpoint.destination == destination {
                endpoint.replace_socket(close_at);
                self.is_waker_registered = false;
            }
        }
    }

    fn get_close_deadline(&self) -> Option<Duration> {
        self.endpoints
            .iter()
            .filter_map(|endpoint| Some(endpoint.previous_socket.as_ref()?.close_at))
            .min()
    }

    fn close_expired_sockets(&mut self, now: Duration) {
        for endpoint in &mut self.endpoints {
            endpoint
                .previous_socket
                .take_if(|previous| previous.close_at <= now);
        }
    }
}

impl Endpoint {
    fn new(destination: SocketAddr) -> Self {
        Self {
            destination,
            send_batch: SendBatch::default(),
            queued_count: 0,
            socket: None,
            previous_socket: None,
        }
    }

    /// Binds a socket of the destination's IP version to an ephemeral port.
    fn bind_socket(&self) -> io::Result<AsyncUdpSocket> {
        let wildcard: IpAddr = match self.destination {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        AsyncUdpSocket::new(r_sys::bind((wildcard, 0).into())?)
    }

    /// Binds a new socket, and keeps the current one for receiving until `close_at`. If binding
    /// fails, nothing changes.
    fn replace_socket(&mut self, close_at: Duration) {
        // The current socket is still open, so the new one cannot get the same port.
        if self.socket.is_some()
            && let Ok(socket) = self.bind_socket()
        {
            self.previous_socket = self
                .socket
                .replace(socket)
                .map(|socket| PreviousSocket { socket, close_at });
        }
    }

    /// Fills `batch` from the first of this endpoint's sockets that has datagrams. Returns whether
    /// one did.
    fn receive_batch(
        &self,
        batch: &mut RecvBatch,
        context: &mut Context,
        force_read: bool,
    ) -> bool {
        self.previous_socket
            .iter()
            .map(|previous| &previous.socket)
            .chain(&self.socket)
            .any(|socket| {
                while let Poll::Ready(Ok(mut readiness)) = socket.poll_read_ready(context) {
                    let has_received = batch.receive(socket.get_ref()).is_ok();
                    // A batch that is not full has drained the socket. Clearing the readiness now
                    // saves the system call that would only return `WouldBlock`.
                    if !batch.is_full() {
                        readiness.clear_ready();
                    }
                    if has_received {
                        return true;
                    }
                }
                force_read && batch.receive(socket.get_ref()).is_ok()
            })
    }

    /// Sends the queued datagrams, and returns the number that could not be sent. Without a socket
    /// they are all discarded.
    fn send_queued(&mut self) -> usize {
        let queued_count = std::mem::take(&mut self.queued_count);
        match &self.socket {
            Some(socket) => self.send_batch.flush(socket.get_ref()),
            None => {
                self.send_batch = SendBatch::default();
                queued_count
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    #[tokio::test]
    async fn pruning_closes_sockets_of_removed_servers_and_keeps_the_others() {
        let servers = [(); 5].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let [permanent_address, temporary_addresses @ ..] = servers
            .each_ref()
            .map(|server| server.local_addr().unwrap());
        let mut transport = UdpTransport::new();
        let mut sources = Vec::new();

        for temporary_address in temporary_addresses {
            transport.queue_datagram(temporary_address, b"call");
            transport.queue_datagram(permanent_address, b"call");
            assert_eq!(transport.send_queued(), 0);

            let current_addresses = [permanent_address, temporary_address];
            transport.prune_destinations(|address| current_addresses.contains(&address));
            assert_eq!(transport.endpoints.len(), 2);

            let (_, source) = servers[0].recv_from(&mut [0; 4]).unwrap();
            sources.push(source);
        }

        assert_eq!(sources, [sources[0]; 4]);
    }
}
