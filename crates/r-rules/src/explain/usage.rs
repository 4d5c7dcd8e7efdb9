//! Reads and resets the buckets of an explanation.

use std::time::Duration;

use r_client::{
    AsRequest, Bucket, BucketStatus, Client, Error, INSPECTION_LABEL, Reason, RequestRef, Status,
};
use tokio::task::JoinSet;

use super::report::{Explanation, GuardUsage, LimitKind, LimitReport, Usage};

/// Each bucket has its own call, so that any number of them can be read or reset. The client packs
/// concurrent calls into datagrams.
const MAX_CONCURRENT_CALLS: usize = 32;

/// The reported wait for a slot, which is also what a refused request is told.
const SLOT_RETRY_AFTER: Duration = Duration::from_secs(1);

impl Explanation {
    /// Reads the usage of every limit and guard without charging anything, sets the verdict, and
    /// omits the plans under which the caller has no usage.
    ///
    /// # Errors
    ///
    /// As for [`Client::peek`].
    pub async fn read_usage(&mut self, client: &Client) -> Result<(), Error> {
        let buckets: Vec<_> = self
            .iter_limits()
            .map(|limit| limit.bucket.clone())
            .collect();
        let statuses = read_buckets(client, &buckets).await?;

        let tiers = self.rules.iter_mut().flat_map(|rule| &mut rule.tiers);
        for (limit, status) in tiers.flat_map(|tier| &mut tier.limits).zip(statuses) {
            let count_wait = read_count_wait(client, limit, &status).await?;
            limit.usage = Some(build_usage(limit, &status, count_wait));
        }
        for report in self.rules.iter_mut().filter_map(|rule| rule.guard.as_mut()) {
            let status = peek_uncounted(client, &report.guard).await?.guards()[0];
            report.usage = Some(GuardUsage {
                latency_ms: to_ms(status.latency),
                refuses: !status.passed,
                retry_after_ms: to_ms(status.retry_after),
            });
        }
        self.set_verdict();
        Ok(())
    }

    /// Resets each [resettable](LimitReport::is_resettable) limit, which also ends its lockout.
    /// Returns the number of tokens freed.
    ///
    /// # Errors
    ///
    /// As for [`Client::reset`]. Some limits may have been reset, and it is safe to retry.
    pub async fn reset_caller(&self, client: &Client) -> Result<u64, Error> {
        let limits = self.iter_limits().filter(|limit| limit.is_resettable());
        let buckets: Vec<_> = limits.map(|limit| limit.bucket.clone()).collect();
        let reset_bucket = |client: Client, bucket| async move { client.reset(bucket).await };
        let freed_tokens = call_for_each_bucket(client, &buckets, reset_bucket).await?;
        Ok(freed_tokens.into_iter().fold(0, u64::saturating_add))
    }
}

/// Reads any number of `buckets` without charging them.
///
/// # Errors
///
/// As for [`Client::peek`].
pub async fn read_buckets(client: &Client, buckets: &[Bucket]) -> Result<Vec<BucketStatus>, Error> {
    call_for_each_bucket(client, buckets, |client, bucket| async move {
        Ok(peek_uncounted(&client, &bucket).await?.buckets()[0])
    })
    .await
}

/// Like [`Client::peek`], but the nodes omit `request` from their decisions and heavy hitters.
async fn peek_uncounted(client: &Client, request: &impl AsRequest) -> Result<Status, Error> {
    let request = RequestRef {
        label: Some(INSPECTION_LABEL),
        ..request.as_request()
    };
    client.peek(request).await
}

/// Returns the result of `call` for each of `buckets`, in order.
async fn call_for_each_bucket<T: Send + 'static, F>(
    client: &Client,
    buckets: &[Bucket],
    call: impl Fn(Client, Bucket) -> F,
) -> Result<Vec<T>, Error>
where
    F: Future<Output = Result<T, Error>> + Send + 'static,
{
    let mut values = Vec::new();
    for chunk in buckets.chunks(MAX_CONCURRENT_CALLS) {
        let mut tasks = JoinSet::new();
        for (index, bucket) in chunk.iter().enumerate() {
            let future = call(client.clone(), bucket.clone());
            tasks.spawn(async move { (index, future.await) });
        }
        let mut results = tasks.join_all().await;
        results.sort_by_key(|(index, _)| *index);
        for (_, result) in results {
            values.push(result?);
        }
    }
    Ok(values)
}

/// Returns the time until enough tokens are free for a request, or `None` if its cost never fits.
async fn read_count_wait(
    client: &Client,
    limit: &LimitReport,
    status: &BucketStatus,
) -> Result<Option<Duration>, Error> {
    if status.refused == Some(Reason::NeverFits) || limit.cost > limit.limit {
        return Ok(None);
    }
    Ok(match &limit.wait_probe {
        _ if limit.cost <= status.remaining => Some(Duration::ZERO),
        _ if limit.kind == LimitKind::Slots => Some(SLOT_RETRY_AFTER),
        Some(probe) => peek_uncounted(client, probe).await?.retry_after(),
        // The period must end, or the request needs the whole limit.
        None => status.empty_after.or(Some(limit.bucket.window())),
    })
}

fn build_usage(limit: &LimitReport, status: &BucketStatus, count_wait: Option<Duration>) -> Usage {
    // The read is refused during a lockout and in debt.
    let read_wait = status.retry_after.unwrap_or_default();
    let retry_after_ms = count_wait.map(|wait| to_ms(wait.max(read_wait)));
    let is_locked_out = status.refused == Some(Reason::LockedOut);
    Usage {
        used: status.used,
        remaining: status.remaining,
        debt: status.used.saturating_sub(limit.limit),
        refuses: retry_after_ms != Some(0),
        retry_after_ms,
        empty_after_ms: to_ms(status.empty_after.unwrap_or_default()),
        locked_out_ms: limit
            .block_for_ms
            .filter(|_| is_locked_out)
            .map(|block_for_ms| block_for_ms.min(to_ms(read_wait))),
    }
}

fn to_ms(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
