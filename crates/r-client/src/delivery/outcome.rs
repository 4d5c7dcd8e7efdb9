//! The result that the dispatcher produces for each request.

use r_wire::{RequestId, ServerId};
use smallvec::SmallVec;

use crate::error::NoDecision;

/// A PDU buffer. Its inline capacity fits a request for two buckets, without allocating.
pub(super) type PduBuffer = SmallVec<u8, 80>;

/// The final result of a submitted request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The tag that the request was submitted with.
    pub tag: u64,
    /// The selected reply, or why there is none.
    pub result: Result<ServerReply, NoDecision>,
}

/// An authenticated reply or receipt whose blocks match those of the request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerReply {
    /// The server that sent it.
    pub server: ServerId,
    /// The ID of the request, which a later refund refers to.
    pub request_id: RequestId,
    pub(super) pdu: PduBuffer,
}

impl ServerReply {
    /// Returns the plaintext PDU, for [`r_wire::Reply::decode`] or [`r_wire::Receipt::decode`].
    pub fn pdu(&self) -> &[u8] {
        &self.pdu
    }
}
