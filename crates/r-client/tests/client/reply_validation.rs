//! Datagrams that must not decide a request.

use r_client::Policy;
use r_wire::{ApiKey, AuthMethod, BucketId, KeyFormat, KeyId, Quotas, RequestId};

use crate::fixture::{BUCKET_ID, Fixture, build_servers, get_server_address};
use crate::support::{encode_grant, seal_reply};

const HEADER_BYTES: usize = 40;

/// The authentication field of a datagram that has no authentication.
const NO_AUTHENTICATION_FIELD: [u8; 4] = [0x4E, 0x41, 4, 0];

/// Builds a key with the ID 1. That is also a server ID in these tests, so a request that is
/// reflected back to the client appears to come from server 1.
fn build_key(auth_method: AuthMethod, secret_byte: u8) -> ApiKey {
    let secret = [secret_byte; 32];
    ApiKey::new(
        auth_method,
        KeyFormat::V1,
        KeyId(1),
        secret,
        Quotas::default(),
    )
    .unwrap()
}

#[test]
fn only_an_authenticated_matching_reply_from_a_known_server_is_accepted() {
    for (auth_method, other_auth_method) in [
        (AuthMethod::Aes, AuthMethod::Cookie),
        (AuthMethod::Cookie, AuthMethod::Aes),
    ] {
        let key = build_key(auth_method, 1);
        let servers = build_servers(&[1, 2]);
        let mut fixture = Fixture::from_parts(key.clone(), Policy::default(), &servers);
        let id = fixture.send_request();

        let valid_pdu = encode_grant(&[BUCKET_ID]);
        let valid_datagram = seal_reply(&key, 1, id, true, &valid_pdu);
        let header = &valid_datagram[..HEADER_BYTES];
        let unauthenticated_reply = [header, &NO_AUTHENTICATION_FIELD, &valid_pdu].concat();
        let reflected_request = fixture.sent[0].bytes.clone();

        let mut invalid_datagrams = vec![
            unauthenticated_reply,
            seal_reply(&build_key(other_auth_method, 1), 1, id, true, &valid_pdu),
            seal_reply(&build_key(auth_method, 2), 1, id, true, &valid_pdu),
            seal_reply(&key, 9, id, true, &valid_pdu),
            seal_reply(&key, 1, id, true, &encode_grant(&[])),
            seal_reply(&key, 1, id, true, &encode_grant(&[BUCKET_ID, BUCKET_ID])),
            seal_reply(&key, 1, id, true, &encode_grant(&[BucketId([8; 16])])),
            reflected_request,
        ];
        for truncated_length in 0..valid_datagram.len() {
            invalid_datagrams.push(valid_datagram[..truncated_length].to_vec());
        }

        let invalid_count = invalid_datagrams.len() as u64;
        for datagram in invalid_datagrams {
            fixture.deliver_datagram(get_server_address(1), datagram);
        }
        assert_eq!(fixture.outcomes, []);
        assert_eq!(fixture.dispatcher.stats().rejected_replies, invalid_count);

        fixture.deliver_datagram(get_server_address(1), valid_datagram);
        assert_eq!(fixture.outcomes, [(0, Ok(1))]);
    }
}

#[test]
fn only_an_authenticated_reply_cancels_a_completion_retransmission() {
    let key = build_key(AuthMethod::Aes, 1);
    let mut fixture = Fixture::from_parts(key, Policy::default(), &build_servers(&[0, 1, 2, 3]));
    let id = fixture.send_request();
    fixture.deliver_grant(0, id);

    let reflected_request = fixture.sent[0].bytes.clone();
    fixture.deliver_datagram(get_server_address(1), reflected_request);

    let wrong_key = build_key(AuthMethod::Aes, 2);
    let forged_reply = seal_reply(&wrong_key, 2, id, true, &encode_grant(&[BUCKET_ID]));
    fixture.deliver_datagram(get_server_address(2), forged_reply);

    fixture.deliver_grant(3, id);
    fixture.advance_ms(100);

    assert_eq!(fixture.get_transmissions(id)[4..], [(20, 1), (20, 2)]);
    assert_eq!(fixture.dispatcher.stats().rejected_replies, 2);
}

#[test]
fn reply_to_a_finished_request_does_not_decide_the_next_request() {
    let mut fixture = Fixture::with_servers(&build_servers(&[1]));
    let finished_id = fixture.send_request();
    fixture.deliver_grant(1, finished_id);

    fixture.send_request();
    fixture.deliver_grant(1, finished_id);

    assert_eq!(fixture.outcomes.len(), 1);
}

#[test]
fn duplicate_and_unsolicited_replies_are_counted_as_late() {
    let mut fixture = Fixture::new();
    let id = fixture.send_request();

    fixture.deliver_grant(1, RequestId([0; 16]));
    fixture.deliver_grant(1, id);
    fixture.deliver_grant(1, id);

    let stats = fixture.dispatcher.stats();
    assert_eq!(stats.replies, 1);
    assert_eq!(stats.late_replies, 2);
    assert_eq!(fixture.outcomes.len(), 1);
}

#[test]
fn server_configured_by_address_must_reply_from_that_address() {
    let mut fixture = Fixture::with_servers(&[get_server_address(1).into()]);
    let id = fixture.send_request();

    fixture.deliver_grant(2, id);

    assert_eq!(fixture.outcomes, []);
    assert_eq!(fixture.dispatcher.stats().rejected_replies, 1);
}
