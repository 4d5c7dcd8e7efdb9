//! Round trips of PDUs and server IDs, and detection of dialects A and B.

use proptest::collection::vec;
use proptest::prelude::*;
use r_wire::{
    Amendment, BucketId, Dialect, Guard, Options, Receipt, Reply, Report, Resource, ServerId,
    Tracker, TrackerId,
};

use crate::fixtures::{
    OwnedRequest, collect_blocks, decode_amendment, decode_report, encode_to_vec, fix_size_field,
};
use crate::strategies::{any_action, any_exchange, any_field, any_items, any_request, any_samples};

proptest! {
    #[test]
    fn requests_round_trip(request in any_request()) {
        request.assert_round_trips();
    }

    #[test]
    fn unknown_tlvs_are_skipped(
        request in any_request(),
        tlv_type in 0..0x4000_u16,
        value in vec(any::<u8>(), 0..20),
    ) {
        let size = 4 + value.len() as u16;
        let unknown_tlv = [&tlv_type.to_le_bytes()[..], &size.to_le_bytes(), &value].concat();
        let without_tlvs =
            OwnedRequest { label: None, options: Options::default(), ..request.clone() };
        let pdu = request.to_pdu();
        let (blocks, known_tlvs) = pdu.split_at(without_tlvs.to_pdu().len());

        let extended_pdu = [blocks, &unknown_tlv, known_tlvs, &unknown_tlv].concat();
        request.assert_decoded_from(&fix_size_field(extended_pdu));
    }

    #[test]
    fn replies_round_trip_and_are_no_larger_than_requests(exchange in any_exchange()) {
        let request = &exchange.request;
        let pdu = exchange.encode_reply();
        assert!(pdu.len() <= request.to_pdu().len());

        let mut expected_results = exchange.results.clone();
        if request.options.details {
            for result in &mut expected_results {
                result.id.0[8..].fill(0);
            }
        }

        let reply = Reply::decode(request.dialect, &pdu).unwrap();
        assert_eq!(collect_blocks(reply.guards), exchange.reply_guards);
        assert_eq!(collect_blocks(reply.resources), expected_results);
        assert_eq!(reply.options, request.options);
    }

    #[test]
    fn reply_matches_only_its_own_request(exchange in any_exchange()) {
        let original = &exchange.request;
        let pdu = exchange.encode_reply();
        let reply = Reply::decode(original.dialect, &pdu).unwrap();
        let matches_after = |modify: fn(&mut OwnedRequest)| {
            let mut modified = original.clone();
            modify(&mut modified);
            reply.matches_request(modified.guards.into_iter(), modified.resources.into_iter())
        };

        assert!(matches_after(|_| {}));
        if !original.guards.is_empty() {
            assert!(!matches_after(|request| request.guards.push(request.guards[0])));
            assert!(!matches_after(|request| request.guards[0].tracker.id.0[15] ^= 1));
            assert!(!matches_after(|request| request.guards[0].threshold_ms ^= 1));
        }
        if !original.resources.is_empty() {
            assert!(!matches_after(|request| request.resources.push(request.resources[0])));
            assert!(!matches_after(|request| request.resources[0].id.0[7] ^= 1));
            // A reply with details carries only the first 8 bytes of the bucket ID.
            assert_eq!(
                matches_after(|request| request.resources[0].id.0[8] ^= 1),
                original.options.details,
            );
        }
    }

    #[test]
    fn reports_round_trip((dialect, samples) in any_samples()) {
        let pdu = encode_to_vec(|out| Report::encode(dialect, &samples, out));

        assert_eq!(collect_blocks(decode_report(&pdu).samples), samples);
        assert_eq!(Report::capacity(dialect, pdu.len()), samples.len());
        assert_eq!(Report::capacity(dialect, pdu.len() - 1), samples.len().saturating_sub(1));
    }

    #[test]
    fn amendments_and_receipts_round_trip(
        dedup_ttl_ms in any_field(),
        action in any_action(),
        items in any_items(),
    ) {
        let amendment_pdu =
            encode_to_vec(|out| Amendment::encode(dedup_ttl_ms, action, &items, out));
        let amendment = decode_amendment(&amendment_pdu);
        assert_eq!(amendment.dedup_ttl_ms, dedup_ttl_ms);
        assert_eq!(amendment.action, action);
        assert_eq!(collect_blocks(amendment.items), items);

        let receipt_pdu = encode_to_vec(|out| Receipt::encode(&items, out));
        assert!(receipt_pdu.len() <= amendment_pdu.len());

        let receipt = Receipt::decode(&receipt_pdu).unwrap();
        assert_eq!(collect_blocks(receipt.items), items);
        assert!(receipt.matches_amendment(amendment.items.iter()));
        assert_eq!(receipt.matches_amendment(amendment.items.iter().skip(1)), items.is_empty());
    }
}

