//! Tenants, and the accounting of their quota and memory usage.

use std::collections::{HashMap, HashSet};
use std::hash::Hasher;
use std::sync::Arc;
use std::sync::atomic::{
    AtomicBool, AtomicI64, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed,
};

use parking_lot::RwLock;
use r_wire::{Quotas, RequestId};
use siphasher::sip::SipHasher13;

use crate::admit_fraction::AdmitFraction;
use crate::allowance::{Allowance, SharedPool};
use crate::bucket::{ENTRIES_AT_MEMORY_LIMIT, PackedWindowEntry};
use crate::hash::hash_id;
use crate::settings::MIN_DUPLICATE_MARGIN_MS;
use crate::time::LocalTime;
use crate::top::TenantTop;
use crate::usage::Usage;

/// A table entry stores its tenant index in 16 bits.
pub const MAX_TENANTS: usize = 1 << 16;
/// A snapshot stores the length of a tenant name in one byte.
pub const MAX_NAME_BYTES: usize = 255;
/// The cap on a tenant's records, and separately on its reset markers.
pub const MAX_RECORDS: u32 = 1 << 20;
/// The cap on a tenant's label quota. Each label is a metric series.
pub const MAX_LABELS: usize = 4096;
const MAX_LABEL_BYTES: usize = 255;
/// The memory that each copy of a label uses in addition to its text.
const LABEL_OVERHEAD_BYTES: usize = 80;
/// The memory accounted to every bucket: 43 bytes for its table entry and its share of the empty
/// slots, plus the window entries that it may still add at the memory limit.
const BUCKET_BYTES: u64 = 43 + (ENTRIES_AT_MEMORY_LIMIT * size_of::<PackedWindowEntry>()) as u64;

/// The owner of a set of buckets and trackers. A tenant outlives its keys, so removing a key and
/// adding it again loses no state.
pub struct Tenant {
    /// The tenant's index in [`Tenants`]. It is local to this process.
    pub index: u16,
    pub name: String,
    pub buckets: Gauge,
    /// This and the next three are the totals of the same fields of [`Usage`].
    pub records: Gauge,
    pub finished_records: Gauge,
    pub leases: Gauge,
    pub reset_markers: Gauge,
    /// The number of reservations that were evicted or not stored, and so cannot be amended.
    pub forgotten_reservations: Gauge,
    max_records: AtomicU64,
    pub trackers: Gauge,
    /// Memory beyond [`BUCKET_BYTES`] per bucket, including that of trackers.
    pub extra_bytes: Gauge,
    /// Memory used by labels. They are never freed, so they have a separate budget.
    pub label_bytes: Gauge,
    pub state_allowance: Allowance,
    pub label_allowance: Allowance,
    pub top: TenantTop,
    has_key: AtomicBool,
    duplicate_margin_ms: AtomicU32,
    admit_fraction: AtomicU16,
    withholds_replies_until_us: AtomicU64,
    /// Keyed by the tenant's name alone, so that all nodes compute the same fingerprints.
    fingerprint_hasher: SipHasher13,
    labels: RwLock<HashSet<Box<[u8]>>>,
}

impl Tenant {
    fn new(index: u16, name: &str, tenants: &Tenants) -> Self {
        let salt = SipHasher13::new().hash(name.as_bytes());
        Self {
            index,
            name: name.to_owned(),
            buckets: Gauge::default(),
            records: Gauge::default(),
            finished_records: Gauge::default(),
            leases: Gauge::default(),
            reset_markers: Gauge::default(),
            forgotten_reservations: Gauge::default(),
            max_records: AtomicU64::new(MAX_RECORDS.into()),
            trackers: Gauge::default(),
            extra_bytes: Gauge::default(),
            label_bytes: Gauge::default(),
            state_allowance: Allowance::new(tenants.state_pool.clone()),
            label_allowance: Allowance::new(tenants.label_pool.clone()),
            top: TenantTop::new(tenants.top_pool.clone()),
            has_key: AtomicBool::new(false),
            duplicate_margin_ms: AtomicU32::new(MIN_DUPLICATE_MARGIN_MS),
            admit_fraction: AtomicU16::new(AdmitFraction::ALL.0),
            withholds_replies_until_us: AtomicU64::new(0),
            fingerprint_hasher: SipHasher13::new_with_keys(salt, 0),
            labels: RwLock::default(),
        }
    }

