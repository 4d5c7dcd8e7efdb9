//! Step 4 of the packet path: seal each reply with the key of its request, and send it.

use std::ops::Range;

use r_wire::{COLD_REPLY_TIMESTAMP_MS, Credential, Header, NonceSequence, RequestId, ServerId};

use super::open::{OpenedDatagram, TopDatagram};
use super::prefetcher::Prefetcher;
use crate::prefetch::PrefetchAddress;
use crate::time::Now;

/// A reply that has been encoded but not sealed.
pub struct PendingReply<'k, T> {
    tag: T,
    credential: &'k Credential,
    request_id: RequestId,
    /// The range of the reply's PDU in [`Sealer::reply_pdus`].
    pdu_range: Range<usize>,
    is_cold: bool,
}

impl<'k, T> PendingReply<'k, T> {
    #[inline]
    pub fn new(
        tag: T,
        request: &OpenedDatagram<'k, '_>,
        pdu_range: Range<usize>,
        is_cold: bool,
    ) -> Self {
        Self {
            tag,
            credential: &request.key.credential,
            request_id: request.header.request_id,
            pdu_range,
            is_cold,
        }
    }

    pub fn for_top(tag: T, request: &TopDatagram<'k, '_>, pdu_range: Range<usize>) -> Self {
        Self {
            tag,
            credential: &request.key.credential,
            request_id: request.request_id,
            pdu_range,
            is_cold: false,
        }
    }
}

/// Turns reply PDUs into datagrams.
pub struct Sealer {
    /// The concatenated PDUs of the pending replies.
    pub reply_pdus: Vec<u8>,
    server_id: ServerId,
    nonces: NonceSequence,
    /// The buffer in which each datagram is built.
    datagram: Vec<u8>,
}

impl Sealer {
    pub fn new(server_id: ServerId, nonces: NonceSequence) -> Self {
        Self {
            reply_pdus: Vec::new(),
            server_id,
            nonces,
            datagram: Vec::new(),
        }
    }

    /// Seals each of `replies`, passes it to `send`, and clears `reply_pdus`.
    ///
    /// Sealing is CPU-bound, so the outstanding prefetches of `prefetcher` are spread evenly
    /// between the replies.
    #[inline]
    pub fn seal_replies<'k, T>(
        &mut self,
        replies: impl ExactSizeIterator<Item = PendingReply<'k, T>>,
        prefetcher: &mut Prefetcher,
        now: Now,
        send: &mut impl FnMut(T, &[u8]),
    ) {
        let mut addresses = prefetcher.drain_addresses();
        let addresses_per_reply = addresses.len().div_ceil(replies.len().max(1));

        for reply in replies {
            addresses
                .by_ref()
                .take(addresses_per_reply)
                .for_each(PrefetchAddress::prefetch_remaining_lines);
            let datagram = self.seal_reply(&reply, now);
            send(reply.tag, datagram);
        }

        addresses.for_each(PrefetchAddress::prefetch_remaining_lines);
        self.reply_pdus.clear();
    }

    #[inline]
    fn seal_reply<T>(&mut self, reply: &PendingReply<'_, T>, now: Now) -> &[u8] {
        let header = Header {
            sender: self.server_id.0,
            request_id: reply.request_id,
            timestamp_ms: if reply.is_cold {
                COLD_REPLY_TIMESTAMP_MS
            } else {
                now.unix_ms
            },
            keep_port: true,
        };
        let pdu = &self.reply_pdus[reply.pdu_range.clone()];

        self.datagram.clear();
        reply
            .credential
            .seal(&header, pdu, &mut self.nonces, &mut self.datagram);
        &self.datagram
    }
}
