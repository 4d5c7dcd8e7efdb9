//! A connection that sends a [`RequestSequence`] to one node, or to every node of a fleet.

use std::mem;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use r_harness::{BatchSocket, get_unix_time_ms};

use super::connection::Connection;
use super::sequence::{RequestEncoder, RequestSequence};

pub struct UdpConnection {
    socket: BatchSocket,
    encoder: RequestEncoder,
    /// The serial number of the first request in the current batch.
    first_serial: u64,
    /// For each request in the current batch, a bit for each server that has not replied.
    pending_servers: Vec<u8>,
}

impl UdpConnection {
    /// `batch_size` is the most requests in flight, or for an open loop, the most packets to
    /// receive in one system call.
    pub fn connect(
        servers: &[SocketAddr],
        sequence: Arc<RequestSequence>,
        batch_size: u64,
    ) -> Result<Self> {
        Ok(Self {
            socket: BatchSocket::bind(servers, batch_size as usize, None)?,
            encoder: RequestEncoder::new(sequence),
            first_serial: 0,
            pending_servers: Vec::new(),
        })
    }

    /// Sends the requests with `serials`, and their reports, to every server. A batched datagram
    /// that the kernel rejects will count as lost.
    pub fn send_requests(&mut self, serials: Range<u64>) -> Result<()> {
        let now_ms = get_unix_time_ms();
        for serial in serials.clone() {
            if let Some(report) = self.encoder.seal_report(serial, now_ms) {
                self.socket.queue(report);
            }
        }

        if serials.end - serials.start == 1 && self.socket.server_count() == 1 {
            let request = self.encoder.seal_request(serials.start, now_ms);
            self.socket.send_unbatched(request)?;
        } else {
            for serial in serials {
                self.socket.queue(self.encoder.seal_request(serial, now_ms));
            }
        }
        self.socket.flush();
        Ok(())
    }

    /// Verifies the replies that have arrived, and calls `on_reply` with the serial number and the
    /// server index of each. It does not block.
    pub fn receive_replies(&mut self, mut on_reply: impl FnMut(u64, usize)) -> Result<()> {
        let sequence = self.encoder.sequence();
        self.socket.receive(|datagram, server_index| {
            on_reply(sequence.verify_reply(datagram)?, server_index);
            anyhow::Ok(())
        })?;
        Ok(())
    }
}

impl Connection for UdpConnection {
    fn send_batch(&mut self, serials: Range<u64>) -> Result<()> {
        let all_servers = (1 << self.socket.server_count()) - 1;
        self.first_serial = serials.start;
        self.pending_servers.clear();
        self.pending_servers
            .resize((serials.end - serials.start) as usize, all_servers);
        self.send_requests(serials)
    }

    /// A request is complete when every server has replied.
    fn poll_replies(&mut self) -> Result<u64> {
        let first_serial = self.first_serial;
        let mut pending_servers = mem::take(&mut self.pending_servers);
        let mut completed_count = 0;
        self.receive_replies(|serial, server_index| {
            // A late reply to an earlier batch has an index that is out of range.
            let index = serial.wrapping_sub(first_serial) as usize;
            if let Some(pending) = pending_servers.get_mut(index) {
                completed_count += u64::from(*pending == 1 << server_index);
                *pending &= !(1 << server_index);
            }
        })?;
        self.pending_servers = pending_servers;
        Ok(completed_count)
    }
}
