//! Every datagram is counted under one outcome, and no reply is larger than its request.

use proptest::prelude::*;
use proptest::sample::Index;
use r_engine::{Outcome, Worker};
use r_wire::{
    AmendmentAction, ApiKey, AuthMethod, Credential, Dialect, KeyFormat, NonceSequence, Quotas,
    Reply,
};

use crate::harness::*;

fn count_all_datagrams(node: &TestNode) -> u64 {
    let stats = node.engine.collect_stats();
    Outcome::ALL
        .iter()
        .map(|&outcome| stats.datagram_count(outcome))
        .sum()
}

#[test]
fn each_kind_of_datagram_is_counted_under_its_outcome() {
    let mut node = TestNode::new();
    let resource = make_resource(1, 1, HOUR_MS);
    let request_pdu = TestRequest::new(&[resource]).to_pdu();

    let grant = node.seal_pdu(&request_pdu);
    let refusal = node.seal_pdu(&request_pdu);
    let reset = node.seal_pdu(&encode_amendment(AmendmentAction::Reset, resource, 0));
    let report = node.seal_pdu(&encode_report(make_tracker(1, HOUR_MS, 1, 1), 5));
    let truncated = node.seal_pdu(&request_pdu[..20]);
    let stale = seal_datagram(&node.key, next_request_id(), 0, &request_pdu);

    let quotas = Quotas::default();
    let key_id = node.key.id();
    let [unknown_key, wrong_auth_method, wrong_secret] = [
        make_key(2, quotas),
        ApiKey::new(AuthMethod::Cookie, KeyFormat::V2, key_id, [1; 32], quotas).unwrap(),
        ApiKey::new(AuthMethod::Aes, KeyFormat::V2, key_id, [2; 32], quotas).unwrap(),
    ]
    .map(|key| seal_datagram(&key, next_request_id(), node.now().unix_ms, &request_pdu));

    let cases = [
        (grant.clone(), Outcome::Granted, true),
        (refusal, Outcome::Refused, true),
        (grant, Outcome::DuplicateReplied, true),
        (reset, Outcome::Amended, true),
        (report.clone(), Outcome::Reported, false),
        (report, Outcome::DuplicateDropped, false),
        (Vec::new(), Outcome::Malformed, false),
        (truncated, Outcome::Malformed, false),
        (unknown_key, Outcome::UnknownKey, false),
        (wrong_auth_method, Outcome::WrongAuthType, false),
        (wrong_secret, Outcome::NotAuthentic, false),
        (stale, Outcome::StaleTimestamp, false),
    ];
    for (sent_count, (datagram, outcome, expects_reply)) in (1..).zip(cases) {
        let count_before = node.count_datagrams(outcome);
        let reply = node.deliver_datagram(datagram);

        assert_eq!(reply.is_some(), expects_reply, "{outcome:?}");
        assert_eq!(node.count_datagrams(outcome), count_before + 1);
        assert_eq!(count_all_datagrams(&node), sent_count);
    }
}

#[test]
fn batch_is_handled_in_order_and_each_reply_has_its_request_tag() {
    let node = TestNode::new();
    let credential = Credential::new(&node.key);
    let request_pdu = TestRequest::new(&[make_resource(1, 40, HOUR_MS)]).to_pdu();
    let mut batch = [(); 100].map(|()| node.seal_pdu(&request_pdu));
    for datagram in batch.iter_mut().step_by(2) {
        datagram.truncate(50);
    }

    let mut replies = Vec::new();
    Worker::new(node.engine.clone(), 0, NonceSequence::random()).handle_datagrams(
        node.now(),
        batch.iter_mut().map(Vec::as_mut_slice).enumerate(),
        |tag, datagram| {
            let mut datagram = datagram.to_vec();
            let pdu = credential.open(&mut datagram).unwrap();
            replies.push((tag, Reply::decode(Dialect::B, pdu).unwrap().is_grant()));
        },
    );

    let expected: Vec<_> = (1..100).step_by(2).map(|tag| (tag, tag < 80)).collect();
    assert_eq!(replies, expected);
}

prop_compose! {
    /// Generates a request in any dialect, a report, a reset or a refund, with up to 7 bytes
    /// overwritten.
    fn arbitrary_mutated_pdu()(
        kind in 0..6_usize,
        block_count in 0..20_usize,
        mutations in prop::collection::vec((any::<Index>(), any::<u8>()), 0..8),
    ) -> Vec<u8> {
        let tracker = make_tracker(1, HOUR_MS, 4, 1);
        let resource = make_resource(1, 50, HOUR_MS);
        let mut pdu = match kind {
            0..3 => TestRequest {
                dialect: Dialect::ALL[kind],
                refundable: block_count % 2 == 0,
                ..TestRequest::with_guard(make_guard(tracker, 9), &vec![resource; block_count])
            }
            .to_pdu(),
            3 => encode_report(tracker, 5),
            4 => encode_amendment(AmendmentAction::Reset, resource, 0),
            _ => encode_amendment(AmendmentAction::Refund(next_request_id()), resource, 1),
        };

        for (index, byte) in mutations {
            *index.get_mut(&mut pdu) = byte;
        }
        pdu
    }
}

proptest! {
    /// `TestNode::deliver_datagram` checks the size of each reply.
    #[test]
    fn any_authentic_datagram_has_one_outcome_and_no_larger_reply(
        pdus in prop::collection::vec(arbitrary_mutated_pdu(), 1..20),
    ) {
        let mut node = TestNode::new();
        for (sent_count, pdu) in (1..).zip(pdus) {
            node.send_pdu(next_request_id(), &pdu);
            node.advance_ms(300);
            prop_assert_eq!(count_all_datagrams(&node), sent_count);
        }
    }
}
