//! An invalid section of a native PDU changes nothing, and does not affect the other sections.

use r_wire::{
    Amend, AmendmentAction, BucketBlock, Check, MAX_DATAGRAM_BYTES, NativeBatch, NativeReply,
    NativeRequest, Record, RecordHeader,
};

use crate::harness::*;

const BLOCK_COUNT_OFFSET: usize = 6;
/// The size of the varints of a block from [`make_short_block`].
const VARINT_BYTES: usize = 3;

/// Each varint of the block has one byte.
fn make_short_block(bucket_id: u32, tokens: u64) -> BucketBlock {
    make_block(bucket_id, 100, 100, tokens)
}

fn encode_section(write_section: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut section = Vec::new();
    write_section(&mut section);
    section
}

/// Returns sections of every operation in which the first block of `blocks` is valid and a later
/// one is not.
fn encode_invalid_sections(blocks: &[BucketBlock; 2]) -> Vec<Vec<u8>> {
    let valid_sections = [
        encode_section(|out| Check::encode(false, None, &[], blocks, out)),
        encode_section(|out| Record::encode(&RecordHeader::default(), blocks, out)),
        encode_section(|out| Amend::encode(AmendmentAction::Credit, blocks, out)),
    ];
    let corruptions: [fn(&mut [u8]); 5] = [
        // An unknown kind.
        |section| section[section.len() - VARINT_BYTES - 1] = 3,
        // An incomplete varint.
        |section| section[section.len() - 1] = 0x80,
        // Block counts that are too large, of which 258 equals the true count modulo 256.
        |section| set_block_count(section, 3),
        |section| set_block_count(section, 258),
        |section| set_block_count(section, u16::MAX),
    ];

    let mut sections = Vec::new();
    for valid_section in valid_sections {
        for corrupt_section in corruptions {
            let mut section = valid_section.clone();
            corrupt_section(&mut section);
            sections.push(section);
        }
    }
    sections
}

fn set_block_count(section: &mut [u8], block_count: u16) {
    section[BLOCK_COUNT_OFFSET..][..2].copy_from_slice(&block_count.to_le_bytes());
}

/// Sends `sections` in one PDU. Returns the used tokens in each section's results, or `None` for a
/// section that is unsupported.
fn send_sections(node: &mut TestNode, sections: &[&[u8]]) -> Vec<Option<Vec<u64>>> {
    let mut pdu = Vec::new();
    NativeBatch::encode(60, &mut pdu, |out| out.extend(sections.concat()));
    let reply_pdu = node.send_pdu(next_request_id(), &pdu).unwrap();
    assert!(reply_pdu.len() <= pdu.len());

    NativeReply::decode(&reply_pdu)
        .unwrap()
        .iter_results()
        .map(|result| {
            Some(
                result?
                    .blocks
                    .iter()
                    .map(|block| block.used_tokens)
                    .collect(),
            )
        })
        .collect()
}

#[test]
fn section_with_an_invalid_block_is_skipped_at_every_index() {
    let skipped_blocks = [make_short_block(1, 1), make_short_block(2, 1)];
    let blocks = [3, 4, 5, 6].map(|bucket_id| make_short_block(bucket_id, bucket_id.into()));
    let check = encode_section(|out| Check::encode(false, None, &[], &blocks[..2], out));
    let record = encode_section(|out| Record::encode(&RecordHeader::default(), &blocks[2..3], out));
    let last_check = encode_section(|out| Check::encode(false, None, &[], &blocks[3..], out));

    for invalid in encode_invalid_sections(&skipped_blocks) {
        let mut node = TestNode::new();
        node.send_check(make_short_block(1, 7));

        let results = send_sections(
            &mut node,
            &[
                &invalid,
                &check,
                &invalid,
                &invalid,
                &record,
                &last_check,
                &invalid,
            ],
        );

        let expected = [
            None,
            Some(vec![3, 4]),
            None,
            None,
            Some(vec![5]),
            Some(vec![6]),
            None,
        ];
        assert_eq!(results, expected, "section {invalid:?}");
        let mut peer = node.create_peer(5);
        peer.import_from(&node, TestNode::export_operations);
        for node in [&mut node, &mut peer] {
            assert_eq!(skipped_blocks.map(|block| node.read_block(block)), [7, 0]);
            assert_eq!(blocks.map(|block| node.read_block(block)), [3, 4, 5, 6]);
        }
    }
}

#[test]
fn check_after_a_datagram_full_of_placeholders_keeps_its_index() {
    const PLACEHOLDER_COUNT: u8 = 132;
    let mut node = TestNode::new();
    let block = make_short_block(1, 5);
    let mut pdu = Vec::new();
    NativeBatch::encode(60, &mut pdu, |out| {
        for _ in 0..PLACEHOLDER_COUNT {
            NativeRequest::encode_placeholder(out);
        }
        Check::encode(true, None, &[], &[block], out);
    });
    assert!(node.seal_pdu(&pdu).len() <= MAX_DATAGRAM_BYTES);

    let datagram_id = next_request_id();
    let reply_pdu = node.send_pdu(datagram_id, &pdu).unwrap();
    assert!(reply_pdu.len() <= pdu.len());

    let mut peer = node.create_peer(5);
    peer.import_from(&node, TestNode::export_operations);
    let refund = AmendmentAction::Refund(datagram_id.with_index(PLACEHOLDER_COUNT));
    for node in [&mut node, &mut peer] {
        assert_eq!(node.send_amend(refund, block).freed_tokens, 5);
    }
}
