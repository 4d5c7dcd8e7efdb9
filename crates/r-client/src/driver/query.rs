//! The callers' side of a query for heavy hitters: its retransmissions and its timeout.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use r_wire::top::Table;
use r_wire::{RequestId, ServerId};
use tokio::time::timeout;

use super::handle::{DriverHandle, unlock_and_wake_driver};
use crate::delivery::ServerReply;
use crate::error::NoDecision;

/// The number of transmissions of a query.
const ROUND_COUNT: usize = 4;
/// The shortest round. A round is otherwise a third of the policy's horizon. No request waits for a
/// query, so it can outlast the queue of an overloaded server.
const MIN_ROUND_DURATION: Duration = Duration::from_millis(200);

/// Closes its query when it is dropped.
struct QueryGuard<'a> {
    handle: &'a DriverHandle,
    id: RequestId,
}

impl DriverHandle {
    /// Sends the query in `pdu` to `recipient`, or else to every server. Returns the replies when
    /// all have arrived, or at the end of the first round that has any.
    pub async fn send_query(
        &self,
        table: Table,
        recipient: Option<ServerId>,
        pdu: &[u8],
    ) -> Result<Vec<ServerReply>, NoDecision> {
        let id = self.state.lock().dispatcher.open_query(table);
        let _guard = QueryGuard { handle: self, id };

        for _ in 0..ROUND_COUNT {
            let (expected_count, horizon) = {
                let mut state = self.state.lock();
                if state.is_closed {
                    return Err(NoDecision::Closed);
                }
                let dispatcher = &mut state.dispatcher;
                dispatcher.queue_top_pdu(Some(id), recipient, pdu.to_vec());
                let expected_count = recipient.map_or(dispatcher.server_count().max(1), |_| 1);
                let horizon = Duration::from_millis(dispatcher.dedup_ttl_ms().into());
                unlock_and_wake_driver(state);
                (expected_count, horizon)
            };

            let all_replies = self.wait_for_replies(id, expected_count);
            let _ = timeout((horizon / 3).max(MIN_ROUND_DURATION), all_replies).await;
            let dispatcher = &mut self.state.lock().dispatcher;
            if dispatcher.count_query_replies(id) > 0 {
                return Ok(dispatcher.close_query(id));
            }
        }
        Err(NoDecision::Timeout)
    }

    /// Sends the names in `pdu` once to every server.
    pub fn queue_names(&self, pdu: Vec<u8>) {
        let mut state = self.state.lock();
        state.dispatcher.queue_top_pdu(None, None, pdu);
        unlock_and_wake_driver(state);
    }

    async fn wait_for_replies(&self, id: RequestId, expected_count: usize) {
        poll_fn(|context| {
            let mut state = self.state.lock();
            if state.dispatcher.count_query_replies(id) >= expected_count {
                return Poll::Ready(());
            }
            state.query_wakers.retain(|(query_id, _)| *query_id != id);
            state.query_wakers.push((id, context.waker().clone()));
            Poll::Pending
        })
        .await;
    }
}

impl Drop for QueryGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.handle.state.lock();
        state.dispatcher.close_query(self.id);
        let waker = state
            .query_wakers
            .extract_if(.., |(id, _)| *id == self.id)
            .next();

        // Dropping a waker can run arbitrary code, so the lock is released first.
        drop(state);
        drop(waker);
    }
}
