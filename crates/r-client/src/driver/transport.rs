//! The interface between the driver task and the network.

use std::net::SocketAddr;
use std::task::Context;
use std::time::Duration;

/// Sends and receives datagrams in batches: over UDP, or in memory for the test fleet.
pub(crate) trait Transport: Send + Unpin + 'static {
    /// Queues `datagram` for the next [`send_queued`](Self::send_queued).
    fn queue_datagram(&mut self, destination: SocketAddr, datagram: &[u8]);

    /// Sends the queued datagrams, and returns the number that could not be sent.
    fn send_queued(&mut self) -> usize;

    /// Allows the transport to release the resources of each destination for which
    /// `is_server_address` is false. No datagram may be queued when this is called.
    fn prune_destinations(&mut self, _is_server_address: impl Fn(SocketAddr) -> bool) {}

    /// Receives one batch of datagrams into an internal buffer and returns true. If none is
    /// available, returns false and wakes the task when one is.
    ///
    /// With `force_read`, it reads even if the runtime has not reported the socket as readable.
    fn receive_batch(&mut self, context: &mut Context, force_read: bool) -> bool;

    /// Returns whether [`receive_batch`](Self::receive_batch) must be called again before the task
    /// can rely on being woken by an incoming datagram.
    fn needs_poll(&self) -> bool;

    /// Calls `handle_datagram` with the source and bytes of each datagram in the received batch.
    fn process_batch(&mut self, handle_datagram: impl FnMut(SocketAddr, &mut [u8]));

    /// Switches to a new source port for all later datagrams. The previous ports are read until
    /// `close_at`.
    fn change_source_port(&mut self, _close_at: Duration) {}

    /// Switches to a new source port for later datagrams to `destination`. The previous port is
    /// read until `close_at`.
    fn replace_socket(&mut self, _destination: SocketAddr, _close_at: Duration) {}

    /// Returns the earliest `close_at` of the previous sockets that are still open.
    fn get_close_deadline(&self) -> Option<Duration> {
        None
    }

    /// Closes each previous socket whose `close_at` is at or before `now`.
    fn close_expired_sockets(&mut self, _now: Duration) {}
}
