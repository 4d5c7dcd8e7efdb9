//! Operations: the messages that changed state.

use r_wire::{BucketBlock, MAX_DATAGRAM_BYTES, Message, NativeRequest, RequestId};

use crate::bucket::OPEN_RETENTION_US;
use crate::lifetime::compute_request_lifetime_us;
use crate::time::LocalTime;

/// A message that changed state: a granted request, a report, a refund, a reset or records.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    pub tenant_index: u16,
    pub request_id: RequestId,
    /// The timestamp in the client's datagram.
    pub timestamp_ms: u64,
    /// When the node that received the message from the client applied it.
    pub applied_at: LocalTime,
    pub pdu: &'a [u8],
}

/// How an operation reached this node, which determines how a restart replays it.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u16)]
pub enum Source {
    Client = 0,
    /// It was fetched from a peer and applied.
    Peer = 1,
    /// It was not applied, but a state merge may have added its tokens.
    Merge = 2,
}

impl Operation<'_> {
    /// The logged form of a native PDU can be up to twice as large as its datagram, because it has
    /// the amounts that credits freed and the refunds of records.
    pub const MAX_PDU_BYTES: usize = 2 * MAX_DATAGRAM_BYTES;

    /// Returns when the last effect of the operation expires. `message` is its decoded PDU.
    #[inline]
    pub fn compute_expiry(&self, message: &Message<'_>) -> LocalTime {
        let lifetime_us = match message {
            Message::Request(request) => request
                .resources
                .iter()
                .map(|resource| {
                    u64::from(resource.window) * request.dialect.window_unit_ms() * 1000
                })
                .chain(request.options.refundable.then_some(OPEN_RETENTION_US))
                .max(),
            Message::Report(report) => report
                .samples
                .iter()
                .map(|sample| u64::from(sample.tracker.ttl_ms) * 1000)
                .max(),
            Message::Amendment(amendment) => amendment
                .items
                .iter()
                .map(|item| item.window_ms.min(BucketBlock::MAX_WINDOW_MS) * 1000)
                .max(),
            Message::Native(batch) => batch
                .iter_requests()
                .filter_map(|request| {
                    let (_, blocks) = request.get_blocks()?;
                    Some(compute_request_lifetime_us(
                        blocks.iter().map(|block| (block.kind, block.window_ms)),
                        matches!(request, NativeRequest::Check(check) if check.is_refundable),
                    ))
                })
                .max(),
        };
        self.applied_at + lifetime_us.unwrap_or(0)
    }
}
