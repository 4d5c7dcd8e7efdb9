//! The steps of a `peer` input.

use serde::{Deserialize, Serialize};

use crate::node::NodeStep;

/// Each step that delivers a response first lets the link send its next request, if one is due.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Step {
    /// Delivers all responses to the current request, unmodified.
    DeliverAll,
    /// Delivers the next response, [mutated](crate::script::mutate_message) with the payload.
    DeliverMutated { max_length: u16 },
    /// Delivers the next response. If it is a chunk, only its records are mutated.
    DeliverMutatedRecords { max_length: u16 },
    /// Sends the payload to the local node as a request from a peer.
    SendRequest,
    /// Reports a connection failure to the link.
    Disconnect { is_rejected: bool },
    /// Advances the clocks of both nodes.
    AdvanceTime { ms: u16 },
    /// Runs a step on the local node.
    Local(NodeStep),
    /// Runs a step on the peer.
    Peer(NodeStep),
    /// Delivers a response whose fields are the payload's little-endian `u64`s. Random mutation
    /// rarely produces a large number as a valid varint.
    DeliverFields,
}
