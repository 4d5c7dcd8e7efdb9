//! A request's blocks in either encoding, resolved to store keys and sorted into lock order.

use r_wire::{BucketBlocks, BucketKind, Message, NativeRequest, Request};

use crate::store::{Store, StoreKey};
use crate::tenant::Tenant;

/// One block of a request, and the key of its bucket.
#[derive(Clone, Copy)]
pub struct ResourceRef {
    pub key: StoreKey,
    /// The request's index in its datagram.
    pub(super) request_index: u8,
    /// The block's index in the request, which is also the index of its result in the reply.
    pub(super) block_index: u8,
    pub(super) kind: BucketKind,
    pub(super) has_lockout: bool,
    pub(super) window_ms: u64,
    pub(super) limit: u64,
    pub(super) tokens: u64,
}

/// Appends the resources of each request in `message` to `out`, in the order of the requests.
#[inline]
pub fn resolve_message(
    store: &Store,
    tenant: &Tenant,
    message: &Message<'_>,
    out: &mut Vec<ResourceRef>,
) {
    match message {
        Message::Request(request) => resolve_resources(store, tenant, request, out),
        Message::Native(batch) => {
            for (section, index) in batch.iter_sections().zip(0..=u8::MAX) {
                if let Some((_, blocks)) = NativeRequest::decode_lazily(section).get_blocks() {
                    resolve_blocks(store, tenant, index, blocks, out);
                }
            }
        }
        Message::Report(_) | Message::Amendment(_) => {}
    }
}

/// Appends the resources of `request` to `out`, in [lock order](sort_resources).
#[inline]
pub(super) fn resolve_resources(
    store: &Store,
    tenant: &Tenant,
    request: &Request<'_>,
    out: &mut Vec<ResourceRef>,
) {
    let start = out.len();
    for (resource, block_index) in request.resources.iter().zip(0..=u8::MAX) {
        out.push(ResourceRef {
            key: store.make_key(tenant.index, resource.id.0),
            request_index: 0,
            block_index,
            kind: BucketKind::Sliding,
            has_lockout: false,
            window_ms: u64::from(resource.window) * request.dialect.window_unit_ms(),
            limit: resource.limit.into(),
            tokens: resource.tokens.into(),
        });
    }
    sort_resources(&mut out[start..]);
}

/// Appends the resources of a native request to `out`, in [lock order](sort_resources). Appends
/// nothing if a block is invalid.
#[inline(always)]
pub(super) fn resolve_blocks(
    store: &Store,
    tenant: &Tenant,
    request_index: u8,
    blocks: BucketBlocks<'_>,
    out: &mut Vec<ResourceRef>,
) {
    let start = out.len();
    let mut decoder = blocks.iter();
    for block_index in 0..blocks.len() {
        let Some(block) = decoder.next() else {
            return out.truncate(start);
        };
        out.push(ResourceRef {
            key: store.make_key(tenant.index, block.id.0),
            request_index,
            block_index: block_index as u8,
            kind: block.kind,
            has_lockout: block.lockout.is_some(),
            window_ms: block.window_ms,
            limit: block.limit,
            tokens: block.tokens,
        });
    }
    sort_resources(&mut out[start..]);
}

/// Decodes the `section` at `request_index`, and removes its resources from the front of
/// `resources`. [`resolve_message`] has decoded the blocks, so they are not read again.
#[inline(always)]
pub(super) fn take_request<'s, 'r>(
    section: &'s [u8],
    request_index: u8,
    resources: &mut &'r [ResourceRef],
) -> (NativeRequest<'s>, &'r [ResourceRef]) {
    let request = NativeRequest::decode_lazily(section);
    let block_count = request.get_blocks().map_or(0, |(_, blocks)| blocks.len());
    let is_resolved = resources
        .first()
        .is_some_and(|resource| resource.request_index == request_index);
    if is_resolved || block_count == 0 {
        (
            request,
            resources.split_off(..block_count).unwrap_or_default(),
        )
    } else {
        (NativeRequest::Unsupported, &[])
    }
}

/// Sorts by key. That is the lock order of the shards, and it makes the blocks that refer to the
/// same bucket adjacent.
#[inline]
fn sort_resources(resources: &mut [ResourceRef]) {
    resources.sort_unstable_by_key(|resource| resource.key);
}
