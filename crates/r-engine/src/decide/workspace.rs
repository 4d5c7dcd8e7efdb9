//! The working memory of a decision.

use r_wire::{BlockResult, Guard, ResourceResult};

use crate::store::BucketScratch;
use crate::top::Sampler;

/// The result for one block of a request, from which either kind of reply is encoded.
#[derive(Clone, Copy, Default)]
pub(super) struct BlockOutcome {
    pub result: BlockResult,
    /// The tokens by which the cost exceeds the limit. At least 1 if the block refused the request.
    pub deficit: u64,
}

/// A worker reuses this, so that decisions do not allocate.
#[derive(Default)]
pub struct Workspace {
    /// The request's guards, with their trackers' latencies.
    pub(super) guards: Vec<Guard>,
    /// One for each block, in the order of the request.
    pub(super) outcomes: Vec<BlockOutcome>,
    pub(super) published_results: Vec<ResourceResult>,
    pub(super) sampler: Sampler,
    pub scratch: BucketScratch,
}
