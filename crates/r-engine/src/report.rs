//! Applying latency reports to trackers.

use r_wire::Report;

use crate::origin::Origin;
use crate::store::Store;
use crate::tenant::Tenant;
use crate::time::LocalTime;

/// Adds each sample of `report` to its tracker. Returns the number of samples that were dropped
/// because the tracker quota or the memory limit allowed no new tracker.
pub fn apply_report(
    store: &Store,
    tenant: &Tenant,
    report: &Report<'_>,
    origin: Origin<'_>,
    now: LocalTime,
) -> u64 {
    let sampled_at = origin.effective_time(now);
    let tracker_quota = match origin {
        Origin::Client { .. } if tenant.is_at_memory_limit() => 0,
        Origin::Client { quotas } => quotas.trackers,
        Origin::Peer { .. } | Origin::Replay { .. } => u32::MAX,
    };

    let mut dropped_count = 0;
    for sample in report.samples.iter() {
        let tracker = sample.tracker;
        if tracker.ttl_ms == 0 || tracker.max_samples == 0 {
            continue;
        }

        let key = store.make_key(tenant.index, tracker.id.0);
        let mut shard = store.lock_shard(key.shard_index);
        let now = shard.advance_clock(now);
        let is_stored = shard
            .trackers
            .update(&key, now, tenant, tracker_quota, |history| {
                let may_grow = !tenant.is_at_memory_limit();
                history.add_sample(&tracker, sampled_at, sample.observed_ms, may_grow);
            });
        dropped_count += u64::from(!is_stored);
    }
    dropped_count
}
