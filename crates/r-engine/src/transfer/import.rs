//! Merging the state from a snapshot or a peer into an engine.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use r_wire::{RequestId, TrackerId};

use super::local_grants::LocalOnlyGrants;
use super::peer_operation::{ApplyResult, PeerOperation};
use super::record::{Fingerprints, Record, RecordReader};
use crate::bucket::{Bucket, Records};
use crate::corrupt_chunk::CorruptChunk;
use crate::decide::ResourceRef;
use crate::divergence::{Divergence, DivergenceReport};
use crate::engine::Engine;
use crate::operation_log::Operation;
use crate::store::{BucketScratch, StoreKey};
use crate::tenant::Tenant;
use crate::time::{ClockOffset, LocalTime, Now};
use crate::tracker::SampleHistory;

/// The number of buckets or dedup entries that are prefetched together.
const PREFETCH_BATCH_SIZE: usize = 16;
/// Nodes compute slightly different expiry times for the same grant. A merge that delays a bucket's
/// expiry by at most this much does not count as a change that peers or the snapshot need.
const EXPIRY_TOLERANCE_US: u64 = 100_000;

/// Merges the chunks of one [`Export`](crate::Export) into an engine, while its workers keep
/// running.
pub struct Import {
    clock_offset: ClockOffset,
    /// The local tenant for each of the writer's tenant indexes that has been declared.
    tenants: Vec<Option<Arc<Tenant>>>,
    /// Working memory that is reused for each operation.
    resources: Vec<ResourceRef>,
    scratch: BucketScratch,
    /// The parts that have arrived of the next bucket, which can be merged only as a whole.
    bucket_parts: Option<Box<Records>>,
    /// Whether the stream is a peer's state, whose buckets include the operations that cannot be
    /// applied individually.
    is_peer_state: bool,
    /// `Some` while the stream identifies every recent request that its buckets include.
    local_only_grants: Option<LocalOnlyGrants>,
    /// See [`set_history_start`](Self::set_history_start).
    history_start_ms: Option<u64>,
    divergence: Option<Divergence>,
    /// The checkpoint's value at the start of this chunk. Another import can raise it.
    discarded_until: LocalTime,
    has_merged: bool,
    has_applied_old_operations: bool,
    stats: ImportStats,
}

/// How much an import has changed this node's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ImportStats {
    /// The number of grants, reports, refunds and resets that this node had missed and has applied.
    pub operations: u64,
    /// The number of operations that only a state merge can recover: those that are older than
    /// this node's log, resets that arrived too late to be applied individually, and credits that
    /// freed more on the peer.
    pub stale_operations: u64,
    /// The number of buckets whose token count a merge changed.
    pub buckets: u64,
    /// The sum of the absolute changes in those token counts.
    pub tokens: u64,
    /// The tokens that were added because both nodes had granted requests whose operations were
    /// discarded. Some of them may count twice.
    pub compensated_tokens: u64,
}

/// A decoded bucket that is waiting to be merged with the rest of its batch.
struct PendingBucket {
    tenant: Arc<Tenant>,
    key: StoreKey,
    bucket: Bucket,
}

/// The properties of a bucket that are compared to detect whether a merge changed it.
#[derive(PartialEq)]
struct BucketSummary {
    used_tokens: u64,
    record_count: usize,
    reset_id: Option<RequestId>,
}

impl BucketSummary {
    fn new(bucket: &Bucket) -> Self {
        Self {
            used_tokens: bucket.used_tokens(),
            record_count: bucket.records().map_or(0, Records::count),
            reset_id: bucket.last_reset().map(|reset| reset.request_id),
        }
    }
}

impl Import {
    /// Creates an import that converts the writer's times with `clock_offset`.
    ///
    /// An estimated offset should be a lower bound. Otherwise, state that is copied back and forth
    /// between nodes would expire later after each round trip.
    pub fn new(clock_offset: ClockOffset) -> Self {
        Self {
            clock_offset,
            tenants: Vec::new(),
            resources: Vec::new(),
            scratch: BucketScratch::default(),
            bucket_parts: None,
            is_peer_state: false,
            local_only_grants: None,
            history_start_ms: None,
            divergence: None,
            discarded_until: LocalTime::ZERO,
            has_merged: false,
            has_applied_old_operations: false,
            stats: ImportStats::default(),
        }
    }

