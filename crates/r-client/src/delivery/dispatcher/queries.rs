//! Queries for heavy hitters and reports of their names, which bypass the delivery policy.
//!
//! A server of release 0.1.0 drops them, so a missing reply must not count toward its
//! responsiveness, the backoff or an outage. The caller times and retransmits each query.

use r_wire::top::{Page, Table};
use r_wire::{RequestId, ServerId};

use super::state::Dispatcher;
use crate::delivery::outcome::{PduBuffer, ServerReply};
use crate::delivery::query_state::{OpenQuery, UnsentDatagram};

/// The maximum number of datagrams that wait for the next transmission. Further ones are dropped.
const MAX_UNSENT_DATAGRAMS: usize = 256;

impl Dispatcher {
    /// Starts to collect pages of `table` under a new request ID, until
    /// [`close_query`](Self::close_query).
    pub fn open_query(&mut self, table: Table) -> RequestId {
        let id = self.generate_request_id();
        let replies = Vec::new();
        self.queries.open.push(OpenQuery { id, table, replies });
        id
    }

    /// Sends `pdu` once, to `recipient` or else to every server. `query_id` is `None` if no reply
    /// is expected.
    pub fn queue_top_pdu(
        &mut self,
        query_id: Option<RequestId>,
        recipient: Option<ServerId>,
        pdu: Vec<u8>,
    ) {
        if self.queries.unsent.len() < MAX_UNSENT_DATAGRAMS {
            let id = query_id.unwrap_or_else(|| self.generate_request_id());
            self.queries
                .unsent
                .push(UnsentDatagram { id, recipient, pdu });
        }
    }

    /// Returns the number of servers that have replied to query `id`.
    pub fn count_query_replies(&self, id: RequestId) -> usize {
        let query = self.queries.open.iter().find(|query| query.id == id);
        query.map_or(0, |query| query.replies.len())
    }

    /// Ends query `id`, and returns its replies. Each is a valid page of the query's table.
    pub fn close_query(&mut self, id: RequestId) -> Vec<ServerReply> {
        let mut closed = self.queries.open.extract_if(.., |query| query.id == id);
        closed.next().map(|query| query.replies).unwrap_or_default()
    }

    /// Returns whether any query has received a reply since the last call.
    pub(crate) fn take_query_reply_flag(&mut self) -> bool {
        std::mem::take(&mut self.queries.has_new_reply)
    }

    pub(crate) fn server_count(&self) -> usize {
        self.servers.to_full_set().count_ones() as usize
    }

    pub(super) fn transmit_queries(&mut self, unix_ms: u64) {
        for datagram in self.queries.unsent.drain(..) {
            let recipients = match datagram.recipient {
                Some(server) => self.servers.select_by_id(server),
                None => self.servers.to_full_set(),
            };
            self.outgoing
                .push_pdu(recipients, datagram.id, unix_ms, &datagram.pdu);
        }
    }

    /// Stores `datagram` if it is a valid reply to an open query. Returns `None` if `id` is not that
    /// of an open query, and otherwise whether the reply is valid.
    pub(super) fn receive_query_reply(
        &mut self,
        id: RequestId,
        server: ServerId,
        datagram: &mut [u8],
    ) -> Option<bool> {
        let server_count = self.server_count();
        let query = self.queries.open.iter_mut().find(|query| query.id == id)?;
        let Ok(pdu) = self.outgoing.credential().open(datagram) else {
            return Some(false);
        };
        let is_valid = Page::decode(pdu).is_ok_and(|page| page.table == query.table);

        let is_new = query.replies.iter().all(|reply| reply.server != server);
        if is_valid && is_new && query.replies.len() < server_count {
            query.replies.push(ServerReply {
                server,
                request_id: id,
                pdu: PduBuffer::from(pdu),
            });
            self.queries.has_new_reply = true;
        }
        Some(is_valid)
    }
}
