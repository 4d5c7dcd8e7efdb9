//! The state that all of a node's workers share, and its maintenance.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard, RwLock};
use r_wire::ServerId;
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use crate::dedup::{ClockEpochs, DedupCache};
use crate::deferred::DeferredRequests;
use crate::divergence::SyncState;
use crate::keyring::{Keyring, KeyringError, TenantKey};
use crate::memory::MemoryBudget;
use crate::operation_log::{History, LogWriter, OperationBuffer, OperationLog};
use crate::outcome::Outcome;
use crate::overload::{AdmitLimit, AdmitLimits};
use crate::retention::EvictionPlan;
use crate::settings::{MIN_DUPLICATE_MARGIN_MS, Settings, compute_max_operation_age_us};
use crate::stats::{EngineStats, TenantStats, WorkerStats};
use crate::store::Store;
use crate::tenant::Tenants;
use crate::time::{LocalTime, Now};
use crate::transfer_memory::{TransferMemory, TransferStats};

/// Every shard is swept once per period.
const SWEEP_PERIOD_US: u64 = 1_000_000;
/// The shard count must fit in a `u16`.
const MAX_STORE_SHARDS: usize = 1 << 15;
/// Each dedup shard appends entries to a memory page of its own. With 256 shards, those pages no
/// longer fit in the TLB.
const MAX_DEDUP_SHARDS: usize = 64;
/// The sweep makes the memory that tenants have released available again once per this many shards:
/// 16 times a second with the default shard count.
const SHARDS_PER_MEMORY_CHECK: usize = 64;

/// The state that one worker writes and other threads occasionally read.
///
/// A worker holds this state's lock while it decides a group of datagrams, so a thread that holds
/// every worker's lock sees no partially applied request. The alignment prevents false sharing.
#[repr(align(128))]
pub struct WorkerState {
    pub stats: WorkerStats,
    /// `None` if the engine has neither peers nor an archive.
    pub log_writer: Option<LogWriter>,
}

/// The state of one node.
///
/// The lock order is: the history, the spare buffers, worker states, one dedup shard, one tenant's
/// heavy hitters, and then store shards by ascending index.
pub struct Engine {
    pub(crate) server_id: ServerId,
    pub(crate) store: Store,
    pub(crate) dedup: DedupCache,
    pub(crate) epochs: ClockEpochs,
    pub(crate) log: OperationLog,
    pub(crate) history: Mutex<History>,
    /// No other lock is acquired while this one is held.
    pub(crate) sync_state: Mutex<SyncState>,
    /// Incremented whenever an import adds dedup entries for operations that the log may lack.
    pub(crate) fingerprint_imports: AtomicU64,
    pub(crate) transfer_memory: TransferMemory,
    /// One per worker, followed by one for the operations imported from peers.
    pub(crate) worker_states: Box<[Mutex<WorkerState>]>,
    pub(crate) tenants: RwLock<Tenants>,
    pub(crate) keyring: RwLock<Arc<Keyring>>,
    pub(crate) clock_tolerance_ms: u64,
    pub(crate) last_timestamp_skew_ms: AtomicI64,
    pub(crate) admit_limits: AdmitLimits,
    pub(crate) deferred_requests: DeferredRequests,
    budget: MemoryBudget,
    /// One per worker state. Sealing swaps them with the workers' buffers, and copies them once the
    /// workers run again.
    spare_buffers: Mutex<Box<[OperationBuffer]>>,
    has_peers: bool,
    sweep_progress: Mutex<SweepProgress>,
    started_at: OnceLock<LocalTime>,
}

#[derive(Default)]
struct SweepProgress {
    /// Counted from [`LocalTime::ZERO`]. Step `n` sweeps shard `n % shard_count`.
    next_step: u64,
    /// The plans for the current pass, which starts at shard 0.
    eviction_plans: Vec<EvictionPlan>,
}

