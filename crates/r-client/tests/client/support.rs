//! Constructors for keys, clients and reply datagrams, which several test modules use.

use r_client::Client;
use r_client::testing::TestFleet;
use r_wire::{
    ApiKey, AuthMethod, BucketId, Credential, Dialect, Header, KeyFormat, NonceSequence, Options,
    Quotas, Reply, RequestId, ResourceResult,
};

pub fn generate_key(format: KeyFormat, quotas: Quotas) -> ApiKey {
    ApiKey::generate(AuthMethod::Aes, format, quotas).unwrap()
}

pub fn generate_default_key() -> ApiKey {
    generate_key(KeyFormat::V1, Quotas::default())
}

/// Creates a client of a new test fleet whose key has this `format` and these `quotas`.
pub fn create_client(format: KeyFormat, quotas: Quotas) -> Client {
    TestFleet::with_key(generate_key(format, quotas)).client()
}

/// Encodes a reply PDU that grants each of `bucket_ids`.
pub fn encode_grant(bucket_ids: &[BucketId]) -> Vec<u8> {
    let results: Vec<ResourceResult> = bucket_ids
        .iter()
        .map(|&id| ResourceResult {
            id,
            window: 1000,
            used: 1,
            deficit: 0,
            details: None,
        })
        .collect();

    let mut pdu = Vec::new();
    Reply::encode(Dialect::B, &[], &results, Options::default(), &mut pdu);
    pdu
}

/// Seals `pdu` into a datagram from server `server_id`.
pub fn seal_reply(
    key: &ApiKey,
    server_id: u64,
    request_id: RequestId,
    keep_port: bool,
    pdu: &[u8],
) -> Vec<u8> {
    let header = Header {
        sender: server_id,
        request_id,
        timestamp_ms: 0,
        keep_port,
    };

    let mut datagram = Vec::new();
    Credential::new(key).seal(&header, pdu, &mut NonceSequence::random(), &mut datagram);
    datagram
}
