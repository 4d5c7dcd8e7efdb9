//! Request PDUs for a [`LoadGenerator`](r_harness::LoadGenerator) whose key has format 1.

use std::time::Duration;

use r_wire::{BucketId, Dialect, Options, Request, Resource};

/// The most resources that fit in a datagram together with the options.
pub const BUCKETS_PER_REQUEST: u64 = 39;

/// The dedup TTL of a client with the default policy.
const DEDUP_TTL_MS: u32 = 60;

/// Returns a resource that charges one token to the bucket with `index`, whose limit is 10.
pub fn create_indexed_resource(index: u64, window: Duration) -> Resource {
    Resource {
        id: BucketId(u128::from(index).to_le_bytes()),
        window: window.as_millis() as u32,
        limit: 10,
        tokens: 1,
    }
}

/// Returns a request PDU with the dedup TTL and the options of a default client.
pub fn encode_request(resources: &[Resource], label: Option<&[u8]>, refundable: bool) -> Vec<u8> {
    encode_request_with_ttl(DEDUP_TTL_MS, resources, label, refundable)
}

fn encode_request_with_ttl(
    dedup_ttl_ms: u32,
    resources: &[Resource],
    label: Option<&[u8]>,
    refundable: bool,
) -> Vec<u8> {
    let options = Options {
        details: true,
        refundable,
        native: false,
    };
    let mut pdu = Vec::with_capacity(32 * (1 + resources.len()));
    Request::encode(
        Dialect::B,
        dedup_ttl_ms,
        &[],
        resources,
        label,
        options,
        &mut pdu,
    );
    pdu
}

/// Returns requests that together charge one token to each bucket with an index below
/// `bucket_count`, [`BUCKETS_PER_REQUEST`] at a time. Their dedup TTL is 0, so they have no
/// deadline.
pub fn encode_fill_requests(
    bucket_count: u64,
    window: Duration,
    refundable: bool,
) -> impl Iterator<Item = Vec<u8>> {
    (0..bucket_count)
        .step_by(BUCKETS_PER_REQUEST as usize)
        .map(move |first_index| {
            let end_index = bucket_count.min(first_index + BUCKETS_PER_REQUEST);
            let resources: Vec<_> = (first_index..end_index)
                .map(|index| create_indexed_resource(index, window))
                .collect();
            encode_request_with_ttl(0, &resources, None, refundable)
        })
}
