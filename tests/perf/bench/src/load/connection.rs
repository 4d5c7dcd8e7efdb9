//! The interface between a closed loop and each protocol.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

/// A request that has no reply after this time counts as lost.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// One non-blocking socket to a server. A request's serial number determines its contents.
pub trait Connection {
    /// Sends the requests with `serials` as one batch, and stops waiting for earlier requests.
    fn send_batch(&mut self, serials: Range<u64>) -> Result<()>;

    /// Returns the number of requests in the batch that were completed since the last call. It does
    /// not block. An incorrect reply is an error.
    fn poll_replies(&mut self) -> Result<u64>;
}
