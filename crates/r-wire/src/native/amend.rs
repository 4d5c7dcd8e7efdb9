//! The native operation `amend`, which changes what earlier requests charged.

use super::bucket_block::{BucketBlock, BucketBlocks};
use super::section::{Operation, SectionHeader, read_chunk};
use crate::amendment_action::AmendmentAction;
use crate::id::RequestId;

/// A decoded `amend` request.
#[derive(Clone, Copy, Debug)]
pub struct Amend<'a> {
    /// The operation to apply.
    pub action: AmendmentAction,
    /// The buckets to apply it to, each independently.
    pub blocks: BucketBlocks<'a>,
}

impl<'a> Amend<'a> {
    /// Appends a section to `out`.
    #[inline]
    pub fn encode(action: AmendmentAction, blocks: &[BucketBlock], out: &mut Vec<u8>) {
        SectionHeader::new(Operation::Amend, action.code(), blocks.len()).encode(out, |out| {
            if let Some(grant_id) = action.grant_id() {
                out.extend_from_slice(&grant_id.0);
            }
            for block in blocks {
                block.write(out);
            }
        });
    }

    #[inline]
    pub(super) fn decode(section: SectionHeader, mut body: &'a [u8]) -> Option<Self> {
        let read_grant_id = || read_chunk(&mut body).map(RequestId);
        Some(Self {
            action: AmendmentAction::from_code(section.flags, read_grant_id)?,
            blocks: BucketBlocks::new(body, section.block_count),
        })
    }
}
