//! Derives from the usage whether a caller is throttled.

use std::cmp::Reverse;

use super::report::{
    Explanation, LimitKind, LimitReport, RuleReport, Scope, Throttle, TierReport, TierSource,
    Verdict,
};

impl Explanation {
    /// Sets `verdict` and `throttled_by`, and removes the tiers of unused plans.
    pub(super) fn set_verdict(&mut self) {
        let mut throttles = Vec::new();
        for rule in &mut self.rules {
            // If the caller's tier is unknown, a refusal is certain only if every tier refuses.
            let is_certain = rule
                .tiers
                .iter()
                .all(|tier| iter_refusing_limits(tier).next().is_some());
            remove_unused_plans(rule);
            if !rule.shadow {
                add_throttles(rule, is_certain, &mut throttles);
            }
        }
        throttles.sort_by_key(|throttle| {
            let wait_ms = throttle.retry_after_ms.unwrap_or(u64::MAX);
            (throttle.condition.is_some(), Reverse(wait_ms))
        });

        self.verdict = match throttles.first() {
            None => Verdict::NotThrottled,
            Some(Throttle {
                condition: None, ..
            }) => Verdict::Throttled,
            Some(_) => Verdict::PossiblyThrottled,
        };
        self.throttled_by = throttles;
    }
}

fn iter_refusing_limits(tier: &TierReport) -> impl Iterator<Item = &LimitReport> {
    let limits = tier.limits.iter();
    limits.filter(|limit| limit.usage.as_ref().is_some_and(|usage| usage.refuses))
}

fn remove_unused_plans(rule: &mut RuleReport) {
    if rule.tiers.len() < 2 {
        return;
    }
    // Every plan has the same slots. A plan that is unlimited, or that no request fits, is never
    // charged, so it cannot be ruled out.
    let is_relevant = |limit: &LimitReport| {
        limit.kind != LimitKind::Slots && (limit.has_usage() || limit.limit < limit.cost.max(1))
    };
    let unused_tiers = rule.tiers.extract_if(.., |tier| {
        tier.source == TierSource::Plan && !tier.unlimited && !tier.limits.iter().any(is_relevant)
    });
    rule.unused_plans
        .extend(unused_tiers.flat_map(|tier| tier.plans));
}

fn add_throttles(rule: &RuleReport, is_tier_certain: bool, throttles: &mut Vec<Throttle>) {
    for (tier_index, tier) in rule.tiers.iter().enumerate() {
        for limit in iter_refusing_limits(tier) {
            let mut conditions = Vec::new();
            if !is_tier_certain {
                conditions.extend(describe_plans(tier));
            }
            // A caller that sends one of these parts is not held to the address's limit.
            if limit.scope == Scope::Address && !rule.assumed_absent_parts.is_empty() {
                let parts = rule.assumed_absent_parts.join(" or ");
                conditions.push(format!("the request has no {parts}"));
            }
            let condition = (!conditions.is_empty()).then(|| conditions.join(" and "));

            let retry_after_ms = limit.usage.as_ref().and_then(|usage| usage.retry_after_ms);
            // Tiers share buckets, so an earlier tier may have reported the same refusal.
            let is_listed = |throttle: &Throttle| {
                throttle.limit.as_ref() == Some(&limit.name) && throttle.condition == condition
            };
            if tier_index > 0 && throttles.iter().any(is_listed) {
                continue;
            }
            throttles.push(Throttle {
                rule: rule.name.clone(),
                limit: Some(limit.name.clone()),
                resettable: limit.is_resettable() && retry_after_ms.is_some(),
                retry_after_ms,
                condition,
            });
        }
    }

    let guard_usage = rule.guard.as_ref().and_then(|guard| guard.usage);
    if let Some(usage) = guard_usage.filter(|usage| usage.refuses) {
        throttles.push(Throttle {
            rule: rule.name.clone(),
            limit: None,
            resettable: false,
            retry_after_ms: Some(usage.retry_after_ms),
            condition: None,
        });
    }
}

/// Describes the callers that have `tier`. Returns `None` if it does not depend on the plan.
fn describe_plans(tier: &TierReport) -> Option<String> {
    let mut options: Vec<_> = tier
        .plans
        .iter()
        .map(|name| format!("plan {name:?}"))
        .collect();
    match tier.source {
        TierSource::Rule => options.push("no listed plan".into()),
        TierSource::Plan => {}
        TierSource::Override | TierSource::Preflight => return None,
    }
    Some(format!("the caller has {}", options.join(" or ")))
}
