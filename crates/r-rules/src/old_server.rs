//! Decides a plan by `on_outage` while a server is too old for some of its buckets.

use std::time::Duration;

use r_client::{Bucket, Decision, InvalidRequest, OnOutage};

use crate::config::table::Rule;
use crate::error::EvaluationError;
use crate::limiter_state::LimiterState;
use crate::plan::Plan;

/// The longest window, in whole days, that the published request has with every key format.
const MAX_PUBLISHED_WINDOW: Duration = Duration::from_hours(49 * 24);

/// Repeats the request of `plan`, which failed with `error`, without what an old server lacks.
///
/// # Errors
///
/// Returns `error` unless it is [`InvalidRequest::OldServer`]. Also returns it, and sets
/// `plan.error`, if an unsupported bucket has `on_outage = "refuse"`.
pub async fn retry_for_old_server(
    state: &LimiterState,
    plan: &mut Plan,
    error: InvalidRequest,
) -> Result<Decision, InvalidRequest> {
    if !matches!(error, InvalidRequest::OldServer { .. }) {
        return Err(error);
    }
    let rules = &state.rules;
    state.log.log_old_server(&error);

    for index in (0..plan.buckets.len()).rev() {
        let bucket = &plan.buckets[index];
        if is_published(bucket) {
            continue;
        }
        let quota_id = &plan.quota_ids[index];
        let rule = &rules.table.rules[quota_id.rule_index()];
        let quota = quota_id.get_quota(rules);
        match rule.on_outage {
            OnOutage::Refuse => {
                plan.error = Some((EvaluationError::OldServer, quota_id.rule_index()));
                return Err(error);
            }
            OnOutage::DecideLocally if !quota.counts_slots() && !quota.counts_responses => {
                plan.buckets[index] = to_published_bucket(bucket, rule);
            }
            _ => {
                plan.buckets.remove(index);
                plan.quota_ids.remove(index);
            }
        }
    }
    state.client.admit(plan.as_request(rules)).await
}

fn is_published(bucket: &Bucket) -> bool {
    !bucket.is_lease()
        && bucket.period().is_none()
        && bucket.block_duration().is_none()
        && bucket.limit() <= u32::MAX.into()
        && bucket.window() <= MAX_PUBLISHED_WINDOW
}

/// Returns the closest sliding window to `bucket`. It has the same count if `bucket` has a sliding
/// window of at most `MAX_PUBLISHED_WINDOW`.
fn to_published_bucket(bucket: &Bucket, rule: &Rule) -> Bucket {
    let limit = bucket.limit().min(u32::MAX.into());
    let window = bucket.window().min(MAX_PUBLISHED_WINDOW);
    Bucket::new(bucket.name(), limit, window)
        .tokens(rule.get_admission_cost())
        .keep_count_across_limits()
        .hide_name()
}
