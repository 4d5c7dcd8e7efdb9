//! The error for stored or transferred state that cannot be decoded.

use bytes::TryGetError;

/// A chunk or a block contains a truncated or invalid record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the state data contains a truncated or invalid record")]
pub struct CorruptChunk;

impl From<TryGetError> for CorruptChunk {
    fn from(_: TryGetError) -> Self {
        Self
    }
}
