//! Properties of the native PDU and its reply.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use r_wire::{
    Amend, Amendment, AmendmentAction, BlockResult, BucketBlock, BucketId, BucketKind, Check,
    Dialect, Guard, Lockout, Message, NativeBatch, NativeReply, NativeRequest, NativeResult,
    Operation, Options, Reason, Record, RecordHeader, Reply, RequestId,
};

use crate::fixtures::{collect_blocks, encode_to_vec};
use crate::strategies::any_guard;

/// The fields that are particular to an operation.
#[derive(Clone, Debug, PartialEq)]
pub enum OperationFields {
    Check {
        is_refundable: bool,
        label: Option<Vec<u8>>,
        guards: Vec<Guard>,
    },
    Record(RecordHeader),
    Amend(AmendmentAction),
}

/// A native request, and the results of its blocks. Each guard's latency is its threshold.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnedNativeRequest {
    pub fields: OperationFields,
    pub blocks: Vec<BucketBlock>,
    pub results: Vec<BlockResult>,
}

impl OwnedNativeRequest {
    fn get_operation(&self) -> Operation {
        match self.fields {
            OperationFields::Check { .. } => Operation::Check,
            OperationFields::Record(_) => Operation::Record,
            OperationFields::Amend(_) => Operation::Amend,
        }
    }