    /// Returns what the chunks applied so far have changed.
    pub fn stats(&self) -> ImportStats {
        self.stats
    }

    /// Returns whether the import has changed buckets or the dedup cache other than by applying
    /// operations. Digests do not reflect such changes.
    pub fn has_merged(&self) -> bool {
        self.has_merged
    }

    /// Returns whether the import has applied operations that were too old to be added to the digests,
    /// or a credit, whose effect depends on its age.
    pub fn has_applied_old_operations(&self) -> bool {
        self.has_applied_old_operations
    }

    /// Passes on [`Export::get_history_start_ms`](crate::Export::get_history_start_ms) for the next
    /// chunk. Without it, the buckets are taken to include any operation up to the present.
    pub fn set_history_start(&mut self, timestamp_ms: u64) {
        self.history_start_ms = Some(timestamp_ms);
    }

    /// Passes on the peer's [report](Engine::create_divergence_report), before the first chunk.
    pub fn set_divergence_report(
        &mut self,
        engine: &Engine,
        report: &DivergenceReport,
        now: LocalTime,
    ) {
        self.divergence = engine.detect_divergence(report, self.clock_offset, now);
    }

    /// Records that the buckets may now include operations that the stream has not listed. Call this
    /// after the last chunk of a peer's state, since a later merge continues its operations.
    pub fn raise_history_start(&self, engine: &Engine, now: LocalTime) {
        let get_default = || engine.epochs.get_end_timestamp_ms();
        let history_start_ms = self.history_start_ms.unwrap_or_else(get_default);
        engine.log.raise_history_start(history_start_ms, now);
    }

    /// Merges one chunk into `engine`.
    ///
    /// # Errors
    ///
    /// Fails at the first record that is invalid, uses an undeclared tenant or exceeds the maximum
    /// number of tenants. Some of the preceding records may already have been merged.
    pub fn apply_chunk(
        &mut self,
        engine: &Engine,
        chunk: &[u8],
        now: Now,
    ) -> Result<(), CorruptChunk> {
        let mut reader = RecordReader::new(chunk, self.clock_offset, now.monotonic);
        let mut batch = Vec::with_capacity(PREFETCH_BATCH_SIZE);
        // Whether `local_only_grants` is indexed and only buckets and trackers have been read
        // since.
        let mut is_index_current = false;
        let mut has_state = false;
        self.discarded_until = engine.log.get_checkpoint().discarded_until;

        while reader.has_more_records() {
            let (writer_index, record) = reader.read_record()?;
            let tenant = self.tenants.get(usize::from(writer_index));
            let is_state = matches!(record, Record::Bucket(..) | Record::Tracker(..));
            is_index_current &= is_state;
            if is_state && !std::mem::replace(&mut has_state, true) {
                self.raise_history_start(engine, now.monotonic);
            }

            match (record, tenant.cloned().flatten()) {
                (Record::Tenant(name), _) => self.declare_tenant(engine, writer_index, name)?,
                (Record::ClockEpoch(epoch), _) => engine.epochs.merge_epoch(epoch),
                (Record::DedupCoverage { is_complete }, _) => {
                    self.is_peer_state = true;
                    self.local_only_grants =
                        is_complete.then(|| LocalOnlyGrants::new(engine, now.monotonic));
                }
                (Record::LogPosition(_, checkpoint), _) => {
                    let end_ms = checkpoint.end_timestamp_ms;
                    self.set_history_start(end_ms.max(checkpoint.history_start_ms));
                }
                // It describes the writer, so only a recovery uses it.
                (Record::SyncState(..), _) => {}
                (_, None) => return Err(CorruptChunk),
                (Record::BucketPart(part), Some(_)) => {
                    self.bucket_parts.get_or_insert_default().merge_all(&part);
                }
                (Record::Bucket(id, mut bucket), Some(tenant)) => {
                    if let Some(mut parts) = self.bucket_parts.take() {
                        // The parts have the older records, and appending is cheaper than inserting.
                        let records = bucket.get_or_insert_records();
                        parts.reset = records.reset;
                        parts.merge_all(records);
                        *records = *parts;
                    }
                    if !is_index_current && let Some(grants) = &mut self.local_only_grants {
                        grants.update_index(engine, now.monotonic);
                    }
                    is_index_current = true;

                    let key = engine.store.make_key(tenant.index, id.0);
                    batch.push(PendingBucket {
                        tenant,
                        key,
                        bucket,
                    });
                }
                (Record::Tracker(id, history), Some(tenant)) => {
                    merge_tracker(engine, &tenant, id, history, now.monotonic);
                }
                (Record::DedupEntries(fingerprints), Some(tenant)) => {
                    self.merge_fingerprints(engine, &tenant, &fingerprints, now);
                }
                (Record::Operation(operation), Some(tenant)) => {
                    self.apply_operation(engine, &tenant, operation, now)?;
                }
            }

            if batch.len() == PREFETCH_BATCH_SIZE {
                self.merge_buckets(engine, &mut batch, now);
            }
        }

        self.merge_buckets(engine, &mut batch, now);
        if let Some(grants) = &mut self.local_only_grants {
            grants.refresh(engine, now.monotonic);
        }
        Ok(())
    }

