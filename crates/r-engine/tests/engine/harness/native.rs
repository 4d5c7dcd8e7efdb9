//! Sending native requests to a test node.

use r_wire::{
    Amend, AmendmentAction, BlockResult, BucketBlock, BucketId, Check, NativeBatch, NativeReply,
    RequestId,
};

use super::messages::next_request_id;
use super::node::TestNode;

type ExportFn = fn(&TestNode) -> Vec<Vec<u8>>;

/// Every way in which state reaches another node.
pub const ALL_EXPORTS: [ExportFn; 3] = [
    TestNode::export_operations,
    TestNode::export_state,
    TestNode::export_snapshot,
];

pub fn make_block(bucket_id: u32, limit: u64, window_ms: u32, tokens: u64) -> BucketBlock {
    let id = BucketId(u128::from(bucket_id).to_le_bytes());
    BucketBlock::new(id, window_ms.into(), limit, tokens)
}

pub fn encode_checks(is_refundable: bool, checks: &[&[BucketBlock]]) -> Vec<u8> {
    let mut pdu = Vec::new();
    NativeBatch::encode(60, &mut pdu, |out| {
        for blocks in checks {
            Check::encode(is_refundable, None, &[], blocks, out);
        }
    });
    pdu
}

pub fn encode_amend(action: AmendmentAction, block: BucketBlock) -> Vec<u8> {
    let mut pdu = Vec::new();
    NativeBatch::encode(60, &mut pdu, |out| Amend::encode(action, &[block], out));
    pdu
}

/// Asserts that the bucket of `block` has `expected_tokens` on a new peer after each kind of export
/// from `node`, also if the peer imports it twice.
pub fn assert_count_survives_transfers(node: &TestNode, block: BucketBlock, expected_tokens: u64) {
    for (index, export) in ALL_EXPORTS.into_iter().enumerate() {
        let mut peer = node.create_peer(5);
        for export in [export, TestNode::export_snapshot] {
            peer.import_from(node, export);
            assert_eq!(peer.read_block(block), expected_tokens, "export {index}");
        }
    }
}

impl TestNode {
    /// Returns the results of each request of `pdu`.
    pub fn send_batch(&mut self, request_id: RequestId, pdu: &[u8]) -> Vec<Vec<BlockResult>> {
        let reply_pdu = self.send_pdu(request_id, pdu).unwrap();
        NativeReply::decode(&reply_pdu)
            .unwrap()
            .iter_results()
            .map(|result| result.unwrap().blocks.iter().collect())
            .collect()
    }

    pub fn send_check(&mut self, block: BucketBlock) -> BlockResult {
        self.send_batch(next_request_id(), &encode_checks(false, &[&[block]]))[0][0]
    }

    pub fn send_amend(&mut self, action: AmendmentAction, block: BucketBlock) -> BlockResult {
        self.send_batch(next_request_id(), &encode_amend(action, block))[0][0]
    }

    /// Sends a refundable check, asserts that it is granted, and returns its ID.
    pub fn reserve_tokens(&mut self, block: BucketBlock) -> RequestId {
        let id = next_request_id();
        let results = self.send_batch(id, &encode_checks(true, &[&[block]]));
        assert_eq!(results[0][0].reason, None);
        id
    }

    /// Returns the used tokens of the bucket of `block`.
    pub fn read_block(&mut self, block: BucketBlock) -> u64 {
        self.send_check(BucketBlock { tokens: 0, ..block })
            .used_tokens
    }
}
