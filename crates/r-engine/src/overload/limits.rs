//! Combines the admit fractions that a node's workers and its older peers request.
//!
//! A client uses a younger node's reply if the oldest node's is missing or late. Two nodes that
//! admit different requests each grant a bucket's tokens to their own, and their fractions are
//! never exactly equal. So while an older peer sheds a tenant, this node admits a subset of what
//! that peer does, and counts those requests without replying to them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use r_wire::ServerId;
use serde::{Deserialize, Serialize};

use crate::admit_fraction::AdmitFraction;
use crate::tenant::{Tenant, Tenants};
use crate::time::LocalTime;

/// The number of limits that are exchanged with a peer. Beyond it only the lowest are, and each
/// node sheds the other tenants by its own fractions.
const MAX_SHARED_LIMITS: usize = 256;
/// How long a peer's limits apply: five heartbeats, because an overloaded peer responds late.
const PEER_LIMIT_TTL_US: u64 = 1_000_000;
/// How long a peer's limit suppresses replies: six polls. If that peer fails, it is also how long
/// the tenant gets no decisions.
const WITHHOLD_REPLIES_US: u64 = 150_000;
/// The share of an older peer's fraction that this node admits. The margin covers a decrease of
/// that fraction between two polls, which would make this node charge requests that get no reply.
const PEER_LIMIT_SHARE: f64 = 0.9;

/// The admit fraction of one tenant that a node sheds, as sent to its peers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdmitLimit {
    tenant: String,
    fraction: AdmitFraction,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Worker(usize),
    Peer(ServerId),
}

#[derive(Default)]
struct SourceLimits {
    fractions: Vec<(Arc<Tenant>, AdmitFraction)>,
    /// Whether the limits are hidden from peers.
    is_private: bool,
    expires_at: LocalTime,
}

/// Keeps each tenant's admit fraction at the lowest that any source requests.
///
/// The packet path reads only the tenant's fraction. A worker takes the lock once per control
/// interval, and only while the node sheds.
#[derive(Default)]
pub struct AdmitLimits {
    table: Mutex<LimitTable>,
    is_shedding: AtomicBool,
}

#[derive(Default)]
struct LimitTable {
    sources: BTreeMap<Source, SourceLimits>,
    /// The fractions in effect, ordered by tenant index.
    applied: Vec<(Arc<Tenant>, AdmitFraction)>,
    /// The previous value of `applied`, kept for its capacity.
    previous: Vec<(Arc<Tenant>, AdmitFraction)>,
    /// Called when shedding starts.
    listener: Option<Box<dyn Fn() + Send>>,
}

impl AdmitLimits {
    #[inline]
    pub fn is_shedding(&self) -> bool {
        self.is_shedding.load(Relaxed)
    }

    pub fn set_listener(&self, listener: Box<dyn Fn() + Send>) {
        self.table.lock().listener = Some(listener);
    }

    /// Replaces a worker's limits, and removes every limit that has expired.
    ///
    /// If the worker `is_flooded` with invalid datagrams, its limits are not shared. Peers may not
    /// receive that flood, and can then decide what this node sheds.
    pub fn set_worker_limits(
        &self,
        worker_index: usize,
        fractions: impl Iterator<Item = (Arc<Tenant>, AdmitFraction)>,
        is_flooded: bool,
        now: LocalTime,
        ttl_us: u64,
    ) {
        self.set_limits(
            Source::Worker(worker_index),
            fractions,
            is_flooded,
            now,
            ttl_us,
        );
    }

    /// Replaces a peer's limits. Those of unknown tenants are ignored.
    pub fn set_peer_limits(
        &self,
        peer: ServerId,
        limits: &[AdmitLimit],
        tenants: &Tenants,
        now: LocalTime,
    ) {
        let fractions = limits.iter().take(MAX_SHARED_LIMITS).filter_map(|limit| {
            let fraction = AdmitFraction::from_share(limit.fraction.to_share() * PEER_LIMIT_SHARE);
            let tenant = tenants.find_by_name(&limit.tenant)?;
            tenant.withhold_replies_until(now + WITHHOLD_REPLIES_US);
            Some((tenant.clone(), fraction))
        });
        self.set_limits(Source::Peer(peer), fractions, true, now, PEER_LIMIT_TTL_US);
    }

    /// Returns the limits of this node's own workers that peers should follow, lowest first.
    pub fn list_local_limits(&self, now: LocalTime) -> Vec<AdmitLimit> {
        let mut fractions = Vec::new();
        for limits in self.table.lock().sources.values() {
            if !limits.is_private && now < limits.expires_at {
                fractions.extend_from_slice(&limits.fractions);
            }
        }
        keep_lowest_per_tenant(&mut fractions);
        fractions.sort_by_key(|&(_, fraction)| fraction);

        fractions
            .into_iter()
            .take(MAX_SHARED_LIMITS)
            .map(|(tenant, fraction)| AdmitLimit {
                tenant: tenant.name.clone(),
                fraction,
            })
            .collect()
    }

    fn set_limits(
        &self,
        source: Source,
        fractions: impl Iterator<Item = (Arc<Tenant>, AdmitFraction)>,
        is_private: bool,
        now: LocalTime,
        ttl_us: u64,
    ) {
        let mut fractions = fractions.peekable();
        if fractions.peek().is_none() && !self.is_shedding() {
            return;
        }

        let mut table = self.table.lock();
        let limits = table.sources.entry(source).or_default();
        limits.fractions.clear();
        limits.fractions.extend(fractions);
        limits.is_private = is_private;
        limits.expires_at = now + ttl_us;

        table.sources.retain(|_, limits| now < limits.expires_at);
        table.apply_to_tenants();

        let is_shedding = !table.applied.is_empty();
        let was_shedding = self.is_shedding.swap(is_shedding, Relaxed);
        if is_shedding
            && !was_shedding
            && let Some(listener) = &table.listener
        {
            listener();
        }
    }
}

impl LimitTable {
    /// Stores each tenant's new fraction once, so that no worker reads an intermediate value.
    fn apply_to_tenants(&mut self) {
        std::mem::swap(&mut self.applied, &mut self.previous);
        for limits in self.sources.values() {
            self.applied.extend_from_slice(&limits.fractions);
        }
        keep_lowest_per_tenant(&mut self.applied);

        for (tenant, fraction) in &self.applied {
            tenant.set_admit_fraction(*fraction);
        }
        for (tenant, _) in self.previous.drain(..) {
            let position = self
                .applied
                .binary_search_by_key(&tenant.index, |(limited, _)| limited.index);
            if position.is_err() {
                tenant.set_admit_fraction(AdmitFraction::ALL);
            }
        }
    }
}

/// Orders `fractions` by tenant index, and keeps the lowest of each tenant.
fn keep_lowest_per_tenant(fractions: &mut Vec<(Arc<Tenant>, AdmitFraction)>) {
    fractions.sort_unstable_by_key(|(tenant, fraction)| (tenant.index, *fraction));
    fractions.dedup_by_key(|(tenant, _)| tenant.index);
}
