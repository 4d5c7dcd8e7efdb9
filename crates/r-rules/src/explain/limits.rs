//! Lists the tiers and buckets that one rule gives a caller.

use std::borrow::Cow;

use http::header::HOST;
use r_client::Bucket;

use super::caller::Caller;
use super::key_selection::{KeySelection, select_key};
use super::report::{LimitKind, LimitReport, RuleReport, RuleState, Scope, TierReport, TierSource};
use crate::compiled::DEFAULT_TIER_INDEX;
use crate::config::key::KeyPart;
use crate::config::table::Rule;
use crate::key_value::apply_ignore_case;
use crate::plan::{Plan, TierId};
use crate::quota::{Counting, Quota, QuotaKind};
use crate::rules::Rules;

/// Returns the value of a key part on one of the caller's routes.
pub type ValueGetter<'a> = Box<dyn Fn(&KeyPart) -> Option<Cow<'a, [u8]>> + 'a>;

/// One rule and one caller.
pub struct LimitLister<'a> {
    pub rules: &'a Rules,
    pub rule_index: usize,
    pub caller: &'a Caller<'a>,
    pub has_request: bool,
    pub is_preflight: bool,
}

/// A tier that may apply to the caller.
struct Candidate {
    tier_index: u32,
    source: TierSource,
    plans: Vec<String>,
}

