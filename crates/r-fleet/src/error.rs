//! The ways in which an exchange with a peer can fail.

use r_engine::CorruptChunk;

/// Why a connection to a peer failed. The driver reports it to
/// [`Link::handle_failure`](crate::Link::handle_failure).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionFailure {
    /// The connection could not be opened, broke, timed out or carried an invalid message.
    Unreachable,
    /// The handshake failed because the peer has a different fleet secret or protocol version.
    Rejected,
    /// The handshake failed because the peer has a different fleet secret, and the peer signalled
    /// that it is an [empty node](crate::Fleet::is_empty_node).
    RejectedByEmptyNode,
}

/// A peer violated the protocol. The driver closes the connection and reports a
/// [`ConnectionFailure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    /// The response is not valid for the outstanding request, or no request is outstanding.
    #[error("the peer sent a response that does not match the outstanding request")]
    UnexpectedResponse,
    /// The records in a chunk could not be decoded.
    #[error(transparent)]
    CorruptChunk(#[from] CorruptChunk),
}
