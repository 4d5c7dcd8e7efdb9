//! Computes a caller's buckets from explicit key values instead of a request, for `r-ctl rule`.

use std::borrow::Cow;

use r_client::Bucket;

use crate::compiled::DEFAULT_TIER_INDEX;
use crate::config::key::{BucketName, KeyPart};
use crate::error::{RulesError, ensure};
use crate::key_value::parse_key_value;
use crate::plan::{Plan, TierId};
use crate::quota::QuotaKind;
use crate::rules::Rules;

impl Rules {
    /// Returns the buckets that the rule `rule_name` charges for a key, each with its name in
    /// response headers. `key_values` has key parts and values, such as `("identity", "alice")`,
    /// and may have the caller's plan, as `("plan", "pro")`.
    ///
    /// # Errors
    ///
    /// Fails if the rule or the plan does not exist, if the rule has no enabled limit, or if
    /// `key_values` is invalid or completes no alternative of the key. No error contains a value,
    /// which may be a secret.
    pub fn lookup_buckets(
        &self,
        rule_name: &str,
        key_values: &[(&str, &str)],
    ) -> Result<Vec<(String, Bucket)>, RulesError> {
        let rule_index = self.require_rule_index(rule_name)?;
        let rule = &self.table.rules[rule_index];
        let key = &rule.key;
        ensure!(rule.has_quota(), "the rule has no enabled limit");

        let mut tier_index = DEFAULT_TIER_INDEX;
        let mut values = vec![(KeyPart::Constant, Vec::new())];
        for (part, text) in key_values {
            if part.eq_ignore_ascii_case("plan") {
                tier_index = self.require_plan_tier(rule_index, text)?;
                continue;
            }
            let part: KeyPart = part.parse()?;
            ensure!(
                key.uses_part(&part),
                "the rule's key `{key}` does not use {part}"
            );
            ensure!(
                values.iter().all(|(existing, _)| *existing != part),
                "duplicate key part {part}"
            );
            let value = parse_key_value(rule, self.table.ipv6_prefix, &part, text)?;
            values.push((part, value));
        }

        let get_value = |part: &KeyPart| {
            let (_, value) = values.iter().find(|(existing, _)| existing == part)?;
            Some(Cow::from(value.as_slice()))
        };
        ensure!(
            key.encode_into(&mut BucketName::new(), get_value).is_some(),
            "the rule's key `{key}` requires a value for each part of one alternative"
        );

        let mut plan = Plan::default();
        let tier_id = TierId::new(rule_index, tier_index);
        plan.add_buckets(self, &tier_id, [get_value], None);
        // Without an address, the name of a per-address bucket is incomplete.
        let has_address = get_value(&KeyPart::Address).is_some();
        let quotas = plan.quota_ids.iter().map(|id| id.get_quota(self));
        Ok(std::iter::zip(quotas, plan.buckets)
            .filter(|(quota, _)| has_address || quota.kind == QuotaKind::Key)
            .map(|(quota, bucket)| (quota.format_unique_name(), bucket))
            .collect())
    }

    pub(crate) fn require_rule_index(&self, rule_name: &str) -> Result<usize, RulesError> {
        self.find_rule_index(rule_name).ok_or_else(|| {
            let rules = &self.table.rules;
            let names: Vec<_> = rules.iter().map(|rule| rule.name.as_str()).collect();
            let names = names.join(", ");
            RulesError::new(format_args!("unknown rule; available rules: {names}"))
        })
    }

    fn require_plan_tier(&self, rule_index: usize, plan_name: &str) -> Result<u32, RulesError> {
        let compiled = &self.compiled[rule_index];
        compiled.find_plan_tier(plan_name).ok_or_else(|| {
            let names: Vec<_> = compiled.plans.iter().map(|(name, _)| name).collect();
            RulesError::new(format_args!(
                "unknown plan; omit it for the rule's own limit, or use one of {names:?}"
            ))
        })
    }
}
