//! Conformance to the test vectors in `proto-spec/vectors`, which independent encoders produced.

use r_wire::{
    Amendment, AmendmentAction, AmendmentItem, ApiKey, BlockResult, BucketBlock, BucketId,
    BucketKind, Credential, Details, Dialect, Guard, Header, Lockout, NativeReply, NativeRequest,
    NativeResult, NonceSequence, Options, Reason, Receipt, RecordHeader, Reply, Report, RequestId,
    Resource, ResourceResult, Sample, Tracker, TrackerId,
};
use serde_json::Value;

use crate::fixtures::{
    OwnedRequest, collect_blocks, decode_amendment, decode_report, decode_request, encode_to_vec,
};
use crate::native::{
    OperationFields, OwnedNativeRequest, assert_requests_decoded, decode_batch, encode_batch,
    encode_native_reply,
};

pub fn load_vectors(file_name: &str) -> Value {
    let crate_directory = env!("CARGO_MANIFEST_DIR");
    let path = format!("{crate_directory}/../../proto-spec/vectors/{file_name}");
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

/// Panics if the array is empty, so that a loop over it cannot pass vacuously.
pub fn expect_array(value: &Value) -> &[Value] {
    value.as_array().filter(|array| !array.is_empty()).unwrap()
}

pub fn expect_str(value: &Value) -> &str {
    value.as_str().unwrap()
}

pub fn expect_int<T: TryFrom<u64>>(value: &Value) -> T {
    value.as_u64().unwrap().try_into().ok().unwrap()
}

pub fn decode_hex(value: &Value) -> Vec<u8> {
    hex::decode(expect_str(value)).unwrap()
}

pub fn decode_hex_array<const N: usize>(value: &Value) -> [u8; N] {
    decode_hex(value).try_into().unwrap()
}

fn parse_dialect(case: &Value) -> Dialect {
    Dialect::ALL
        .into_iter()
        .find(|dialect| case["dialect"] == format!("{dialect:?}"))
        .unwrap()
}

fn parse_key(case: &Value) -> ApiKey {
    expect_str(&case["key"]).parse().unwrap()
}

fn parse_tracker(tracker: &Value, dialect: Dialect) -> Tracker {
    let name = expect_str(&tracker["name"]).as_bytes();
    let ttl_ms = expect_int(&tracker["ttl_ms"]);
    let max_samples = expect_int(&tracker["max_samples"]);
    let buffer_size = expect_int(&tracker["buffer_size_in_dialect_A"]);
    let min_samples = expect_int(&tracker["min_samples"]);

    Tracker {
        id: TrackerId::canonical(dialect, name, ttl_ms, max_samples, buffer_size, min_samples),
        ttl_ms,
        max_samples,
        buffer_size: if dialect == Dialect::A {
            buffer_size
        } else {
            0
        },
        min_samples,
    }
}

fn parse_resource(bucket: &Value, dialect: Dialect) -> Resource {
    let name = expect_str(&bucket["name"]).as_bytes();
    let window = expect_int::<u32>(&bucket["window_ms"]) / dialect.window_unit_ms() as u32;
    let limit = expect_int(&bucket["limit"]);

    Resource {
        id: BucketId::canonical(dialect, name, window, limit),
        window,
        limit,
        tokens: expect_int(&bucket["tokens"]),
    }
}

/// Parses the items of `case`, taking each item's `tokens` from its field `tokens_field`.
fn parse_items(case: &Value, tokens_field: &str) -> Vec<AmendmentItem> {
    expect_array(&case["items"])
        .iter()
        .map(|item| AmendmentItem {
            id: BucketId(decode_hex_array(&item["bucket_id"])),
            window_ms: expect_int(&item["window_ms"]),
            tokens: expect_int(&item[tokens_field]),
        })
        .collect()
}

/// Asserts that sealing `pdu` produces `case[datagram_field]`, and that opening that returns `pdu`.
fn assert_datagram_matches(inputs: &Value, case: &Value, datagram_field: &str, pdu: &[u8]) {
    let server_id = inputs.get("server_id");
    let header = Header {
        sender: expect_int(server_id.unwrap_or(&case["key_id"])),
        request_id: RequestId(decode_hex_array(&inputs["request_id"])),
        timestamp_ms: expect_int(&inputs["timestamp_ms"]),
        keep_port: server_id.is_some(),
    };
    let credential = Credential::new(&parse_key(case));
    let mut nonces = NonceSequence::starting_at(decode_hex_array(&inputs["nonce"]));

    let mut datagram = encode_to_vec(|out| credential.seal(&header, pdu, &mut nonces, out));
    assert_eq!(hex::encode(&datagram), case[datagram_field]);
    assert_eq!(Header::decode(&datagram), Ok(header));
    assert_eq!(credential.open(&mut datagram), Ok(pdu));
}

/// Builds the reply to the request of `case`, and checks both its encoding and its decoding.
fn assert_reply_matches(case: &Value, details: Option<Details>, expected_grant: bool) {
    let dialect = parse_dialect(case);
    let request_pdu = decode_hex(&case["request_pdu"]);
    let request = decode_request(&request_pdu);
    let guards: Vec<_> = request
        .guards
        .iter()
        .map(|guard| Guard {
            latency_ms: expect_int(&case["latency_ms"]),
            ..guard
        })
        .collect();
    let results: Vec<_> = request
        .resources
        .iter()
        .map(|resource| ResourceResult {
            id: resource.id,
            window: resource.window,
            used: expect_int(&case["held"]),
            deficit: expect_int(&case["deficit"]),
            details,
        })
        .collect();

    let pdu = encode_to_vec(|out| Reply::encode(dialect, &guards, &results, request.options, out));
    assert_eq!(hex::encode(&pdu), case["reply_pdu"]);

    let reply = Reply::decode(dialect, &pdu).unwrap();
    assert!(reply.matches_request(request.guards.iter(), request.resources.iter()));
    assert_eq!(reply.is_grant(), expected_grant, "{}", case["name"]);
    assert_eq!(reply.resources.iter().next().unwrap().details, details);
}

#[test]
fn keys_and_ids_match_the_vectors() {
    let vectors = load_vectors("datagrams.json");
    let inputs = &vectors["inputs"];
    for case in expect_array(&vectors["cases"]) {
        let key = parse_key(case);
        let dialect = parse_dialect(case);
        assert_eq!(key.format().dialect(), dialect);
        assert_eq!(key.id().0, case["key_id"]);

        let secret = decode_hex_array(&case["secret"]);
        let rebuilt = ApiKey::new(key.auth(), key.format(), key.id(), secret, key.quotas());
        assert_eq!(*rebuilt.unwrap().reveal(), case["key"]);

        let bucket_id = parse_resource(&inputs["bucket"], dialect).id;
        assert_eq!(hex::encode(bucket_id.0), case["bucket_id"]);
        let tracker_id = parse_tracker(&inputs["tracker"], dialect).id;
        assert_eq!(hex::encode(tracker_id.0), case["tracker_id"]);
    }
}

#[test]
fn requests_match_the_vectors() {
    let vectors = load_vectors("datagrams.json");
    let inputs = &vectors["inputs"];
    for case in expect_array(&vectors["cases"]) {
        let dialect = parse_dialect(case);
        let request = OwnedRequest {
            dialect,
            dedup_ttl_ms: expect_int(&inputs["dedup_ttl_ms"]),
            guards: vec![Guard {
                tracker: parse_tracker(&inputs["tracker"], dialect),
                threshold_ms: expect_int(&inputs["threshold_ms"]),
                latency_ms: 0,
            }],
            resources: vec![parse_resource(&inputs["bucket"], dialect)],
            label: Some(expect_str(&inputs["label"]).into()),
            options: Options::default(),
        };

        let pdu = request.to_pdu();
        assert_eq!(hex::encode(&pdu), case["request_pdu"]);
        request.assert_decoded_from(&pdu);
        assert_datagram_matches(inputs, case, "request", &pdu);
    }
}

#[test]
fn reports_match_the_vectors() {
    let vectors = load_vectors("datagrams.json");
    let inputs = &vectors["inputs"];
    for case in expect_array(&vectors["cases"]) {
        let dialect = parse_dialect(case);
        let samples = [Sample {
            tracker: parse_tracker(&inputs["tracker"], dialect),
            observed_ms: expect_int(&inputs["reported_ms"]),
        }];

        let pdu = encode_to_vec(|out| Report::encode(dialect, &samples, out));
        assert_eq!(collect_blocks(decode_report(&pdu).samples), samples);
        assert_datagram_matches(inputs, case, "report", &pdu);
    }
}

#[test]
fn replies_match_the_vectors() {
    let vectors = load_vectors("replies.json");
    for case in expect_array(&vectors["cases"]) {
        assert_reply_matches(case, None, case["granted"] == true);

        let pdu = decode_hex(&case["reply_pdu"]);
        assert_datagram_matches(&vectors["inputs"], case, "reply", &pdu);
    }
}

#[test]
fn details_extension_matches_the_vectors() {
    let vectors = load_vectors("extensions.json");
    for case in expect_array(&vectors["details"]) {
        let request = OwnedRequest {
            dialect: parse_dialect(case),
            dedup_ttl_ms: expect_int(&vectors["inputs"]["dedup_ttl_ms"]),
            guards: Vec::new(),
            resources: vec![Resource {
                id: BucketId(decode_hex_array(&case["bucket_id"])),
                window: expect_int(&case["window"]),
                limit: expect_int(&case["limit"]),
                tokens: expect_int(&case["tokens"]),
            }],
            label: None,
            options: Options {
                details: true,
                refundable: case["refundable"] == true,
                native: false,
            },
        };
        assert_eq!(hex::encode(request.to_pdu()), case["request_pdu"]);

        let reasons = [Reason::OverLimit, Reason::NeverFits, Reason::NoRoom];
        let reason_code: usize = expect_int(&case["reason"]);
        let details = Details {
            wait: expect_int(&case["wait"]),
            empty_after: expect_int(&case["empty_after"]),
            reason: reason_code.checked_sub(1).map(|index| reasons[index]),
        };
        assert_reply_matches(case, Some(details), reason_code == 0);
    }
}

#[test]
fn amendments_and_receipts_match_the_vectors() {
    let vectors = load_vectors("extensions.json");
    let dedup_ttl_ms = expect_int(&vectors["inputs"]["dedup_ttl_ms"]);
    for case in expect_array(&vectors["amendments"]) {
        let action = match &case["grant"] {
            Value::Null => AmendmentAction::Reset,
            grant_id => AmendmentAction::Refund(RequestId(decode_hex_array(grant_id))),
        };

        let items = parse_items(case, "tokens");
        let pdu = encode_to_vec(|out| Amendment::encode(dedup_ttl_ms, action, &items, out));
        assert_eq!(hex::encode(&pdu), case["amendment_pdu"]);
        assert_eq!(decode_amendment(&pdu).action, action);

        let freed_items = parse_items(case, "freed");
        let receipt_pdu = encode_to_vec(|out| Receipt::encode(&freed_items, out));
        assert_eq!(hex::encode(receipt_pdu), case["receipt_pdu"]);
    }
}

#[test]
fn bucket_ids_without_limit_match_the_vectors() {
    let vectors = load_vectors("extensions.json");
    for case in expect_array(&vectors["ids_without_limit"]) {
        let name = expect_str(&case["name"]).as_bytes();
        let id = BucketId::without_limit(name, expect_int(&case["window_ms"]));
        assert_eq!(hex::encode(id.0), case["bucket_id"]);
    }
}

fn parse_native_block(fields: &Value) -> (BucketBlock, BlockResult) {
    let get_amount = |name: &str| fields[name].as_u64().unwrap_or(0);
    let kinds = [BucketKind::Sliding, BucketKind::Period, BucketKind::Lease];
    let block = BucketBlock {
        id: BucketId(decode_hex_array(&fields["bucket_id"])),
        kind: kinds[expect_int::<usize>(&fields["kind"])],
        window_ms: get_amount("window_ms"),
        limit: get_amount("limit"),
        tokens: get_amount("tokens"),
        refunded_tokens: get_amount("refunded_tokens"),
        lockout: fields.get("lockout_id").map(|id| Lockout {
            id: BucketId(decode_hex_array(id)),
            duration_ms: get_amount("lockout_ms"),
        }),
    };
    let result = BlockResult {
        reason: match get_amount("reason") {
            0 => None,
            4 => Some(Reason::LockedOut),
            code => panic!("unexpected reason {code}"),
        },
        used_tokens: get_amount("used_tokens"),
        empty_after_ms: get_amount("empty_after_ms"),
        wait_ms: get_amount("wait_ms"),
        freed_tokens: get_amount("freed_tokens"),
    };
    (block, result)
}

fn parse_native_request(request: &Value) -> OwnedNativeRequest {
    let id = request.get("id").map(|id| RequestId(decode_hex_array(id)));
    let fields = match (request["operation"].as_str(), request["action"].as_str()) {
        (Some("check"), None) => OperationFields::Check {
            is_refundable: request["refundable"] == true,
            label: request["label"].as_str().map(Vec::from),
            guards: Vec::new(),
        },
        (Some("record"), None) => OperationFields::Record(RecordHeader {
            id,
            age_ms: expect_int(&request["age_ms"]),
            original_index: request.get("original_index").map(expect_int),
        }),
        (_, Some("settle")) => OperationFields::Amend(AmendmentAction::Settle(id.unwrap())),
        (_, Some("release")) => OperationFields::Amend(AmendmentAction::Release(id.unwrap())),
        (_, Some("credit")) => OperationFields::Amend(AmendmentAction::Credit),
        other => panic!("unexpected operation {other:?}"),
    };
    let (blocks, results) = expect_array(&request["blocks"])
        .iter()
        .map(parse_native_block)
        .collect();
    OwnedNativeRequest {
        fields,
        blocks,
        results,
    }
}

#[test]
fn native_batches_match_the_vectors() {
    let vectors = load_vectors("native.json");
    let dedup_ttl_ms = expect_int(&vectors["inputs"]["dedup_ttl_ms"]);
    for case in expect_array(&vectors["batches"]) {
        let requests: Vec<_> = expect_array(&case["requests"])
            .iter()
            .map(parse_native_request)
            .collect();
        let request_pdu = decode_hex(&case["request_pdu"]);
        let reply_pdu = decode_hex(&case["reply_pdu"]);

        assert_eq!(encode_batch(dedup_ttl_ms, &requests), request_pdu);
        assert_eq!(encode_native_reply(&requests), reply_pdu);
        assert_requests_decoded(&requests, &request_pdu, &reply_pdu);
    }
}

#[test]
fn unsupported_native_requests_match_the_vectors() {
    for case in expect_array(&load_vectors("native.json")["unsupported"]) {
        let request_pdu = decode_hex(&case["request_pdu"]);
        let requests: Vec<_> = decode_batch(&request_pdu).iter_requests().collect();

        std::assert_matches!(
            requests[..],
            [NativeRequest::Unsupported],
            "{}",
            case["name"]
        );
        assert_eq!(
            encode_to_vec(|out| NativeReply::encode(out, NativeResult::encode_unsupported)),
            decode_hex(&case["reply_pdu"])
        );
    }
}
