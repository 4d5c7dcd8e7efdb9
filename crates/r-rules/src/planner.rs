//! Builds the plans of a request from the rules that match it.

use std::sync::Arc;

use http::Method;
use r_client::Client;

use crate::compiled::DEFAULT_TIER_INDEX;
use crate::config::key::KeyPart;
use crate::config::limits::Limits;
use crate::config::proxies::{ForwardingError, resolve_client_address};
use crate::config::table::Rule;
use crate::error::RulesError;
use crate::key_value::get_key_value;
use crate::matching::{find_matching_rules, find_route_matches};
use crate::plan::{Plan, TierId};
use crate::request::address::AddressKey;
use crate::request::cors::is_cors_preflight;
use crate::request::info::RequestInfo;
use crate::rules::Rules;
use crate::tier::Tier;

/// A condition of one matching rule that the limiter logs or counts.
pub enum RuleEvent<'a> {
    /// The client address is exempt, so the rule is in no plan.
    Exempt,
    /// The rule has `plans`, and this one is not among them.
    UnknownPlan(&'a str),
    /// The request's custom limits for the rule are ignored for this reason.
    InvalidCustomLimits(RulesError),
}

/// Returns one plan for all the enforced rules that match `request`, and a separate plan for each
/// matching shadow rule. Calls `on_event` with the rule's index for each [`RuleEvent`].
pub fn build_plans(
    rules: &Rules,
    client: &Client,
    request: &RequestInfo,
    on_event: impl Fn(usize, RuleEvent),
) -> (Plan, Vec<Plan>) {
    let mut enforced_plan = Plan::default();
    let mut shadow_plans = Vec::new();

    let table = &rules.table;
    let path = request.parse_path();
    let rule_indices = find_matching_rules(table, request, &path);
    if rule_indices.is_empty() {
        return (enforced_plan, shadow_plans);
    }

    let client_address = resolve_client_address(table.proxies.as_ref(), request);
    enforced_plan.forwarding_error = client_address.and_then(|client| client.error);
    let address = client_address.map(|client| AddressKey::new(client.address, table.ipv6_prefix));
    // An exempt proxy must not exempt a client whose address cannot be parsed.
    let client_address = client_address
        .filter(|client| client.error != Some(ForwardingError::Invalid))
        .map(|client| client.address);
    let is_preflight = is_cors_preflight(request);
    let address = address.as_ref();
    for rule_index in rule_indices {
        let rule = &table.rules[rule_index];
        if client_address.is_some_and(|address| table.is_exempt(rule, address)) {
            on_event(rule_index, RuleEvent::Exempt);
            continue;
        }

        let plan = if rule.shadow {
            shadow_plans.push_mut(Plan::default())
        } else {
            &mut enforced_plan
        };
        let value_getters = find_route_matches(rule, &path)
            .into_iter()
            .map(|route| move |part: &KeyPart| get_key_value(part, request, address, route));
        plan.rule_indices.push(rule_index as u16);
        if is_preflight && rule.methods != [Method::OPTIONS] {
            plan.add_preflight_buckets(rules, rule_index, value_getters);
            continue;
        }
        let tier_id = select_caller_tier(rules, client, rule_index, request, &on_event);
        plan.add_buckets(rules, &tier_id, value_getters, Some(request));
        plan.add_guard(rules, rule_index);
    }
    (enforced_plan, shadow_plans)
}

/// Returns the tier of the request's custom limits, or else of its plan, or else of `limit`.
fn select_caller_tier(
    rules: &Rules,
    client: &Client,
    rule_index: usize,
    request: &RequestInfo,
    on_event: impl Fn(usize, RuleEvent),
) -> TierId {
    let rule = &rules.table.rules[rule_index];
    let custom_limits = request.custom_limits.filter(|_| rule.limit.is_some());
    if let Some(limits) = custom_limits.and_then(|limits| limits.get(&rule.name)) {
        match build_custom_tier(rule, limits, client) {
            Ok(tier) => {
                return TierId::Custom {
                    rule_index: rule_index as u16,
                    tier: Arc::new(tier),
                };
            }
            Err(error) => on_event(rule_index, RuleEvent::InvalidCustomLimits(error)),
        }
    }

    let compiled = &rules.compiled[rule_index];
    if let Some(plan_name) = request.plan
        && !compiled.plans.is_empty()
    {
        match compiled.find_plan_tier(plan_name) {
            Some(tier_index) => return TierId::new(rule_index, tier_index),
            None => on_event(rule_index, RuleEvent::UnknownPlan(plan_name)),
        }
    }
    TierId::new(rule_index, DEFAULT_TIER_INDEX)
}

fn build_custom_tier(rule: &Rule, limits: &Limits, client: &Client) -> Result<Tier, RulesError> {
    let tier = Tier::new(rule, limits)?;
    tier.validate_for_client(rule, client)
        .map_err(RulesError::new)?;
    Ok(tier)
}
