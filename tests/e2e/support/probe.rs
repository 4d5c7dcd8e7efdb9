//! Shorthands for sending raw datagrams with a [`Probe`].

use r_harness::Probe;
use r_wire::{ApiKey, Options, Request, Resource};

/// Seals a request for `resources` under a new request ID.
pub fn seal_request(probe: &Probe, resources: &[Resource]) -> Vec<u8> {
    probe.seal(&probe.create_header(), &probe.encode_request(resources))
}

/// Sends one request for `resource`, with no retransmission, and does not wait for the reply.
pub fn send_request_once(probe: &Probe, resource: Resource) {
    probe.send(&seal_request(probe, &[resource]));
}

/// Requests `resource` and returns the bucket's used token count from the reply.
pub fn charge_resource(probe: &Probe, resource: Resource) -> u32 {
    probe.request_resources(&[resource]).decode_results()[0].used
}

/// Encodes a request PDU for `resource` that carries a metrics label.
pub fn encode_labelled_request(key: &ApiKey, resource: Resource, label: &[u8]) -> Vec<u8> {
    let mut pdu = Vec::new();
    Request::encode(
        key.format().dialect(),
        key.quotas().dedup_ttl_ms,
        &[],
        &[resource],
        Some(label),
        Options::default(),
        &mut pdu,
    );
    pdu
}
