//! Whether the native PDU may be sent, according to the servers' replies.

use r_wire::ServerId;

/// Whether the known servers accept the native PDU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NativeSupport {
    /// Every server has said so, except any that is unresponsive and has never replied. Such a
    /// server may be gone for good, and if it returns it gets the records from its peers.
    Supported,
    /// Like `Supported`, except for an unresponsive server whose latest reply lacks the option.
    Partial,
    /// A responsive server has not replied to a request yet, or no server has replied with the
    /// option.
    Unknown,
    /// This server is responsive, and its latest reply lacks the option.
    Unsupported(ServerId),
}

impl NativeSupport {
    /// Returns whether a call that needs the native PDU may be sent. Unlike a write-back, it cannot
    /// wait for an unresponsive server to return.
    pub(crate) fn allows_calls(self) -> bool {
        matches!(self, Self::Supported | Self::Partial)
    }
}
