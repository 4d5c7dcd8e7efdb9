//! The names under which `report_keys` reports a rule's buckets, such as `api identity=42 plan=pro`.

use std::borrow::Cow;
use std::net::IpAddr;

use r_client::names::{NameFormatter, REDACTED, get_public_value};
use r_client::{Client, Status};

use crate::config::key::KeyPart;
use crate::plan::{Plan, QuotaId};
use crate::rules::Rules;

/// What a reported name has in addition to the key parts in its bucket's name.
struct NameContext {
    quota_name: String,
    plan_name: Option<String>,
    /// The length of `NAMESPACE/RULE/`.
    prefix_len: usize,
    /// `bearer` and `path:token` have the same encoding.
    uses_bearer: bool,
}

/// Counts the buckets and guards of `plan` in the client's table of names. `status` is their
/// result, and `plan_name` is the caller's plan.
pub fn track_names(
    client: &Client,
    rules: &Rules,
    plan: &Plan,
    status: &Status,
    plan_name: Option<&str>,
) {
    let results = plan.buckets.iter().zip(status.buckets());
    for (quota_id, (bucket, bucket_status)) in plan.quota_ids.iter().zip(results) {
        client.track_bucket_name(bucket, bucket_status, || -> NameFormatter {
            let context = NameContext::new(rules, quota_id, plan_name);
            Box::new(move |bucket_name| context.format_name(bucket_name))
        });
    }
    client.track_guard_names(&plan.guards);
}

impl Rules {
    /// Returns the key parts that `report_keys` reports for `bucket_name`, under the rule at
    /// `rule_index`. It is public for the fuzzer.
    #[doc(hidden)]
    pub fn format_reported_key(&self, rule_index: usize, bucket_name: &[u8]) -> String {
        NameContext::for_rule(self, rule_index).format_name(bucket_name)
    }
}

impl NameContext {
    fn new(rules: &Rules, quota_id: &QuotaId, plan_name: Option<&str>) -> Self {
        let rule_index = quota_id.rule_index();
        let compiled = &rules.compiled[rule_index];
        let applied_plan = compiled.plans.iter().find(|(name, tier_index)| {
            quota_id.tier_index() == Some(*tier_index)
                && plan_name.is_some_and(|plan_name| name.eq_ignore_ascii_case(plan_name))
        });
        Self {
            quota_name: quota_id.get_quota(rules).format_unique_name(),
            plan_name: applied_plan.map(|(name, _)| name.clone()),
            ..Self::for_rule(rules, rule_index)
        }
    }

    fn for_rule(rules: &Rules, rule_index: usize) -> Self {
        Self {
            quota_name: String::new(),
            plan_name: None,
            prefix_len: rules.compiled[rule_index].bucket_prefix.len(),
            uses_bearer: rules.table.rules[rule_index]
                .key
                .uses_part(&KeyPart::Bearer),
        }
    }

    /// Formats `bucket_name`, which may be truncated.
    fn format_name(&self, bucket_name: &[u8]) -> String {
        let mut name = self.quota_name.clone();
        let mut append_field = |part: &str, value: Option<&str>| {
            let value = value.and_then(quote_word).unwrap_or(REDACTED.into());
            let part = quote_word(part).unwrap_or(REDACTED.into());
            name += &format!(" {part}={value}");
        };

        let encoded = bucket_name.get(self.prefix_len..).unwrap_or_default();
        let mut encoded = encoded.strip_prefix(b"cors/").unwrap_or(encoded);
        while let Some((part, value)) = KeyPart::decode_from(&mut encoded) {
            let part = match part {
                KeyPart::Constant => continue,
                KeyPart::PathParameter(label) if label == "token" && self.uses_bearer => {
                    KeyPart::Bearer
                }
                part => part,
            };
            let text = value.and_then(|value| format_public_value(&part, value));
            append_field(&part.to_string(), text.as_deref());
        }
        if let Some(plan_name) = &self.plan_name {
            append_field("plan", Some(plan_name));
        }
        name
    }
}

/// Returns `value` as `r-ctl` accepts it for `part`, unless it may be a secret.
fn format_public_value<'a>(part: &KeyPart, value: &'a [u8]) -> Option<Cow<'a, str>> {
    let text = match part {
        KeyPart::Address => {
            let address = <[u8; 4]>::try_from(value)
                .map(IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(value).map(IpAddr::from));
            return Some(address.ok()?.to_string().into());
        }
        KeyPart::Bearer => None,
        KeyPart::Identity | KeyPart::Route | KeyPart::Constant => str::from_utf8(value).ok(),
        KeyPart::Header(name) if name == http::header::HOST => str::from_utf8(value).ok(),
        KeyPart::Header(name) => get_public_value(name.as_str(), value),
        KeyPart::PathParameter(name) | KeyPart::QueryParameter(name) => {
            get_public_value(name, value)
        }
    };
    text.map(Cow::from)
}

/// Quotes `word` for a shell if necessary. No quoting makes a control character safe to paste.
fn quote_word(word: &str) -> Option<Cow<'_, str>> {
    shlex::try_quote(word)
        .ok()
        .filter(|_| !word.contains(char::is_control))
}
