//! Applying the operations of a log. No limit or quota applies, because a client has already
//! received each grant.

use r_wire::{BucketBlocks, Message, NativeBatch, NativeRequest, Request, RequestId};

use super::charge::group_by_bucket;
use super::context::{RequestContext, RequestOptions};
use super::record::apply_record_block;
use super::resource_ref::{ResourceRef, resolve_blocks, resolve_resources};
use crate::amendment::apply_amendment_block;
use crate::bucket::Bucket;
use crate::origin::Origin;
use crate::store::{BucketScratch, Store, StoreKey};
use crate::tenant::Tenant;
use crate::time::LocalTime;

/// Charges a published request that a peer or an earlier process granted. `resources` is working
/// memory.
pub fn apply_past_request(
    store: &Store,
    tenant: &Tenant,
    request_id: RequestId,
    request: &Request<'_>,
    origin: Origin<'_>,
    resources: &mut Vec<ResourceRef>,
    now: LocalTime,
) {
    resources.clear();
    resolve_resources(store, tenant, request, resources);
    let context = RequestContext {
        store,
        tenant,
        request_id,
        options: RequestOptions::for_published(request),
        resources,
    };
    apply_past_grant(&context, origin, now);
}

/// Applies each request of a logged native PDU, in which every check was granted.
pub fn apply_past_batch(
    store: &Store,
    tenant: &Tenant,
    datagram_id: RequestId,
    batch: &NativeBatch<'_>,
    origin: Origin<'_>,
    resources: &mut Vec<ResourceRef>,
    now: LocalTime,
) {
    for (request, index) in batch.iter_requests().zip(0..=u8::MAX) {
        let request_id = datagram_id.with_index(index);
        match request {
            NativeRequest::Check(check) => {
                resources.clear();
                resolve_blocks(store, tenant, index, check.blocks, resources);
                let context = RequestContext {
                    store,
                    tenant,
                    request_id,
                    options: RequestOptions::for_native(check.is_refundable),
                    resources,
                };
                apply_past_grant(&context, origin, now);
            }
            NativeRequest::Record(record) => {
                let header = &record.header;
                for block in record.blocks.iter() {
                    apply_record_block(store, tenant, request_id, header, &block, origin, now);
                }
            }
            NativeRequest::Amend(amend) => {
                let action = amend.action;
                for block in amend.blocks.iter() {
                    apply_amendment_block(store, tenant, request_id, action, &block, origin, now);
                }
            }
            NativeRequest::Unsupported => {}
        }
    }
}

/// Returns the key of each bucket that [`charge_past_grants`] would charge for `message`.
pub fn list_past_grant_keys(
    store: &Store,
    tenant: &Tenant,
    message: &Message<'_>,
) -> Vec<StoreKey> {
    let mut keys = Vec::new();
    visit_grants(store, tenant, RequestId([0; 16]), message, |context| {
        keys.extend(context.resources.iter().map(|block| block.key));
    });
    keys
}

/// Charges `bucket`, which is not in the store, with what a logged `message` charged to the bucket
/// for `key` at `granted_at`.
#[expect(clippy::too_many_arguments)]
pub fn charge_past_grants(
    store: &Store,
    tenant: &Tenant,
    datagram_id: RequestId,
    message: &Message<'_>,
    bucket: &mut Bucket,
    key: &StoreKey,
    granted_at: LocalTime,
    now: LocalTime,
) {
    visit_grants(store, tenant, datagram_id, message, |context| {
        let mut charges = group_by_bucket(context, context.resources);
        if let Some(charge) = charges.find(|charge| charge.key() == key) {
            charge.apply_past_grant(bucket, granted_at, now);
        }
    });
}

/// Calls `visit` with each grant of a logged `message`, and each record without an ID.
fn visit_grants(
    store: &Store,
    tenant: &Tenant,
    datagram_id: RequestId,
    message: &Message<'_>,
    mut visit: impl FnMut(&RequestContext<'_>),
) {
    let mut visit_resources = |request_id, options, resources: &[ResourceRef]| {
        visit(&RequestContext {
            store,
            tenant,
            request_id,
            options,
            resources,
        });
    };

    let mut resources = Vec::new();
    match message {
        Message::Request(request) => {
            resolve_resources(store, tenant, request, &mut resources);
            let options = RequestOptions::for_published(request);
            visit_resources(datagram_id, options, &resources);
        }
        Message::Native(batch) => {
            for (request, index) in batch.iter_requests().zip(0..=u8::MAX) {
                if let Some((blocks, is_refundable)) = get_granted_blocks(request) {
                    resources.clear();
                    resolve_blocks(store, tenant, index, blocks, &mut resources);
                    let options = RequestOptions::for_native(is_refundable);
                    visit_resources(datagram_id.with_index(index), options, &resources);
                }
            }
        }
        _ => {}
    }
}

/// Returns the blocks that `request` charged, and whether they are refundable.
fn get_granted_blocks(request: NativeRequest<'_>) -> Option<(BucketBlocks<'_>, bool)> {
    match request {
        NativeRequest::Check(check) => Some((check.blocks, check.is_refundable)),
        NativeRequest::Record(record) if record.header.id.is_none() => Some((record.blocks, false)),
        _ => None,
    }
}

fn apply_past_grant(context: &RequestContext<'_>, origin: Origin<'_>, now: LocalTime) {
    let granted_at = origin.effective_time(now);
    let mut scratch = BucketScratch::default();
    let charges = group_by_bucket(context, context.resources);
    for charge in charges.filter(|charge| charge.changes_bucket()) {
        let key = charge.key();
        let mut shard = context.store.lock_shard(key.shard_index);
        shard.buckets.update(key, now, &mut scratch, |bucket| {
            if let Origin::Replay { .. } = origin {
                // Any reset in the bucket preceded the grant, whatever its cutoff.
                charge.replay_grant(bucket, granted_at, now);
            } else {
                charge.apply_past_grant(bucket, granted_at, now);
            }
        });
    }
    scratch.commit_usage(context.tenant);
}
