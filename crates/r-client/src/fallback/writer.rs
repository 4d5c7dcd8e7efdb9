//! The background task that writes the local fallback's grants back to the fleet.
//!
//! It has one datagram in flight at a time, so it adds little to the load of a recovering fleet.

use std::time::Duration;

use r_wire::{BlockResult, Reason};
use tokio::time::{Instant, sleep, timeout};

use crate::delivery::NativeSupport;
use crate::remote::RemoteLimiter;
use crate::write_back::{GrantKind, PendingRecord, WriteBackQueue};

/// The minimum delay between two attempts. With 15 records in each, it allows 7,500 a second.
const MIN_INTERVAL: Duration = Duration::from_millis(2);

/// The delay after an attempt with no reply. Attempts continue during an outage: if only replies
/// are lost, a timed-out request's record must arrive while the fleet still has its dedup entry.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The delay while a server lacks the native PDU, or the tenant has no quota for a record.
const REJECTION_INTERVAL: Duration = Duration::from_secs(1);

/// How often expired records are removed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The maximum duration of a flush.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// A flush ends after this many consecutive attempts that write nothing, if they span a horizon.
const MAX_FAILED_FLUSH_ATTEMPTS: u32 = 3;

/// Sends the queued records of `remote`, and never returns.
pub(crate) async fn run_writer(remote: RemoteLimiter) {
    let queue = &*remote.write_backs;
    let mut sweep_at = Instant::now();
    loop {
        queue.wait_for_records().await;
        let backoff = match remote.get_native_support() {
            NativeSupport::Supported => send_batch(&remote).await,
            _ => query_support(&remote).await,
        };
        queue.finish_attempt();

        sleep(MIN_INTERVAL).await;
        if let Some(delay) = backoff {
            queue.wait_for_backoff(delay).await;
        }
        if Instant::now() >= sweep_at {
            sweep_at = Instant::now() + SWEEP_INTERVAL;
            queue.remove_expired_records().await;
        }
    }
}

/// Waits until `queue` is empty, the writer makes no progress, or [`FLUSH_TIMEOUT`] has passed.
///
/// Attempts that only query support end at the first reply, whereas a silent server takes several
/// first rounds to become unresponsive. A flush therefore allows `horizon` without progress.
pub(crate) async fn flush_write_backs(queue: &WriteBackQueue, horizon: Duration) {
    if !queue.has_records() {
        return;
    }

    let _ = timeout(FLUSH_TIMEOUT, async {
        let mut failed_attempt_count = 0;
        let mut progress_at = Instant::now();
        while queue.has_records()
            && (failed_attempt_count < MAX_FAILED_FLUSH_ATTEMPTS || progress_at.elapsed() < horizon)
        {
            let previous_count = queue.acknowledged_count();
            queue.request_attempt(&[]).await;
            if queue.acknowledged_count() == previous_count {
                failed_attempt_count += 1;
            } else {
                failed_attempt_count = 0;
                progress_at = Instant::now();
            }
        }
    })
    .await;
}

/// Sends a request whose replies say whether each server accepts the native PDU. Returns the delay
/// before the next attempt, if it needs one.
async fn query_support(remote: &RemoteLimiter) -> Option<Duration> {
    // The dispatcher reads the replies, so the result is not needed.
    let _ = remote.send_zero_cost_request().await;
    match remote.get_native_support() {
        NativeSupport::Supported => None,
        NativeSupport::Unknown => Some(RETRY_INTERVAL),
        NativeSupport::Partial | NativeSupport::Unsupported(_) => Some(REJECTION_INTERVAL),
    }
}

/// Sends one datagram of records. Returns the delay before the next attempt, if it needs one.
async fn send_batch(remote: &RemoteLimiter) -> Option<Duration> {
    let records = remote.write_backs.select_batch();
    if records.is_empty() {
        return None;
    }
    let Ok(results) = remote.send_records(&records).await else {
        remote.write_backs.set_at_quota(false);
        return Some(RETRY_INTERVAL);
    };

    let mut has_progress = false;
    for (record, result) in records.iter().zip(results) {
        has_progress |= apply_result(remote, record, result);
    }
    remote.write_backs.set_at_quota(!has_progress);
    (!has_progress).then_some(REJECTION_INTERVAL)
}

/// Applies the fleet's `result` for `record`, which is `None` if the server does not support the
/// request. Returns false if the record must be sent again.
fn apply_result(
    remote: &RemoteLimiter,
    record: &PendingRecord,
    result: Option<BlockResult>,
) -> bool {
    match result {
        Some(result) if result.reason.is_none() || record.kind == GrantKind::Release => {
            if let Some(written) = remote.write_backs.acknowledge_record(record) {
                remote.usage_cache.record_write_back(&written, &result);
            }
        }
        Some(result) if result.reason == Some(Reason::NoRoom) => return false,
        Some(result)
            if result.reason == Some(Reason::NotFound)
                && record.kind == GrantKind::OutageSettlement =>
        {
            remote.write_backs.convert_to_grant(record);
        }
        Some(_) | None => remote.write_backs.drop_record(record),
    }
    true
}