    fn list_latencies_ms(&self) -> Vec<u32> {
        match &self.fields {
            OperationFields::Check { guards, .. } => {
                guards.iter().map(|guard| guard.threshold_ms).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// Every length of the encoding is equally likely.
fn any_varint(max_bits: u32) -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..=max_bits).prop_map(|(value, bits)| value.unbounded_shr(64 - bits))
}

prop_compose! {
    fn any_block()(
        id in any::<[u8; 16]>(),
        kind in select(&[BucketKind::Sliding, BucketKind::Period, BucketKind::Lease]),
        [window_ms, limit, tokens, refunded_tokens] in [(); 4].map(|()| any_varint(64)),
        lockout in option::of((any::<[u8; 16]>(), any_varint(64))),
    ) -> BucketBlock {
        let lockout = lockout.map(|(id, duration_ms)| Lockout { id: BucketId(id), duration_ms });
        BucketBlock { id: BucketId(id), kind, window_ms, limit, tokens, refunded_tokens, lockout }
    }
}

prop_compose! {
    fn any_result(is_amend: bool)(
        reason in option::of(select(&[
            Reason::OverLimit,
            Reason::NeverFits,
            Reason::NoRoom,
            Reason::LockedOut,
            Reason::NotFound,
        ])),
        [used_tokens, freed_tokens] in [(); 2].map(|()| any_varint(56)),
        [empty_after_ms, wait_ms] in [(); 2].map(|()| any_varint(35)),
    ) -> BlockResult {
        let result = BlockResult { reason, used_tokens, ..BlockResult::default() };
        if is_amend {
            BlockResult { freed_tokens, ..result }
        } else {
            BlockResult { empty_after_ms, wait_ms, ..result }
        }
    }
}

fn any_operation_fields() -> impl Strategy<Value = OperationFields> {
    let any_id = || any::<[u8; 16]>().prop_map(RequestId);
    let check = (
        any::<bool>(),
        any::<Option<Vec<u8>>>(),
        vec(any_guard(Dialect::B), 0..3),
    )
        .prop_map(|(is_refundable, label, guards)| OperationFields::Check {
            is_refundable,
            label,
            guards,
        });
    let record = (option::of(any_id()), any_varint(64), any::<Option<u8>>()).prop_map(
        |(id, age_ms, original_index)| {
            OperationFields::Record(RecordHeader {
                id,
                age_ms,
                original_index,
            })
        },
    );
    let amend = (any_id(), any::<bool>(), any::<Index>()).prop_map(|(id, is_held, index)| {
        OperationFields::Amend(*index.get(&[
            AmendmentAction::Refund(id),
            AmendmentAction::Reset,
            AmendmentAction::Settle(id),
            AmendmentAction::Credit,
            AmendmentAction::Renew { id, is_held },
            AmendmentAction::Release(id),
        ]))
    });
    prop_oneof![check, record, amend]
}

pub fn any_requests() -> impl Strategy<Value = Vec<OwnedNativeRequest>> {
    let request = any_operation_fields().prop_flat_map(|fields| {
        let is_amend = matches!(fields, OperationFields::Amend(_));
        vec((any_block(), any_result(is_amend)), 1..4).prop_map(move |pairs| {
            let (blocks, results) = pairs.into_iter().collect();
            OwnedNativeRequest {
                fields: fields.clone(),
                blocks,
                results,
            }
        })
    });
    vec(request, 1..6)
}

pub fn encode_batch(dedup_ttl_ms: u32, requests: &[OwnedNativeRequest]) -> Vec<u8> {
    let write_sections = |out: &mut Vec<u8>| {
        for OwnedNativeRequest { fields, blocks, .. } in requests {
            match fields {
                OperationFields::Check {
                    is_refundable,
                    label,
                    guards,
                } => Check::encode(*is_refundable, label.as_deref(), guards, blocks, out),
                OperationFields::Record(header) => Record::encode(header, blocks, out),
                OperationFields::Amend(action) => Amend::encode(*action, blocks, out),
            }
        }
    };
    encode_to_vec(|out| NativeBatch::encode(dedup_ttl_ms, out, write_sections))
}

pub fn encode_native_reply(requests: &[OwnedNativeRequest]) -> Vec<u8> {
    let write_sections = |out: &mut Vec<u8>| {
        for request in requests {
            let latencies_ms = request.list_latencies_ms().into_iter();
            let results = request.results.iter().copied();
            NativeResult::encode(request.get_operation(), latencies_ms, results, out);
        }
    };
    encode_to_vec(|out| NativeReply::encode(out, write_sections))
}

pub fn decode_batch(pdu: &[u8]) -> NativeBatch<'_> {
    match Message::decode(pdu) {
        Ok(Message::Native(batch)) => batch,
        other => panic!("expected a native PDU, got {other:?}"),
    }
}

/// Asserts that the two PDUs decode to `requests` and their results.
pub fn assert_requests_decoded(
    requests: &[OwnedNativeRequest],
    request_pdu: &[u8],
    reply_pdu: &[u8],
) {
    let batch = decode_batch(request_pdu);
    let reply = NativeReply::decode(reply_pdu).unwrap();
    assert!(reply.matches_batch(&batch));

    let decoded_requests: Vec<_> = batch
        .iter_requests()
        .zip(reply.iter_results().flatten())
        .map(|(request, result)| {
            let fields = match request {
                NativeRequest::Check(check) => OperationFields::Check {
                    is_refundable: check.is_refundable,
                    label: check.label.map(Vec::from),
                    guards: collect_blocks(check.guards),
                },
                NativeRequest::Record(record) => OperationFields::Record(record.header),
                NativeRequest::Amend(amend) => OperationFields::Amend(amend.action),
                NativeRequest::Unsupported => panic!("a request decoded as unsupported"),
            };
            let decoded = OwnedNativeRequest {
                fields,
                blocks: request.get_blocks().unwrap().1.iter().collect(),
                results: result.blocks.iter().collect(),
            };
            assert!(
                result
                    .iter_guard_latencies_ms()
                    .eq(decoded.list_latencies_ms())
            );
            decoded
        })
        .collect();
    assert_eq!(decoded_requests, requests);
}

proptest! {
    #[test]
    fn requests_and_results_round_trip(dedup_ttl_ms in any::<u32>(), requests in any_requests()) {
        let request_pdu = encode_batch(dedup_ttl_ms, &requests);

        assert_requests_decoded(&requests, &request_pdu, &encode_native_reply(&requests));
        assert_eq!(decode_batch(&request_pdu).dedup_ttl_ms, dedup_ttl_ms);
    }

    #[test]
    fn largest_reply_is_no_larger_than_the_smallest_request(mut requests in any_requests()) {
        for request in &mut requests {
            request.blocks.fill(BucketBlock::new(BucketId([0; 16]), 0, 0, 0));
            request.results.fill(BlockResult {
                reason: None,
                used_tokens: u64::MAX,
                empty_after_ms: u64::MAX,
                wait_ms: u64::MAX,
                freed_tokens: u64::MAX,
            });
        }

        assert!(encode_native_reply(&requests).len() <= encode_batch(60, &requests).len());
    }

    #[test]
    fn pdu_of_only_amend_requests_has_the_size_of_an_amendment(mut requests in any_requests()) {
        for request in &mut requests {
            request.fields = OperationFields::Amend(AmendmentAction::Credit);
        }
        let pdu = encode_batch(60, &requests);
        let batch = decode_batch(&pdu);

        assert!(batch.has_only_amendments());
        assert_eq!(pdu.len() % Amendment::UNIT_BYTES, 0);
        let section_bytes: usize = batch.iter_sections().map(<[u8]>::len).sum();
        let padding_bytes = pdu.len() - NativeBatch::HEADER_BYTES - section_bytes;
        assert!(padding_bytes <= NativeBatch::MAX_PADDING_BYTES);
    }

    #[test]
    fn unknown_operation_does_not_affect_the_other_requests(
        requests in any_requests(),
        operation_code in 4_u8..,
    ) {
        let mut pdu = encode_batch(60, &requests);
        pdu[NativeBatch::HEADER_BYTES + 4] = operation_code;

        let mut decoded = decode_batch(&pdu).iter_requests();
        std::assert_matches!(decoded.next(), Some(NativeRequest::Unsupported));
        assert_eq!(decoded.filter_map(|request| request.get_blocks()).count(), requests.len() - 1);
    }

    #[test]
    fn reply_with_other_results_does_not_match(requests in any_requests(), index in any::<Index>()) {
        let request_pdu = encode_batch(60, &requests);
        let extra_requests = [&requests[..], &requests[..1]].concat();
        let mut changed_requests = requests.clone();
        index.get_mut(&mut changed_requests).results.pop();

        for other_requests in [&requests[1..], &extra_requests, &changed_requests] {
            let reply_pdu = encode_native_reply(other_requests);
            let reply = NativeReply::decode(&reply_pdu).unwrap();
            assert!(!reply.matches_batch(&decode_batch(&request_pdu)));
        }
    }

    /// Changing the first TLV's type shows the PDU as a server without the extension decodes it.
    #[test]
    fn native_pdu_is_an_empty_published_request(requests in any_requests()) {
        let mut pdu = encode_batch(60, &requests);
        pdu[NativeBatch::HEADER_BYTES] ^= 1;

        std::assert_matches!(
            Message::decode(&pdu),
            Ok(Message::Request(request))
                if request.guards.is_empty() && request.resources.is_empty()
        );
    }
}

#[test]
fn published_reply_is_not_a_native_reply() {
    let pdu = encode_to_vec(|out| Reply::encode(Dialect::B, &[], &[], Options::default(), out));
    assert!(NativeReply::decode(&pdu).is_err());
}

/// Returns the tokens of a check's only block, whose last field is `varint`, or `None` if the check
/// is unsupported.
fn decode_tokens(varint: &[u8]) -> Option<u64> {
    let mut section = encode_tokens(0);
    section.pop();
    section.extend_from_slice(varint);
    let (_, blocks) = NativeRequest::decode(&section).get_blocks()?;
    blocks.iter().next().map(|block| block.tokens)
}

/// Returns a section that ends with the varint of `tokens`.
fn encode_tokens(tokens: u64) -> Vec<u8> {
    let block = BucketBlock::new(BucketId([0; 16]), 0, 0, tokens);
    encode_to_vec(|out| Check::encode(false, None, &[], &[block], out))
}

#[test]
fn varints_are_unsigned_leb128() {
    let varint_offset = encode_tokens(0).len() - 1;
    for (value, expected) in [
        (0, vec![0]),
        (127, vec![0x7F]),
        (128, vec![0x80, 1]),
        (624_485, vec![0xE5, 0x8E, 0x26]),
        ((1 << 63) - 1, [&[0xFF; 8][..], &[0x7F]].concat()),
        (1 << 63, [&[0x80; 9][..], &[1]].concat()),
        (u64::MAX, [&[0xFF; 9][..], &[1]].concat()),
    ] {
        assert_eq!(encode_tokens(value)[varint_offset..], expected);
        assert_eq!(decode_tokens(&expected), Some(value));
    }
}

#[test]
fn varint_may_be_padded_but_not_incomplete_or_longer_than_64_bits() {
    for (varint, expected) in [
        (vec![0x81, 0], Some(1)),
        ([&[0x80; 9][..], &[0]].concat(), Some(0)),
        (vec![], None),
        (vec![0x80], None),
        (vec![0xFF; 9], None),
        ([&[0x80; 9][..], &[2]].concat(), None),
        ([&[0xFF; 9][..], &[0x7F]].concat(), None),
        ([&[0x80; 10][..], &[0]].concat(), None),
    ] {
        assert_eq!(decode_tokens(&varint), expected, "varint {varint:?}");
    }
}
