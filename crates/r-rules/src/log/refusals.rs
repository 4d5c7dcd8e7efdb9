//! Logs each rule's refusals, throttled for each caller.

use std::net::IpAddr;

use r_client::Status;
use r_service::log_throttle::{KeyedThrottle, SkippedCounts};
use tokio::time::Instant;
use tracing::warn;

use super::fields::LoggedRequest;
use crate::config::key::KeyPart;
use crate::plan::Plan;
use crate::rules::Rules;

pub struct RefusalLog {
    /// One throttle for each rule, by rule index.
    throttles: Vec<KeyedThrottle>,
}

/// What distinguishes one caller's lines from another's.
#[derive(Hash)]
enum ThrottleKey<'a> {
    Identity(&'a str),
    BucketName(&'a [u8]),
    Address(Option<IpAddr>),
    EvaluationError(&'static str),
}

impl RefusalLog {
    pub fn new(rule_count: usize) -> Self {
        Self {
            throttles: (0..rule_count).map(|_| KeyedThrottle::default()).collect(),
        }
    }

    /// Logs the refusing bucket with the longest retry delay, or else the first refusing guard.
    /// Does nothing if `status` is a grant.
    pub fn log_refusal(&self, rules: &Rules, plan: &Plan, status: &Status, request: LoggedRequest) {
        let bucket_index = status.refusing_bucket();
        let guard_index = status.refusing_guard();
        let rule_index = match (bucket_index, guard_index) {
            (Some(index), _) => plan.quota_ids[index].rule_index(),
            (None, Some(index)) => plan.guard_rule_indices[index],
            (None, None) => return,
        };
        let rule = &rules.table.rules[rule_index];
        // One identity can have many buckets, and many callers can share one.
        let key = match (request.get_identity(), bucket_index) {
            (Some(identity), _) => ThrottleKey::Identity(identity),
            (None, Some(index)) if rule.key.parts().any(KeyPart::is_per_caller) => {
                ThrottleKey::BucketName(plan.buckets[index].name())
            }
            _ => ThrottleKey::Address(request.find_address(rules)),
        };
        let Some(skipped) = self.try_acquire(rule_index, key) else {
            return;
        };

        let quota = bucket_index.map(|index| plan.quota_ids[index].get_quota(rules));
        let window = quota
            .filter(|quota| !quota.counts_slots())
            .map(|quota| humantime::format_duration(quota.rate.window));
        let reason = bucket_index.and_then(|index| status.buckets()[index].refused);
        let latency = guard_index.map(|index| status.guards()[index].latency);
        let fields = request.into_fields(rules);
        let action = if rule.shadow {
            "would refuse"
        } else {
            "refused"
        };
        warn!(
            rule = quota.map_or(&rule.name, |quota| &quota.name).as_str(),
            address = fields.address.map(display),
            identity = fields.identity.as_deref(),
            method = fields.method.as_str(),
            path = fields.path.as_str(),
            window = window.map(display),
            limit = quota.map(|quota| quota.rate.limit),
            reason = reason.map(debug),
            latency_ms = latency.map(|latency| latency.as_millis() as u64),
            repeated = skipped.key,
            skipped = skipped.total,
            "{action}"
        );
    }

    /// If the shadow rule at `rule_index` may log an evaluation error with `cause` now, returns the
    /// number of that rule's lines that were suppressed since the previous one.
    pub(super) fn try_acquire_for_error(
        &self,
        rule_index: usize,
        cause: &'static str,
    ) -> Option<u64> {
        let skipped = self.try_acquire(rule_index, ThrottleKey::EvaluationError(cause))?;
        Some(skipped.total)
    }

    fn try_acquire(&self, rule_index: usize, key: ThrottleKey) -> Option<SkippedCounts> {
        self.throttles[rule_index].try_acquire(key, Instant::now().into_std())
    }
}