    /// Returns the request's fingerprint: a 64-bit hash of its ID that is the same on every node.
    #[inline]
    pub fn compute_fingerprint(&self, request_id: RequestId) -> u64 {
        hash_id(&self.fingerprint_hasher, request_id.0).finish()
    }

    /// Adds `usage` to the tenant's, if the quotas and the memory limit allow its buckets, leases
    /// and reset markers. Returns whether it was added.
    #[inline]
    pub fn try_acquire_quota(&self, usage: Usage, quotas: &Quotas) -> bool {
        let needs_memory = usage.buckets != 0 || usage.leases != 0 || usage.reset_markers != 0;
        if (needs_memory && self.is_at_memory_limit())
            || !self.buckets.try_add(usage.buckets, quotas.buckets)
        {
            return false;
        }

        let max_markers = quotas.buckets.min(MAX_RECORDS);
        if !self
            .reset_markers
            .try_add(usage.reset_markers.into(), max_markers)
        {
            self.buckets.add(-usage.buckets);
            return false;
        }
        self.records.add(usage.records.into());
        self.leases.add(usage.leases.into());
        true
    }

    /// Returns the number of records above which the sweep evicts the oldest.
    pub fn max_records(&self) -> u64 {
        self.max_records.load(Relaxed)
    }

    pub fn set_max_records(&self, count: u64) {
        self.max_records
            .store(count.min(MAX_RECORDS.into()), Relaxed);
    }

    /// Returns whether a client's request may add a record. It may not at the memory limit, or if
    /// records arrive faster than the sweep evicts them. The request then succeeds without one.
    #[inline]
    pub fn may_add_record(&self) -> bool {
        !self.is_at_memory_limit() && self.records.get() < 2 * self.max_records()
    }

    /// Like [`may_add_record`](Self::may_add_record), and counts a forgotten reservation if not.
    #[inline]
    pub fn admit_reservation(&self) -> bool {
        let is_admitted = self.may_add_record();
        self.forgotten_reservations.add((!is_admitted).into());
        is_admitted
    }

    /// Adds `change` to the tenant's usage without checking any quota. If that exhausts the memory
    /// available to the tenant, it is at the memory limit from now on.
    #[inline]
    pub fn add_usage(&self, change: Usage) {
        self.buckets.add(change.buckets);
        self.records.add(change.records.into());
        self.finished_records.add(change.finished_records.into());
        self.leases.add(change.leases.into());
        self.reset_markers.add(change.reset_markers.into());
        self.extra_bytes.add(change.extra_bytes);
        self.state_allowance.record_usage(self.memory_bytes());
    }

    /// Returns the memory accounted to the tenant's buckets, reservations and trackers.
    pub fn memory_bytes(&self) -> u64 {
        self.buckets.get() * BUCKET_BYTES + self.extra_bytes.get()
    }

    /// Returns whether the tenant has used all the memory available to it.
    #[inline]
    pub fn is_at_memory_limit(&self) -> bool {
        self.state_allowance.is_exhausted()
    }

    /// Returns whether the tenant has used three quarters of the memory available to it.
    pub fn is_near_memory_limit(&self) -> bool {
        self.memory_bytes() >= self.state_allowance.get_available_bytes() / 4 * 3
    }

    /// Returns how much later than a request's timestamp that of a duplicate may be.
    #[inline]
    pub fn duplicate_margin_ms(&self) -> u32 {
        self.duplicate_margin_ms.load(Relaxed)
    }

    /// Records the quotas of the tenant's keys, or `None` if it has no key.
    pub fn set_key_quotas(&self, quotas: Option<&Quotas>) {
        self.has_key.store(quotas.is_some(), Relaxed);
        if let Some(quotas) = quotas {
            let dedup_ttl_ms = quotas.dedup_ttl_ms.max(MIN_DUPLICATE_MARGIN_MS);
            self.duplicate_margin_ms.store(dedup_ttl_ms, Relaxed);
        }
    }