impl Engine {
    /// Creates an engine with no keys and no state.
    pub fn new(settings: Settings) -> Self {
        let worker_count = settings.worker_count;
        let shard_count = settings
            .shard_count
            .min(MAX_STORE_SHARDS)
            .next_power_of_two();
        let clock_tolerance_ms = settings
            .clock_tolerance
            .min(Settings::MAX_CLOCK_TOLERANCE)
            .as_millis() as u64;
        let hasher = SipHasher13::new_with_key(&settings.seed.to_le_bytes());
        let budget = MemoryBudget::new(settings.max_memory_bytes, worker_count);

        let dedup = DedupCache::new(
            shard_count.min(MAX_DEDUP_SHARDS),
            settings.max_dedup_entries.min(budget.dedup_entries),
            worker_count,
            budget.reply_bytes,
            hasher.hash(b"replay"),
        );
        // A dedup entry lives for the clock tolerance plus a whole TTL. The other half of that TTL
        // is the margin for duplicates with later timestamps.
        let epochs = ClockEpochs::new(clock_tolerance_ms + u64::from(MIN_DUPLICATE_MARGIN_MS) / 2);
        let has_log = settings.has_peers || settings.has_archive;
        let create_writer = || {
            LogWriter::new(
                settings.has_peers,
                clock_tolerance_ms,
                budget.log_buffer_bytes,
            )
        };
        let worker_states = (0..=worker_count)
            .map(|_| WorkerState {
                stats: WorkerStats::new(worker_count),
                log_writer: has_log.then(create_writer),
            })
            .map(Mutex::new)
            .collect();

        let spare_buffers = (0..=worker_count).map(|_| OperationBuffer::default());
        let max_skew_us = 2 * compute_max_operation_age_us(clock_tolerance_ms);

        Self {
            server_id: settings.server_id,
            store: Store::new(shard_count, hasher),
            dedup,
            epochs,
            log: OperationLog::new(&settings, budget.log_cache_bytes, max_skew_us),
            history: Mutex::default(),
            sync_state: Mutex::default(),
            spare_buffers: Mutex::new(spare_buffers.collect()),
            fingerprint_imports: AtomicU64::new(0),
            transfer_memory: TransferMemory::new(&budget),
            worker_states,
            tenants: RwLock::default(),
            keyring: RwLock::default(),
            last_timestamp_skew_ms: AtomicI64::new(0),
            admit_limits: AdmitLimits::default(),
            deferred_requests: DeferredRequests::default(),
            clock_tolerance_ms,
            budget,
            has_peers: settings.has_peers,
            sweep_progress: Mutex::default(),
            started_at: OnceLock::new(),
        }
    }

    /// Replaces the accepted keys, starting with each worker's next batch. Buckets, trackers and
    /// statistics are kept.
    ///
    /// # Errors
    ///
    /// Returns the first invalid entry of `keys`. The previous keys then stay in effect.
    pub fn set_keys(&self, keys: &[TenantKey]) -> Result<(), KeyringError> {
        let mut tenants = self.tenants.write();
        let keyring = Keyring::new(keys, &mut tenants)?;

        for tenant in tenants.as_slice() {
            tenant.set_key_quotas(None);
        }
        for key in keyring.iter() {
            key.tenant.set_key_quotas(Some(&key.quotas));
        }
        self.budget.enforce_limits(&tenants);
        drop(tenants);

        *self.keyring.write() = Arc::new(keyring);
        Ok(())
    }

    /// Removes expired state from every shard that is due for a sweep.
    ///
    /// Each shard is due once a second, so frequent calls each do a small part of the work. Token
    /// counts are correct without sweeps, but quota usage and memory are released only by them.
    pub fn sweep(&self, now: Now) {
        while self.sweep_next_shard(now) {}
    }

