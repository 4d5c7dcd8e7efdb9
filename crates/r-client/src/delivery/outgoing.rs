//! The batch of sealed datagrams that are ready to be sent.

use std::net::SocketAddr;
use std::ops::Range;

use r_wire::{ApiKey, Credential, Header, NonceSequence, RequestId};

use super::server_list::{ServerList, ServerSet};

/// Datagrams that will be sent together. Each is sealed once, however many servers it goes to.
pub(super) struct OutgoingBatch {
    credential: Credential,
    key_id: u64,
    nonces: NonceSequence,
    /// The sealed datagrams, concatenated.
    buffer: Vec<u8>,
    /// The recipients of each datagram, and its range in `buffer`.
    datagrams: Vec<(ServerSet, Range<usize>)>,
}

impl OutgoingBatch {
    pub fn new(key: &ApiKey, nonces: NonceSequence) -> Self {
        Self {
            credential: Credential::new(key),
            key_id: key.id().0,
            nonces,
            buffer: Vec::new(),
            datagrams: Vec::new(),
        }
    }

    /// Returns the credential that seals requests, which also opens their replies.
    pub fn credential(&self) -> &Credential {
        &self.credential
    }

    /// Seals `pdu` into a datagram for `recipients`.
    pub fn push_pdu(
        &mut self,
        recipients: ServerSet,
        request_id: RequestId,
        timestamp_ms: u64,
        pdu: &[u8],
    ) {
        let header = Header {
            sender: self.key_id,
            request_id,
            timestamp_ms,
            keep_port: false,
        };

        let start = self.buffer.len();
        self.credential
            .seal(&header, pdu, &mut self.nonces, &mut self.buffer);
        self.datagrams.push((recipients, start..self.buffer.len()));
    }

    /// Applies `remap` to each datagram's recipients, after the server list has changed.
    pub fn remap_servers(&mut self, remap: impl Fn(ServerSet) -> ServerSet) {
        for (recipients, _) in &mut self.datagrams {
            *recipients = remap(*recipients);
        }
    }

    /// Calls `send` for each datagram and destination, and empties the batch.
    ///
    /// The calls are grouped by destination, so that each server's datagrams can form one GSO
    /// (generic segmentation offload) batch. The oldest server comes first.
    pub fn drain_datagrams(
        &mut self,
        servers: &ServerList,
        mut send: impl FnMut(SocketAddr, &[u8]),
    ) {
        if self.datagrams.is_empty() {
            return;
        }

        for (server_bit, address) in servers.iter_destinations() {
            for (recipients, range) in &self.datagrams {
                if recipients & server_bit != 0 {
                    send(address, &self.buffer[range.clone()]);
                }
            }
        }

        self.buffer.clear();
        self.datagrams.clear();
    }
}
