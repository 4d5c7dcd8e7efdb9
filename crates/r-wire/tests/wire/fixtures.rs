//! Constants and helpers that the test modules share.

use r_wire::{
    Amendment, ApiKey, AuthMethod, Block, Blocks, Dialect, Guard, KeyFormat, KeyId, Message,
    Options, Quotas, Report, Request, Resource,
};

pub const SECRET: [u8; 32] = [0xAB; 32];
pub const AUTH_METHODS: [AuthMethod; 2] = [AuthMethod::Aes, AuthMethod::Cookie];

/// The fields of a [`Request`], owned instead of borrowed from a PDU.
#[derive(Clone, Debug)]
pub struct OwnedRequest {
    pub dialect: Dialect,
    pub dedup_ttl_ms: u32,
    pub guards: Vec<Guard>,
    pub resources: Vec<Resource>,
    pub label: Option<Vec<u8>>,
    pub options: Options,
}

impl OwnedRequest {
    pub fn to_pdu(&self) -> Vec<u8> {
        encode_to_vec(|out| {
            Request::encode(
                self.dialect,
                self.dedup_ttl_ms,
                &self.guards,
                &self.resources,
                self.label.as_deref(),
                self.options,
                out,
            );
        })
    }

    /// Asserts that `pdu` decodes to this request.
    pub fn assert_decoded_from(&self, pdu: &[u8]) {
        let expected_dialect = match self.dialect {
            Dialect::A if self.guards.is_empty() => Dialect::B,
            dialect => dialect,
        };

        let decoded = decode_request(pdu);
        assert_eq!(decoded.dialect, expected_dialect);
        assert_eq!(decoded.dedup_ttl_ms, self.dedup_ttl_ms);
        assert_eq!(collect_blocks(decoded.guards), self.guards);
        assert_eq!(collect_blocks(decoded.resources), self.resources);
        assert_eq!(decoded.label, self.label.as_deref());
        assert_eq!(decoded.options, self.options);
    }

    pub fn assert_round_trips(&self) {
        self.assert_decoded_from(&self.to_pdu());
    }
}

pub fn build_key(auth: AuthMethod, secret: [u8; 32]) -> ApiKey {
    ApiKey::new(auth, KeyFormat::V1, KeyId(7), secret, Quotas::default()).unwrap()
}

/// Returns the bytes that `encode` appends to an empty buffer.
pub fn encode_to_vec(encode: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode(&mut bytes);
    bytes
}

pub fn collect_blocks<T: Block>(blocks: Blocks<'_, T>) -> Vec<T> {
    blocks.iter().collect()
}

pub fn decode_request(pdu: &[u8]) -> Request<'_> {
    match Message::decode(pdu) {
        Ok(Message::Request(request)) => request,
        other => panic!("expected a request, got {other:?}"),
    }
}

pub fn decode_report(pdu: &[u8]) -> Report<'_> {
    match Message::decode(pdu) {
        Ok(Message::Report(report)) => report,
        other => panic!("expected a report, got {other:?}"),
    }
}

pub fn decode_amendment(pdu: &[u8]) -> Amendment<'_> {
    match Message::decode(pdu) {
        Ok(Message::Amendment(amendment)) => amendment,
        other => panic!("expected an amendment, got {other:?}"),
    }
}

/// Sets the size field of `pdu` to its actual length.
pub fn fix_size_field(mut pdu: Vec<u8>) -> Vec<u8> {
    let size = pdu.len() as u16;
    pdu[2..4].copy_from_slice(&size.to_le_bytes());
    pdu
}