    /// Performs one step of [`sweep`](Self::sweep). Returns `false` if no shard was due.
    pub fn sweep_next_shard(&self, now: Now) -> bool {
        let now = now.monotonic;
        let shard_count = self.store.shard_count();
        self.get_start_time(now);

        let SweepProgress {
            next_step: step,
            eviction_plans,
        } = &mut *self.sweep_progress.lock();
        let last_due_step = now.as_micros() / (SWEEP_PERIOD_US / shard_count as u64);
        if *step > last_due_step {
            return false;
        }
        // After a long gap, skip ahead so that each shard is swept only once.
        *step = (*step).max(last_due_step + 1 - shard_count as u64);
        let index = *step as usize % shard_count;
        *step += 1;

        let horizon = self.get_record_horizon(now);
        let tenants = self.tenants.read();
        if index == 0 {
            *eviction_plans = plan_evictions(&tenants, horizon, now);
            for tenant in tenants.as_slice() {
                tenant.top.sweep(now);
            }
        }
        self.store
            .lock_shard(index as u16)
            .sweep(now, horizon, eviction_plans, &tenants);
        if index.is_multiple_of(SHARDS_PER_MEMORY_CHECK) {
            self.budget.enforce_limits(&tenants);
        }
        drop(tenants);

        let steps_per_dedup_shard = shard_count / self.dedup.shard_count();
        if index.is_multiple_of(steps_per_dedup_shard) {
            self.dedup.sweep_shard(index / steps_per_dedup_shard, now);
        }
        if index == 0 {
            self.seal_log(now);
            // An import may hold the lock while it reads from a slow disk.
            if let Some(mut history) = self.history.try_lock() {
                history.sweep(now);
            }
        }
        true
    }

    /// Sweeps every shard at once if a tenant is far above its cap on records. A replay of the log
    /// needs this, because no quota applies to it and the periodic sweep has not started.
    pub(crate) fn evict_excess_records(&self, now: LocalTime) {
        let horizon = self.get_record_horizon(now);
        let tenants = self.tenants.read();
        let mut plans = plan_evictions(&tenants, horizon, now);
        plans.retain(EvictionPlan::is_urgent);
        if !plans.is_empty() {
            for index in 0..self.store.shard_count() {
                let mut shard = self.store.lock_shard(index as u16);
                shard.sweep(now, horizon, &plans, &tenants);
            }
        }
    }

    /// Returns the `now` of the first call, which the first sweep makes.
    pub(crate) fn get_start_time(&self, now: LocalTime) -> LocalTime {
        *self.started_at.get_or_init(|| now)
    }

    /// Returns the memory that all tenants' tables of heavy hitters use.
    pub fn top_memory_bytes(&self) -> u64 {
        let tenants = self.tenants.read();
        tenants
            .as_slice()
            .iter()
            .map(|tenant| tenant.top.memory_bytes())
            .sum()
    }

    /// Returns the time before which no peer lacks an amendment.
    fn get_record_horizon(&self, now: LocalTime) -> LocalTime {
        if self.has_peers {
            self.log.get_checkpoint().repair_horizon
        } else {
            now
        }
    }

    /// Returns the maximum difference between a datagram's timestamp and this node's wall clock.
    pub fn clock_tolerance_ms(&self) -> u64 {
        self.clock_tolerance_ms
    }

    /// Returns the share of the memory limit for one worker's receive and send batches.
    pub fn io_bytes_per_worker(&self) -> usize {
        self.budget.worker_io_bytes
    }

    /// Returns the share of the memory limit for buckets, reservations and trackers.
    pub fn max_state_bytes(&self) -> u64 {
        self.budget.state_bytes
    }

    /// Returns the memory that transfers with peers use, and how often they reached their limits.
    pub fn get_transfer_stats(&self) -> TransferStats {
        self.transfer_memory.get_stats()
    }

    /// Returns the timestamp minus this node's wall clock, for the last authentic datagram that was
    /// dropped for its timestamp.
    pub fn last_timestamp_skew_ms(&self) -> i64 {
        self.last_timestamp_skew_ms.load(Relaxed)
    }

    /// Returns whether any tenant's admit fraction is below 1.
    pub fn is_shedding(&self) -> bool {
        self.admit_limits.is_shedding()
    }

    /// Calls `listener` whenever [`is_shedding`](Self::is_shedding) becomes true, instead of any
    /// earlier listener. It runs under a lock, often on a worker, and must not call the engine.
    pub fn set_shedding_listener(&self, listener: impl Fn() + Send + 'static) {
        self.admit_limits.set_listener(Box::new(listener));
    }

    /// Returns the limits that this node's own overload requires, for its peers to follow.
    pub fn list_admit_limits(&self, now: LocalTime) -> Vec<AdmitLimit> {
        self.admit_limits.list_local_limits(now)
    }