fn build_dialect_a_request(guard_count: usize, threshold_ms: u32) -> OwnedRequest {
    let tracker = Tracker {
        id: TrackerId([1; 16]),
        ttl_ms: 1000,
        max_samples: 10,
        buffer_size: 10,
        min_samples: 0,
    };
    let guard = Guard {
        tracker,
        threshold_ms,
        latency_ms: 0,
    };
    let resource = Resource {
        id: BucketId([2; 16]),
        window: 1000,
        limit: 5,
        tokens: 1,
    };

    OwnedRequest {
        dialect: Dialect::A,
        dedup_ttl_ms: 60,
        guards: vec![guard; guard_count],
        resources: vec![resource],
        label: None,
        options: Options::default(),
    }
}

#[test]
fn dialects_a_and_b_are_distinguished_at_equal_length() {
    let request_a = build_dialect_a_request(2, 100);
    let mut request_b = OwnedRequest {
        dialect: Dialect::B,
        label: Some(b"ab".into()),
        ..request_a.clone()
    };
    for guard in &mut request_b.guards {
        guard.tracker.buffer_size = 0;
    }

    assert_eq!(request_a.to_pdu().len(), request_b.to_pdu().len());
    request_a.assert_round_trips();
    request_b.assert_round_trips();
}

#[test]
fn dialect_a_is_detected_by_an_invalid_tlv_in_dialect_b() {
    // Decoded as B, this guard has `latency_ms` 0, so only the trailing bytes exclude B.
    build_dialect_a_request(1, 0).assert_round_trips();
}

#[test]
fn dialect_a_is_detected_by_a_nonzero_latency_in_dialect_b() {
    // Decoded as B, this limit is the header of a valid 8-byte TLV, so only `latency_ms` excludes
    // B.
    let mut request = build_dialect_a_request(2, 100);
    request.resources[0].limit = 8 << 16;
    request.assert_round_trips();
}

#[test]
fn server_ids_are_ordered_by_start_time_and_fit_in_53_bits() {
    const EPOCH: u64 = 1_735_689_600;

    assert_eq!(
        ServerId::from_start_time(EPOCH + 3, 5),
        ServerId(3 << 23 | 5)
    );
    assert!(ServerId::from_start_time(EPOCH, u32::MAX) < ServerId::from_start_time(EPOCH + 1, 0));
    assert_eq!(ServerId::from_start_time(0, 5), ServerId(5));
    assert_eq!(
        ServerId::from_start_time(u64::MAX, u32::MAX),
        ServerId((1 << 53) - 1)
    );
}

#[test]
fn server_ids_round_trip_through_dns_labels() {
    assert_eq!(ServerId(42).to_dns_label(), "s-42");
    assert_eq!(ServerId::from_dns_label(b"s-42"), Some(ServerId(42)));
    assert_eq!(ServerId::from_dns_label(b"S-42"), Some(ServerId(42)));

    for label in ["", "s-", "42", "s-+4", "s-4x", "s-18446744073709551616"] {
        assert_eq!(ServerId::from_dns_label(label.as_bytes()), None, "{label}");
    }
}