    /// Maps the writer's tenant index `writer_index` to the local tenant called `name`.
    fn declare_tenant(
        &mut self,
        engine: &Engine,
        writer_index: u16,
        name: &str,
    ) -> Result<(), CorruptChunk> {
        let index = usize::from(writer_index);
        if index >= self.tenants.len() {
            self.tenants.resize(index + 1, None);
        }

        let tenant = engine.tenants.write().get_or_insert(name);
        self.tenants[index] = Some(tenant.ok_or(CorruptChunk)?);
        Ok(())
    }

    /// Merges and removes all buckets in `batch`.
    fn merge_buckets(&mut self, engine: &Engine, batch: &mut Vec<PendingBucket>, now: Now) {
        for pending in batch.iter() {
            engine
                .store
                .prefetch_shard(&pending.key)
                .prefetch_all_lines();
        }
        for pending in batch.drain(..) {
            self.merge_bucket(engine, pending, now);
        }
    }

    #[inline]
    fn merge_bucket(&mut self, engine: &Engine, pending: PendingBucket, mut now: Now) {
        let PendingBucket {
            tenant,
            key,
            bucket: mut imported,
        } = pending;
        let mut shard = engine.store.lock_shard(key.shard_index);
        now.monotonic = shard.advance_clock(now.monotonic);
        imported.expire(now.monotonic);

        let buckets = &mut shard.buckets;
        let divergence = self.divergence.as_ref().filter(|divergence| {
            divergence.started_at <= self.discarded_until
                && !tenant.is_near_memory_limit()
                && buckets.may_have_changed_since(&key, divergence.get_earliest_unsynced_time())
        });
        let token_change = buckets.maybe_update(&key, now.monotonic, &mut self.scratch, |local| {
            let before = BucketSummary::new(local);
            let max_unchanged_expiry = local.empty_at().map(|time| time + EXPIRY_TOLERANCE_US);

            let compensation = divergence.and_then(|divergence| {
                local.synchronize_reset(&mut imported);
                let entry = divergence.compute_compensation(local, &imported, now.monotonic)?;
                Some((divergence.id, entry))
            });
            if let Some(grants) = &self.local_only_grants {
                // Apply the reset first, so that grants from before it are not added.
                local.synchronize_reset(&mut imported);
                grants.add_to_bucket(&mut imported, engine, &tenant, &key, now);
            }
            local.merge(imported);
            if let Some((id, entry)) = compensation {
                let merged_tokens = local.used_tokens();
                local.add_lease(id, entry, now.monotonic);
                let added_tokens = local.used_tokens().saturating_sub(merged_tokens);
                let total = &mut self.stats.compensated_tokens;
                *total = total.saturating_add(added_tokens);
            }

            let after = BucketSummary::new(local);
            let is_changed = after != before || local.empty_at() > max_unchanged_expiry;
            if is_changed {
                self.has_merged = true;
                engine.log.record_unlogged_change();
            }
            (after.used_tokens.abs_diff(before.used_tokens), is_changed)
        });
        self.scratch.commit_usage(&tenant);

        self.stats.buckets += u64::from(token_change > 0);
        self.stats.tokens = self.stats.tokens.saturating_add(token_change);
    }