impl LimitLister<'_> {
    /// Adds the limits for one route to `report`, omitting buckets that it already has.
    pub fn add_limits(&self, get_value: &ValueGetter, report: &mut RuleReport) {
        let rule = self.get_rule();
        let key = select_key(rule, self.has_request, |part| get_value(part).is_some());
        let is_key_known = key.unknown_parts.is_empty();
        let has_address = get_value(&KeyPart::Address).is_some();
        if !is_key_known {
            report.state = RuleState::NeedsParts;
        }
        if !is_key_known && key.parts == [KeyPart::Address] {
            // The first alternative is more likely to be the caller's than the last.
            let first_parts = rule.key.first_alternative().iter();
            add_part_names(
                &mut report.missing_parts,
                first_parts.filter(|part| get_value(part).is_none()),
            );
            return;
        }
        add_part_names(&mut report.missing_parts, key.unknown_parts.iter().copied());
        add_part_names(
            &mut report.assumed_absent_parts,
            key.absent_parts.iter().copied(),
        );

        // An empty value stands for an unknown one, so that the address's buckets are still listed.
        let get_value = |part: &KeyPart| {
            get_value(part).or_else(|| key.unknown_parts.contains(&part).then(Cow::default))
        };
        for candidate in self.list_candidates(&key, get_value) {
            let mut plan = Plan::default();
            let tier_id = TierId::new(self.rule_index, candidate.tier_index);
            if self.is_preflight {
                plan.add_preflight_buckets(self.rules, self.rule_index, [get_value]);
            } else {
                plan.add_buckets(self.rules, &tier_id, [get_value], None);
            }

            let mut limits = Vec::new();
            for (quota_id, bucket) in std::iter::zip(&plan.quota_ids, plan.buckets) {
                let quota = quota_id.get_quota(self.rules);
                match quota.kind {
                    QuotaKind::Key if !is_key_known => {}
                    QuotaKind::Address if !has_address => {
                        add_part_names(&mut report.missing_parts, [&KeyPart::Address]);
                    }
                    _ => limits.push(self.build_limit(quota, bucket, &key, get_value)),
                }
            }
            if is_key_known || !limits.is_empty() {
                self.merge_tier(candidate, limits, &mut report.tiers);
            }
        }
    }

    fn get_rule(&self) -> &Rule {
        &self.rules.table.rules[self.rule_index]
    }

    /// Returns the tier that the query determines or, without a plan, every tier that may apply.
    fn list_candidates<'value>(
        &self,
        key: &KeySelection,
        get_value: impl Fn(&KeyPart) -> Option<Cow<'value, [u8]>>,
    ) -> Vec<Candidate> {
        let compiled = &self.rules.compiled[self.rule_index];
        let create_candidate = |tier_index, source| Candidate {
            tier_index,
            source,
            plans: Vec::new(),
        };
        if self.is_preflight {
            return vec![create_candidate(
                compiled.preflight_tier_index,
                TierSource::Preflight,
            )];
        }
        let get_folded_value =
            |part: &KeyPart| Some(apply_ignore_case(self.get_rule(), part, get_value(part)?));
        if let Some((_, tier_index)) = compiled.overrides.find_tier(key.parts, get_folded_value) {
            return vec![create_candidate(tier_index, TierSource::Override)];
        }

        let mut candidates = vec![create_candidate(DEFAULT_TIER_INDEX, TierSource::Rule)];
        if let Some(plan_name) = self.caller.plan {
            if let Some(tier_index) = compiled.find_plan_tier(plan_name) {
                candidates[0] = create_candidate(tier_index, TierSource::Plan);
                candidates[0].plans.push(plan_name.to_owned());
            }
            return candidates;
        }
        for (plan_name, tier_index) in &compiled.plans {
            let index = candidates
                .iter()
                .position(|candidate| candidate.tier_index == *tier_index);
            let candidate = match index {
                Some(index) => &mut candidates[index],
                None => candidates.push_mut(create_candidate(*tier_index, TierSource::Plan)),
            };
            candidate.plans.push(plan_name.clone());
        }
        candidates
    }

    fn merge_tier(
        &self,
        candidate: Candidate,
        limits: Vec<LimitReport>,
        tiers: &mut Vec<TierReport>,
    ) {
        let Candidate {
            tier_index,
            source,
            plans,
        } = candidate;
        let quotas = &self.rules.compiled[self.rule_index].tiers[tier_index as usize].quotas;
        let unlimited = self.get_rule().limit.is_some() && quotas.iter().all(Quota::counts_slots);

        let index = tiers
            .iter()
            .position(|tier| tier.source == source && tier.plans == plans);
        let tier = match index {
            Some(index) => &mut tiers[index],
            None => tiers.push_mut(TierReport {
                source,
                plans,
                unlimited,
                limits: Vec::new(),
            }),
        };
        tier.unlimited &= unlimited;
        for limit in limits {
            if tier
                .limits
                .iter()
                .all(|listed| listed.bucket != limit.bucket)
            {
                tier.limits.push(limit);
            }
        }
    }

    fn build_limit<'value>(
        &self,
        quota: &Quota,
        bucket: Bucket,
        key: &KeySelection,
        get_value: impl Fn(&KeyPart) -> Option<Cow<'value, [u8]>>,
    ) -> LimitReport {
        let rule = self.get_rule();
        let is_shared = |part: &KeyPart| {
            !part.is_per_caller()
                || (*part == KeyPart::Header(HOST) && !self.caller.is_whole_host())
        };
        let scope = if quota.kind == QuotaKind::Address || key.parts == [KeyPart::Address] {
            Scope::Address
        } else if key.parts.iter().all(is_shared) {
            Scope::Shared
        } else {
            Scope::Caller
        };
        let route = get_value(&KeyPart::Route)
            .filter(|_| quota.kind == QuotaKind::Key && key.parts.contains(&KeyPart::Route));

        let limit = quota.rate.limit;
        let (kind, cost) = match (quota.counting, bucket.period()) {
            (Counting::Slots, _) => (LimitKind::Slots, 1),
            (_, Some((period, time_zone))) => {
                let (period, time_zone) = (period.into(), time_zone.name());
                (
                    LimitKind::Calendar { period, time_zone },
                    rule.get_admission_cost(),
                )
            }
            (_, None) => {
                let window_ms = quota.rate.window.as_millis() as u64;
                (LimitKind::Sliding { window_ms }, rule.get_admission_cost())
            }
        };
        let cost = if quota.counts_responses { 0 } else { cost };
        let needs_probe = quota.counting == Counting::Sliding && (1..limit).contains(&cost);

        LimitReport {
            name: quota.format_unique_name(),
            route: route.map(|route| String::from_utf8_lossy(&route).into_owned()),
            scope,
            kind,
            limit,
            cost,
            block_for_ms: bucket
                .block_duration()
                .map(|duration| duration.as_millis() as u64),
            usage: None,
            wait_probe: needs_probe.then(|| {
                Bucket::new(bucket.name(), limit - cost, quota.rate.window)
                    .keep_count_across_limits()
                    .hide_name()
            }),
            bucket,
        }
    }
}

fn add_part_names<'a>(names: &mut Vec<String>, parts: impl IntoIterator<Item = &'a KeyPart>) {
    for name in parts.into_iter().map(KeyPart::to_string) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
}