    #[inline]
    pub fn admit_fraction(&self) -> AdmitFraction {
        AdmitFraction(self.admit_fraction.load(Relaxed))
    }

    pub fn set_admit_fraction(&self, fraction: AdmitFraction) {
        self.admit_fraction.store(fraction.0, Relaxed);
    }

    /// Returns whether an older node sheds this tenant, and so is the only one that replies to its
    /// requests.
    #[inline]
    pub fn withholds_replies(&self, now: LocalTime) -> bool {
        now.as_micros() < self.withholds_replies_until_us.load(Relaxed)
    }

    pub fn withhold_replies_until(&self, time: LocalTime) {
        self.withholds_replies_until_us
            .store(time.as_micros(), Relaxed);
    }

    pub fn has_key(&self) -> bool {
        self.has_key.load(Relaxed)
    }

    pub fn label_count(&self) -> u64 {
        self.labels.read().len() as u64
    }

    /// Adds `label` to the tenant's labels if the limits allow it, and returns whether it is among
    /// them. A new label is accounted with one copy for the tenant and one for each worker.
    pub fn admit_label(&self, label: &[u8], quotas: &Quotas, worker_count: usize) -> bool {
        let max_labels = (quotas.labels as usize).min(MAX_LABELS);

        let labels = self.labels.read();
        if labels.len() >= max_labels
            || label.len() > MAX_LABEL_BYTES
            || self.label_allowance.is_exhausted()
        {
            return labels.contains(label);
        }
        drop(labels);

        let mut labels = self.labels.write();
        if labels.len() < max_labels && labels.insert(label.into()) {
            let bytes = (label.len() + LABEL_OVERHEAD_BYTES) * (worker_count + 1);
            self.label_bytes.add(bytes as i64);
            self.label_allowance.record_usage(self.label_bytes.get());
        }
        labels.contains(label)
    }
}

/// Every tenant that this process has seen in a key or an import. Tenants are never removed.
#[derive(Default)]
pub struct Tenants {
    by_index: Vec<Arc<Tenant>>,
    indexes_by_name: HashMap<String, u16>,
    pub state_pool: Arc<SharedPool>,
    pub label_pool: Arc<SharedPool>,
    pub top_pool: Arc<SharedPool>,
}

impl Tenants {
    pub fn as_slice(&self) -> &[Arc<Tenant>] {
        &self.by_index
    }

    pub fn get(&self, index: u16) -> &Arc<Tenant> {
        &self.by_index[usize::from(index)]
    }

    pub fn find_by_name(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.indexes_by_name.get(name).map(|&index| self.get(index))
    }

    /// Returns the tenant called `name`, adding it if necessary. Returns `None` if that would
    /// exceed [`MAX_TENANTS`].
    pub fn get_or_insert(&mut self, name: &str) -> Option<Arc<Tenant>> {
        if let Some(&index) = self.indexes_by_name.get(name) {
            return Some(self.get(index).clone());
        }

        let index = u16::try_from(self.by_index.len()).ok()?;
        let tenant = Arc::new(Tenant::new(index, name, self));
        self.indexes_by_name.insert(name.to_owned(), index);
        self.by_index.push(tenant.clone());
        Some(tenant)
    }
}

/// An atomic usage counter that all workers update.
#[derive(Default)]
pub struct Gauge(AtomicI64);

impl Gauge {
    /// Returns the value, or 0 if it is negative. Workers commit their usage after they unlock a
    /// shard, so a decrement can briefly precede its increment.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed).try_into().unwrap_or(0)
    }

    #[inline]
    pub fn add(&self, amount: i64) {
        if amount != 0 {
            self.0.fetch_add(amount, Relaxed);
        }
    }

    /// Adds `amount` unless the sum would exceed `quota`. Returns whether it succeeded, which an
    /// `amount` of 0 always does.
    #[inline]
    pub fn try_add(&self, amount: i64, quota: u32) -> bool {
        amount == 0
            || self
                .0
                .try_update(Relaxed, Relaxed, |value| {
                    Some(value + amount).filter(|&sum| sum <= i64::from(quota))
                })
                .is_ok()
    }
}