    fn apply_operation(
        &mut self,
        engine: &Engine,
        tenant: &Tenant,
        operation: Operation<'_>,
        now: Now,
    ) -> Result<(), CorruptChunk> {
        let fingerprint = tenant.compute_fingerprint(operation.request_id);
        let operation = Operation {
            tenant_index: tenant.index,
            applied_at: operation.applied_at.min(now.monotonic),
            ..operation
        };

        let peer_operation = PeerOperation {
            tenant,
            operation,
            fingerprint,
            precedes_merge: self.is_peer_state,
        };
        match peer_operation.apply(engine, &mut self.resources, now)? {
            ApplyResult::Applied { needs_resync } => {
                self.stats.operations += 1;
                self.has_applied_old_operations |= needs_resync;
            }
            ApplyResult::Duplicate => {}
            result @ (ApplyResult::NeedsMerge | ApplyResult::LoggedForMerge { .. }) => {
                self.stats.stale_operations += 1;
                let uncharged_requests = match &result {
                    ApplyResult::LoggedForMerge { uncharged_requests } => Some(uncharged_requests),
                    _ => None,
                };

                // In a peer's state, the buckets that follow include the operation. It needs a
                // dedup entry so that it is not applied again if it arrives later.
                let expires_at = operation.applied_at + 2 * engine.max_operation_age_us();
                let key = engine.dedup.make_key(tenant.index, fingerprint);
                if self.is_peer_state
                    && engine.dedup.insert_if_new(
                        key,
                        expires_at,
                        uncharged_requests,
                        now.monotonic,
                    )
                {
                    self.record_fingerprint_import(engine, now);
                }
            }
        }

        if let Some(grants) = &mut self.local_only_grants {
            grants.exclude_request(fingerprint);
        }
        Ok(())
    }

    fn merge_fingerprints(
        &mut self,
        engine: &Engine,
        tenant: &Tenant,
        fingerprints: &Fingerprints<'_>,
        now: Now,
    ) {
        let dedup = &engine.dedup;
        if let Some(cutoff) = fingerprints.eviction_cutoff
            && cutoff > now.monotonic
        {
            dedup.raise_eviction_cutoff(tenant.index, cutoff);
            // The writer's buckets include requests whose fingerprints it has evicted.
            self.local_only_grants = None;
        }

        let mut to_prefetch = fingerprints.iter();
        let mut has_inserted = false;
        for (index, (fingerprint, expires_at)) in fingerprints.iter().enumerate() {
            if index.is_multiple_of(PREFETCH_BATCH_SIZE) {
                for (upcoming, _) in to_prefetch.by_ref().take(PREFETCH_BATCH_SIZE) {
                    let key = dedup.make_key(tenant.index, upcoming);
                    dedup.prefetch_shard(key).prefetch_first_line();
                }
            }

            let key = dedup.make_key(tenant.index, fingerprint);
            has_inserted |= dedup.insert_if_new(key, expires_at, None, now.monotonic);
            if let Some(grants) = &mut self.local_only_grants {
                grants.exclude_request(fingerprint);
            }
        }

        if has_inserted {
            self.record_fingerprint_import(engine, now);
        }
    }

    /// Records that the dedup cache has new entries with no operation in the log.
    fn record_fingerprint_import(&mut self, engine: &Engine, now: Now) {
        // If the stream lists all recent operations, these requests were refused and add no tokens.
        // Otherwise any concurrent export must learn of them.
        let recent_since_ms = now
            .unix_ms
            .saturating_sub(engine.max_operation_age_us() / 1000);
        if self
            .history_start_ms
            .is_none_or(|start_ms| start_ms > recent_since_ms)
        {
            engine.fingerprint_imports.fetch_add(1, SeqCst);
        }
        self.has_merged = true;
    }
}

fn merge_tracker(
    engine: &Engine,
    tenant: &Tenant,
    id: TrackerId,
    imported: SampleHistory,
    now: LocalTime,
) {
    if imported.expires_at() <= now {
        return;
    }

    let key = engine.store.make_key(tenant.index, id.0);
    let mut shard = engine.store.lock_shard(key.shard_index);
    shard.trackers.update(&key, now, tenant, u32::MAX, |local| {
        local.merge(imported, now);
    });
    engine.log.record_unlogged_change();
}
