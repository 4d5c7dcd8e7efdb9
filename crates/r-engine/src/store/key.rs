//! The lookup key of a bucket or tracker.

/// The identity of a bucket or tracker, with its precomputed hash and shard index.
///
/// Keys sort by shard index first, so sorted keys are in lock order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StoreKey {
    pub shard_index: u16,
    pub(super) tenant_index: u16,
    pub hash: u64,
    pub(super) id: [u8; 16],
}
