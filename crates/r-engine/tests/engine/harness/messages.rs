//! Builders for keys, PDUs and datagrams.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use r_wire::{
    Amendment, AmendmentAction, AmendmentItem, ApiKey, AuthMethod, BucketId, Credential, Details,
    Dialect, Guard, Header, KeyFormat, KeyId, NonceSequence, Options, Quotas, Report, Request,
    RequestId, Resource, ResourceResult, Sample, Tracker, TrackerId,
};

/// Returns an AES key whose ID and secret bytes are all `id`.
pub fn make_key(id: u8, quotas: Quotas) -> ApiKey {
    let key_id = KeyId(id.into());
    ApiKey::new(AuthMethod::Aes, KeyFormat::V2, key_id, [id; 32], quotas).unwrap()
}

/// Returns a request ID that is unique within the test process.
pub fn next_request_id() -> RequestId {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    RequestId(u128::from(NEXT_ID.fetch_add(1, Relaxed)).to_le_bytes())
}

/// Returns a resource block that requests one token. `window` is in the dialect's unit, which is
/// milliseconds by default.
pub fn make_resource(bucket_id: u32, limit: u32, window: u32) -> Resource {
    Resource {
        id: BucketId(u128::from(bucket_id).to_le_bytes()),
        window,
        limit,
        tokens: 1,
    }
}

pub fn with_tokens(tokens: u16, resource: Resource) -> Resource {
    Resource { tokens, ..resource }
}

pub fn make_tracker(id: u8, ttl_ms: u32, max_samples: u32, min_samples: u32) -> Tracker {
    Tracker {
        id: TrackerId([id; 16]),
        ttl_ms,
        max_samples,
        buffer_size: 0,
        min_samples,
    }
}

pub fn make_guard(tracker: Tracker, threshold_ms: u32) -> Guard {
    Guard {
        tracker,
        threshold_ms,
        latency_ms: 0,
    }
}

pub fn seal_datagram(
    key: &ApiKey,
    request_id: RequestId,
    timestamp_ms: u64,
    pdu: &[u8],
) -> Vec<u8> {
    let header = Header {
        sender: key.id().0,
        request_id,
        timestamp_ms,
        keep_port: false,
    };
    let mut datagram = Vec::new();
    Credential::new(key).seal(&header, pdu, &mut NonceSequence::random(), &mut datagram);
    datagram
}

/// Returns the PDU of a report with one sample.
pub fn encode_report(tracker: Tracker, observed_ms: u32) -> Vec<u8> {
    let sample = Sample {
        tracker,
        observed_ms,
    };
    let mut pdu = Vec::new();
    Report::encode(Dialect::B, &[sample], &mut pdu);
    pdu
}

/// Returns the PDU of an amendment to one bucket. `resource.window` must be in milliseconds.
pub fn encode_amendment(action: AmendmentAction, resource: Resource, tokens: u32) -> Vec<u8> {
    let item = AmendmentItem {
        id: resource.id,
        window_ms: resource.window.into(),
        tokens,
    };
    let mut pdu = Vec::new();
    Amendment::encode(60, action, &[item], &mut pdu);
    pdu
}

/// An owned request. It always sets the `details` option.
#[derive(Clone, Debug)]
pub struct TestRequest {
    pub id: RequestId,
    pub dialect: Dialect,
    pub dedup_ttl_ms: u32,
    pub guards: Vec<Guard>,
    pub resources: Vec<Resource>,
    pub label: Option<String>,
    pub refundable: bool,
}

impl TestRequest {
    /// Returns a request with a new ID and a dedup TTL of 60 ms.
    pub fn new(resources: &[Resource]) -> Self {
        Self {
            id: next_request_id(),
            dialect: Dialect::B,
            dedup_ttl_ms: 60,
            guards: Vec::new(),
            resources: resources.to_vec(),
            label: None,
            refundable: false,
        }
    }

    pub fn with_guard(guard: Guard, resources: &[Resource]) -> Self {
        Self {
            guards: vec![guard],
            ..Self::new(resources)
        }
    }

    pub fn new_refundable(resources: &[Resource]) -> Self {
        Self {
            refundable: true,
            ..Self::new(resources)
        }
    }

    pub fn to_pdu(&self) -> Vec<u8> {
        let options = Options {
            details: true,
            refundable: self.refundable,
            native: false,
        };
        let mut pdu = Vec::new();
        Request::encode(
            self.dialect,
            self.dedup_ttl_ms,
            &self.guards,
            &self.resources,
            self.label.as_deref().map(str::as_bytes),
            options,
            &mut pdu,
        );
        pdu
    }
}

/// An owned, decoded reply.
#[derive(Clone, Debug, PartialEq)]
pub struct TestReply {
    pub is_grant: bool,
    pub guards: Vec<Guard>,
    pub results: Vec<ResourceResult>,
}

impl TestReply {
    /// Returns the details of the first resource.
    pub fn first_details(&self) -> Details {
        self.results[0].details.unwrap()
    }
}