    /// Replaces the limits of `peer`, which this node follows for a second if `peer` is older.
    pub fn follow_admit_limits(&self, peer: ServerId, limits: &[AdmitLimit], now: LocalTime) {
        if peer < self.server_id {
            self.admit_limits
                .set_peer_limits(peer, limits, &self.tenants.read(), now);
        }
    }

    /// Returns the number of datagrams with `outcome`. It is much cheaper than
    /// [`collect_stats`](Self::collect_stats).
    pub fn count_datagrams(&self, outcome: Outcome) -> u64 {
        self.worker_states
            .iter()
            .map(|state| state.lock().stats.datagram_count(outcome))
            .sum()
    }

    /// Sums the counters of all workers and reads each tenant's current usage.
    pub fn collect_stats(&self) -> EngineStats {
        let worker_stats: Vec<_> = self
            .worker_states
            .iter()
            .map(|state| state.lock().stats.clone())
            .collect();
        let keyring = self.keyring.read().clone();

        let mut stats = EngineStats {
            dedup_entries: self.dedup.len(),
            max_memory_bytes: self.budget.state_bytes,
            ..EngineStats::default()
        };
        for tenant in self.tenants.read().as_slice() {
            let tenant_stats = TenantStats::from_tenant(tenant);
            stats.memory_bytes += tenant_stats.memory_bytes;
            stats.tenants.push(tenant_stats);
        }
        for key in keyring.iter() {
            let tenant_stats = &mut stats.tenants[usize::from(key.tenant.index)];
            tenant_stats.quotas = Some(key.quotas);
            tenant_stats.grants_all = key.grants_all;
            tenant_stats.key_ids.insert(key.id);
        }
        for worker in worker_stats {
            worker.add_to(&mut stats);
        }
        stats
    }

    /// Returns the worker state whose buffer has the operations imported from peers.
    pub(crate) fn get_import_worker_state(&self) -> &Mutex<WorkerState> {
        &self.worker_states[self.worker_count()]
    }

    /// Unlocks `state`, and then seals a block if its buffer is full.
    #[inline]
    pub(crate) fn unlock_worker_state(&self, state: MutexGuard<'_, WorkerState>, now: LocalTime) {
        let is_full = state
            .log_writer
            .as_ref()
            .is_some_and(LogWriter::is_buffer_full);
        // With a normal unlock, a busy worker could relock before a waiting thread wakes up.
        MutexGuard::unlock_fair(state);
        if is_full {
            self.seal_log(now);
        }
    }

    /// Moves every operation so far to a block, and returns the number of the next block.
    #[cold]
    pub(crate) fn seal_log(&self, now: LocalTime) -> u64 {
        self.seal_log_after(now, || ())
    }

    /// Like [`seal_log`](Self::seal_log), but first calls `read_state` while no worker is deciding.
    /// The state that it sees includes exactly the operations before the returned block.
    pub(crate) fn seal_log_after(&self, now: LocalTime, read_state: impl FnOnce()) -> u64 {
        let mut spare_buffers = self.spare_buffers.lock();
        let mut states: SmallVec<_, 32> = self.worker_states.iter().map(Mutex::lock).collect();
        for (state, spare) in states.iter_mut().zip(spare_buffers.iter_mut()) {
            if let Some(writer) = &mut state.log_writer {
                std::mem::swap(&mut writer.buffer, spare);
            }
        }
        read_state();
        states.into_iter().for_each(MutexGuard::unlock_fair);

        let client_buffers = spare_buffers[..self.worker_count()].iter();
        if let Some(time) = client_buffers
            .filter_map(OperationBuffer::get_last_logged_at)
            .max()
        {
            self.sync_state.lock().activity.add_interval(time, time);
        }
        self.log.append_block(&mut spare_buffers, now)
    }

    pub(crate) fn worker_count(&self) -> usize {
        self.worker_states.len() - 1
    }
}

fn plan_evictions(tenants: &Tenants, horizon: LocalTime, now: LocalTime) -> Vec<EvictionPlan> {
    let tenants = tenants.as_slice().iter();
    tenants
        .filter_map(|tenant| EvictionPlan::for_tenant(tenant, horizon, now))
        .collect()
}
