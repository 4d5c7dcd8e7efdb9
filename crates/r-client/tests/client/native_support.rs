//! The dispatcher allows the native PDU only when the servers' replies do.

use r_client::Policy;
use r_client::delivery::NativeSupport;
use r_wire::{
    Dialect, KeyFormat, NativeBatch, NativeReply, NativeResult, Options, Quotas, Record,
    RecordHeader, Reply, ResourceResult, ServerId,
};

use crate::fixture::{BUCKET_ID, Fixture, build_servers, get_server_address};
use crate::support::{generate_key, seal_reply};

/// Runs one request. Each of `replies` is a server ID and whether its reply has the `native`
/// option.
fn run_request(fixture: &mut Fixture, replies: &[(u64, bool)]) -> NativeSupport {
    let request_id = fixture.send_request();
    for &(server_id, native) in replies {
        let result = ResourceResult {
            id: BUCKET_ID,
            window: 1000,
            used: 1,
            deficit: 0,
            details: None,
        };
        let options = Options {
            native,
            ..Options::default()
        };
        let mut pdu = Vec::new();
        Reply::encode(Dialect::B, &[], &[result], options, &mut pdu);
        let datagram = seal_reply(&fixture.key, server_id, request_id, true, &pdu);
        fixture.deliver_datagram(get_server_address(server_id), datagram);
    }
    fixture.advance_ms(100);
    fixture.dispatcher.get_native_support()
}

#[test]
fn old_server_blocks_the_native_pdu_until_it_is_upgraded_or_removed() {
    for is_upgraded in [true, false] {
        let mut fixture = Fixture::new();
        let support = run_request(&mut fixture, &[(1, true), (2, true), (3, false)]);
        assert_eq!(support, NativeSupport::Unsupported(ServerId(3)));
        for _ in 0..5 {
            let support = run_request(&mut fixture, &[(1, true), (2, true)]);
            assert_ne!(support, NativeSupport::Supported);
        }
        assert_eq!(
            fixture.dispatcher.get_native_support(),
            NativeSupport::Partial
        );

        if is_upgraded {
            run_request(&mut fixture, &[(3, true)]);
        } else {
            fixture.dispatcher.set_servers(&build_servers(&[1, 2]));
        }
        assert_eq!(
            fixture.dispatcher.get_native_support(),
            NativeSupport::Supported
        );
    }
}

#[test]
fn server_that_has_never_replied_blocks_the_native_pdu_until_it_is_unresponsive() {
    let mut fixture = Fixture::new();
    for expected in [
        NativeSupport::Unknown,
        NativeSupport::Unknown,
        NativeSupport::Supported,
    ] {
        assert_eq!(run_request(&mut fixture, &[(1, true), (2, true)]), expected);
    }
}

#[test]
fn fleet_that_has_never_replied_gets_no_native_pdu() {
    let mut fixture = Fixture::new();
    for _ in 0..5 {
        assert_eq!(run_request(&mut fixture, &[]), NativeSupport::Unknown);
    }
}

#[test]
fn native_reply_shows_support_of_a_server_that_sends_no_published_reply() {
    let mut fixture = Fixture::new();
    for _ in 0..3 {
        run_request(&mut fixture, &[(1, true), (2, true)]);
    }

    let (mut pdu, mut reply_pdu) = (Vec::new(), Vec::new());
    NativeBatch::encode(60, &mut pdu, |out| {
        Record::encode(&RecordHeader::default(), &[], out);
    });
    NativeReply::encode(&mut reply_pdu, NativeResult::encode_unsupported);
    let request_id = fixture
        .dispatcher
        .submit_request(fixture.now, 0, &pdu)
        .unwrap();
    fixture.collect_outputs();
    let datagram = seal_reply(&fixture.key, 3, request_id, true, &reply_pdu);
    fixture.deliver_datagram(get_server_address(3), datagram);

    assert_eq!(
        fixture.dispatcher.get_native_support(),
        NativeSupport::Supported
    );
}

#[test]
fn empty_published_reply_to_a_native_pdu_ends_native_support_with_every_key_format() {
    let (mut pdu, mut native_reply, mut empty_reply) = (Vec::new(), Vec::new(), Vec::new());
    NativeBatch::encode(60, &mut pdu, |out| {
        Record::encode(&RecordHeader::default(), &[], out);
    });
    NativeReply::encode(&mut native_reply, NativeResult::encode_unsupported);
    Reply::encode(Dialect::B, &[], &[], Options::default(), &mut empty_reply);

    for format in [KeyFormat::V0, KeyFormat::V1, KeyFormat::V2] {
        let key = generate_key(format, Quotas::default());
        let mut fixture = Fixture::from_parts(key, Policy::default(), &build_servers(&[1]));
        for (reply_pdu, expected) in [
            (&native_reply, NativeSupport::Supported),
            (&empty_reply, NativeSupport::Unsupported(ServerId(1))),
        ] {
            let dispatcher = &mut fixture.dispatcher;
            let request_id = dispatcher.submit_request(fixture.now, 0, &pdu).unwrap();
            fixture.collect_outputs();
            let datagram = seal_reply(&fixture.key, 1, request_id, true, reply_pdu);
            fixture.deliver_datagram(get_server_address(1), datagram);
            assert_eq!(
                fixture.dispatcher.get_native_support(),
                expected,
                "{format:?}"
            );
        }
        assert_eq!(
            fixture.outcomes.len(),
            1,
            "the empty reply must decide nothing"
        );
    }
}
