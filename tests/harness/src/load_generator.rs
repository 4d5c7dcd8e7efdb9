//! Sending raw PDUs as fast as the nodes reply, without the cost of a client library.

use std::net::SocketAddr;
use std::time::Duration;
use std::{io, mem};

use r_wire::{ApiKey, Dialect, Message, NonceSequence, Reply};

use crate::batch_socket::BatchSocket;
use crate::sealer::Sealer;

/// When no reply arrives for this long, the missing replies of a batch count as lost.
const REPLY_TIMEOUT: Duration = Duration::from_millis(250);

/// An upper bound on what sealing adds to a PDU.
const MAX_SEAL_OVERHEAD_BYTES: usize = 80;

/// How a [`LoadGenerator`] groups its datagrams.
#[derive(Clone, Copy)]
pub struct Batching {
    /// The number of sockets, each with at most one batch in flight.
    pub socket_count: usize,
    /// The number of datagrams that a socket sends in one GSO batch.
    pub batch_size: usize,
}

impl Batching {
    /// Keeps one worker busy, with a socket queue that is short enough for other clients.
    pub const MODERATE: Self = Self {
        socket_count: 2,
        batch_size: 32,
    };
}

/// The replies to [`LoadGenerator::send_all`]. Each node's reply counts separately.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplyCounts {
    /// The number of requests multiplied by the number of nodes.
    pub expected: u64,
    /// Replies that were grants.
    pub granted: u64,
    /// Replies that were refusals.
    pub refused: u64,
}

/// Sends each datagram to every node, from its sockets in round-robin order. It blocks while it
/// waits for replies, so it can share a core with the nodes.
pub struct LoadGenerator {
    sealer: Sealer,
    dialect: Dialect,
    nonces: NonceSequence,
    sockets: Vec<BatchSocket>,
    next_socket_index: usize,
    batch_size: usize,
}

impl LoadGenerator {
    /// Binds the sockets.
    pub fn new(key: &ApiKey, node_addresses: &[SocketAddr], batching: Batching) -> Self {
        let sockets = (0..batching.socket_count)
            .map(|_| BatchSocket::bind(node_addresses, batching.batch_size, Some(REPLY_TIMEOUT)))
            .collect::<io::Result<_>>()
            .unwrap();
        Self {
            sealer: Sealer::new(key),
            dialect: key.format().dialect(),
            nonces: NonceSequence::random(),
            sockets,
            next_socket_index: 0,
            batch_size: batching.batch_size,
        }
    }

    /// Returns a datagram for `pdu`, with a random request ID and the current time.
    pub fn seal(&mut self, pdu: &[u8]) -> Vec<u8> {
        let header = self.sealer.create_header();
        let mut datagram = Vec::with_capacity(pdu.len() + MAX_SEAL_OVERHEAD_BYTES);
        self.sealer
            .seal(&header, pdu, &mut self.nonces, &mut datagram);
        datagram
    }

    /// Sends `datagrams` from the next socket, without waiting for replies.
    pub fn send_batch(&mut self, datagrams: &[Vec<u8>]) {
        let socket = &mut self.sockets[self.next_socket_index];
        for datagram in datagrams {
            socket.queue(datagram);
        }
        assert_eq!(socket.flush(), 0, "the kernel rejected datagrams");
        self.next_socket_index = (self.next_socket_index + 1) % self.sockets.len();
    }

    /// Seals and sends each of `pdus` once, and counts the replies. A socket sends its next batch
    /// when every request in its previous batch has a reply or has timed out.
    pub fn send_all(&mut self, mut pdus: impl Iterator<Item = Vec<u8>>) -> ReplyCounts {
        let mut counts = ReplyCounts::default();
        // The number of replies that each socket is waiting for.
        let mut pending_counts = vec![0; self.sockets.len()];
        loop {
            let index = self.next_socket_index;
            self.receive_replies(index, mem::take(&mut pending_counts[index]), &mut counts);

            let mut batch = Vec::with_capacity(self.batch_size);
            for pdu in pdus.by_ref().take(self.batch_size) {
                if matches!(Message::decode(&pdu), Ok(Message::Request(_))) {
                    pending_counts[index] += self.sockets[index].server_count();
                }
                batch.push(self.seal(&pdu));
            }
            if batch.is_empty() && pending_counts.iter().all(|&count| count == 0) {
                return counts;
            }

            counts.expected += pending_counts[index] as u64;
            self.send_batch(&batch);
        }
    }

    /// Adds replies to `counts` until `pending_count` have arrived or a receive times out.
    fn receive_replies(
        &mut self,
        socket_index: usize,
        mut pending_count: usize,
        counts: &mut ReplyCounts,
    ) {
        while pending_count > 0 {
            let result = self.sockets[socket_index].receive(|datagram, _| {
                let pdu = self.sealer.open(datagram).unwrap();
                if Reply::decode(self.dialect, pdu).unwrap().is_grant() {
                    counts.granted += 1;
                } else {
                    counts.refused += 1;
                }
                // A late reply to an earlier batch can exceed the count.
                pending_count = pending_count.saturating_sub(1);
                io::Result::Ok(())
            });
            if !matches!(result, Ok(true)) {
                return;
            }
        }
    }
}
