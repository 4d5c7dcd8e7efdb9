//! An amendment, in the form of release 0.1.0 if that can express it, and otherwise as a native
//! request.

use r_wire::{
    Amend, Amendment, AmendmentAction, AmendmentItem, BlockResult, BucketBlock, BucketKind, Receipt,
};
use smallvec::SmallVec;

use super::key_limits::{BLOCK_BYTES, Codec};
use super::native::{MIN_NATIVE_BLOCK_BYTES, decode_single_result};
use crate::bucket::Bucket;
use crate::error::InvalidRequest;

/// One action on some buckets.
pub(crate) struct AmendRequest {
    action: AmendmentAction,
    /// One for each distinct bucket, because an amendment has one total for each.
    blocks: SmallVec<BucketBlock, 1>,
    /// For each bucket of the call, its index in `blocks`.
    block_indexes: SmallVec<u8, 8>,
    pub is_native: bool,
}

impl Codec {
    pub fn build_amendment(
        &self,
        action: AmendmentAction,
        buckets: &[Bucket],
    ) -> Result<AmendRequest, InvalidRequest> {
        self.require_extensions()?;

        let mut request = AmendRequest {
            action,
            blocks: SmallVec::new(),
            block_indexes: SmallVec::new(),
            is_native: action.is_native_only() || self.prefers_native(buckets.len(), 0),
        };
        for bucket in buckets {
            let mut block = self.build_block(bucket)?;
            if action == AmendmentAction::Reset {
                block.tokens = 0;
            }

            let index = request.blocks.iter().position(|other| other.id == block.id);
            let index = index.unwrap_or(request.blocks.len());
            match request.blocks.get_mut(index) {
                Some(first) => {
                    first.tokens = (first.tokens + block.tokens).min(BucketBlock::MAX_AMOUNT);
                }
                None => request.blocks.push(block),
            }
            request.block_indexes.push(index as u8);
            request.is_native |= !self.has_published_count(bucket)
                || u32::try_from(request.blocks[index].tokens).is_err();

            let block_bytes = if request.is_native {
                MIN_NATIVE_BLOCK_BYTES
            } else {
                BLOCK_BYTES
            };
            self.check_pdu_size(request.blocks.len() * block_bytes)?;
        }
        Ok(request)
    }

    /// Builds a reset of `blocks`, which must be distinct and no more than two.
    pub fn build_reset(
        &self,
        blocks: impl Iterator<Item = BucketBlock>,
    ) -> Result<AmendRequest, InvalidRequest> {
        self.require_extensions()?;

        let blocks: SmallVec<BucketBlock, 1> = blocks.collect();
        let max_window_ms = self.dialect.max_window_ms();
        Ok(AmendRequest {
            action: AmendmentAction::Reset,
            block_indexes: (0..blocks.len() as u8).collect(),
            is_native: blocks.iter().any(|block| {
                block.kind != BucketKind::Sliding
                    || block.window_ms > max_window_ms
                    || u32::try_from(block.limit).is_err()
            }),
            blocks,
        })
    }

    /// Encodes `request` into `pdu`, which must be empty.
    pub fn encode_amendment(
        &self,
        request: &AmendRequest,
        pdu: &mut Vec<u8>,
    ) -> Result<(), InvalidRequest> {
        if request.is_native {
            return self.encode_native_pdu(pdu, |out| {
                Amend::encode(request.action, &request.blocks, out);
                Ok(())
            });
        }

        let items: SmallVec<AmendmentItem, 8> = request
            .blocks
            .iter()
            .map(|block| AmendmentItem {
                id: block.id,
                window_ms: block.window_ms,
                tokens: block.tokens as u32,
            })
            .collect();
        Amendment::encode(self.dedup_ttl_ms, request.action, &items, pdu);
        self.check_pdu_size(pdu.len())
    }
}

impl AmendRequest {
    /// Decodes the already validated reply in `pdu` into one result for each bucket of the call. A
    /// repeated bucket frees no tokens. Returns `None` if the server does not support the request.
    ///
    /// A result has `used_tokens` only if the request is native.
    pub fn decode_results(&self, pdu: &[u8]) -> Option<SmallVec<BlockResult, 2>> {
        let mut block_results: SmallVec<BlockResult, 2> = if self.is_native {
            decode_single_result(pdu)?.blocks.iter().collect()
        } else {
            let receipt = Receipt::decode(pdu).expect("the receipt was validated on arrival");
            let to_result = |item: AmendmentItem| BlockResult {
                freed_tokens: item.tokens.into(),
                ..BlockResult::default()
            };
            receipt.items.iter().map(to_result).collect()
        };

        let results = self.block_indexes.iter().map(|&index| {
            let result = &mut block_results[usize::from(index)];
            BlockResult {
                freed_tokens: std::mem::take(&mut result.freed_tokens),
                ..*result
            }
        });
        Some(results.collect())
    }
}
