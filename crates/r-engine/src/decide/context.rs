//! The inputs that every step of a decision needs.

use r_wire::{BucketBlock, Guard, Request, RequestId};

use super::lookahead::Lookahead;
use super::resource_ref::ResourceRef;
use crate::keyring::KeyEntry;
use crate::store::Store;
use crate::tenant::Tenant;
use crate::time::LocalTime;

/// A client's datagram that is being decided.
pub struct ClientContext<'a> {
    pub store: &'a Store,
    pub key: &'a KeyEntry,
    pub request_id: RequestId,
    /// What [`resolve_message`](super::resolve_message) has made of the datagram.
    pub resources: &'a [ResourceRef],
    pub lookahead: Lookahead<'a>,
    pub now: LocalTime,
}

/// One request in either encoding, its tenant, and the store that it applies to.
pub(super) struct RequestContext<'a> {
    pub store: &'a Store,
    pub tenant: &'a Tenant,
    pub request_id: RequestId,
    pub options: RequestOptions,
    /// The request's resources, in lock order.
    pub resources: &'a [ResourceRef],
}

#[derive(Clone, Copy)]
pub(super) struct RequestOptions {
    pub is_refundable: bool,
    /// Whether the reply has wait and expiry times.
    pub has_details: bool,
    /// The longest window that the encoding allows.
    pub max_window_ms: u64,
}

impl RequestOptions {
    #[inline]
    pub fn for_published(request: &Request<'_>) -> Self {
        Self {
            is_refundable: request.options.refundable,
            has_details: request.options.details,
            max_window_ms: request.dialect.max_window_ms(),
        }
    }

    #[inline]
    pub fn for_native(is_refundable: bool) -> Self {
        Self {
            is_refundable,
            has_details: true,
            max_window_ms: BucketBlock::MAX_WINDOW_MS,
        }
    }
}

impl RequestContext<'_> {
    /// Returns `guard` with its tracker's current latency, which is 0 for an unknown tracker.
    pub fn evaluate_guard(&self, guard: Guard, now: LocalTime) -> Guard {
        let latency_ms = self
            .store
            .read_latency_ms(self.tenant.index, &guard.tracker, now);
        Guard {
            latency_ms,
            ..guard
        }
    }

    /// Yields the resources of each shard, in lock order.
    #[inline]
    pub fn resources_by_shard(&self) -> impl Iterator<Item = &[ResourceRef]> {
        self.resources
            .chunk_by(|left, right| left.key.shard_index == right.key.shard_index)
    }
}
