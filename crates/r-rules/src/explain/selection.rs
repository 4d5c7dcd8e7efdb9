//! Decides whether each rule applies to a caller, and says why.

use std::borrow::Cow;

use http::Method;

use super::caller::Caller;
use super::limits::{LimitLister, ValueGetter};
use super::report::{GuardReport, RuleReport, RuleState};
use crate::compiled::DEFAULT_TIER_INDEX;
use crate::config::key::KeyPart;
use crate::config::pattern::Pattern;
use crate::config::table::Rule;
use crate::config::values::Callers;
use crate::error::EvaluationError;
use crate::key_value::get_key_value;
use crate::matching::{
    Mismatch, explain_mismatch, find_matching_rules, find_possible_match, find_route_matches,
};
use crate::plan::{Plan, TierId};
use crate::request::cors::is_cors_preflight;
use crate::request::info::RequestInfo;
use crate::request::path::RequestPath;
use crate::rules::Rules;

/// The caller's request, and the rules that match it.
struct MatchedRequest<'a> {
    info: RequestInfo<'a>,
    path: RequestPath<'a>,
    rule_indices: Vec<usize>,
}

/// Returns the report of each rule in `rule_indices`.
pub fn explain_rules(rules: &Rules, caller: &Caller, rule_indices: &[usize]) -> Vec<RuleReport> {
    let request = caller.to_request().map(|info| {
        let path = info.parse_path();
        let rule_indices = find_matching_rules(&rules.table, &info, &path).to_vec();
        MatchedRequest {
            info,
            path,
            rule_indices,
        }
    });
    rule_indices
        .iter()
        .map(|&rule_index| explain_rule(rules, rule_index, caller, request.as_ref()))
        .collect()
}

fn explain_rule(
    rules: &Rules,
    rule_index: usize,
    caller: &Caller,
    request: Option<&MatchedRequest>,
) -> RuleReport {
    let rule = &rules.table.rules[rule_index];
    let (state, reason) = find_state(rules, rule_index, caller, request);
    // If the table is off, only the variable that did so is relevant.
    let variable_target = rules.table.enabled.then_some(rule_index);
    let variable = rules
        .applied_variables
        .iter()
        .find(|variable| variable.rule_index == variable_target);
    let mut report = RuleReport {
        name: rule.name.clone(),
        state,
        reason,
        shadow: rule.shadow,
        variable: variable.map(|variable| variable.name.clone()),
        key: rule.key.to_string(),
        missing_parts: Vec::new(),
        assumed_absent_parts: Vec::new(),
        tiers: Vec::new(),
        unused_plans: Vec::new(),
        guard: None,
    };
    if state == RuleState::NeedsParts {
        report.missing_parts.push(KeyPart::Identity.to_string());
    }
    if state != RuleState::Applies {
        return report;
    }

    let is_preflight = request.is_some_and(|request| is_cors_preflight(&request.info))
        && rule.methods != [Method::OPTIONS];
    let value_getters = build_value_getters(rule, caller, request);
    if let Some(request) = request
        && !is_preflight
        && let Some(reason) = find_key_error(rules, rule_index, &value_getters, &request.info)
    {
        report.state = RuleState::InvalidRequest;
        report.reason = reason.to_owned();
        return report;
    }

    if rule.has_quota() {
        let lister = LimitLister {
            rules,
            rule_index,
            caller,
            has_request: request.is_some(),
            is_preflight,
        };
        for get_value in &value_getters {
            lister.add_limits(get_value, &mut report);
        }
    }
    let guard = rules.compiled[rule_index]
        .guard
        .clone()
        .filter(|_| !is_preflight);
    report.guard = guard.map(|guard| GuardReport {
        threshold_ms: guard.threshold().as_millis() as u64,
        usage: None,
        guard,
    });
    report
}

fn find_state(
    rules: &Rules,
    rule_index: usize,
    caller: &Caller,
    request: Option<&MatchedRequest>,
) -> (RuleState, String) {
    let table = &rules.table;
    let rule = &table.rules[rule_index];
    if !table.enabled {
        return (RuleState::Off, "all rules are turned off".into());
    }
    if !rule.has_quota() && rule.guard.is_none() {
        return (RuleState::Off, "the rule is turned off".into());
    }

    let mismatch = match request {
        Some(request) if request.rule_indices.contains(&rule_index) => None,
        Some(request) => Some(explain_mismatch(
            table,
            rule_index,
            &request.info,
            &request.path,
        )),
        None => {
            (caller.has_identity() && !rule.callers.includes(true)).then_some(Mismatch::Callers)
        }
    };
    if let Some(mismatch) = mismatch {
        return (RuleState::NoMatch, describe_mismatch(rule, mismatch));
    }
    if caller
        .address
        .is_some_and(|address| table.is_exempt(rule, address))
    {
        return (RuleState::Exempt, "the address is exempt".into());
    }

    let is_identity_missing =
        request.is_none() && !caller.has_identity() && !rule.callers.includes(false);
    let state = if is_identity_missing {
        RuleState::NeedsParts
    } else {
        RuleState::Applies
    };
    (state, describe_match(rule, request))
}

/// Describes the requests that `rule` covers, or the pattern by which it matches `request`.
fn describe_match(rule: &Rule, request: Option<&MatchedRequest>) -> String {
    let (verb, paths) = match request.map(|request| find_possible_match(&rule.paths, &request.path))
    {
        _ if rule.paths.is_empty() => ("covers", "every path".to_owned()),
        Some(Some(pattern)) => ("matches", pattern.to_string()),
        _ => ("covers", join_patterns(&rule.paths)),
    };
    let mut text = match join_methods(rule).as_str() {
        "" => format!("{verb} {paths}"),
        methods => format!("{verb} {methods} {paths}"),
    };
    if !rule.hosts.is_empty() {
        text += &format!(" on {}", join_hosts(rule));
    }
    if rule.fallback {
        text += ", as a fallback";
    }
    text
}

fn describe_mismatch(rule: &Rule, mismatch: Mismatch) -> String {
    match mismatch {
        Mismatch::TableExclude => "the path is in the file's exclude".into(),
        Mismatch::Callers if rule.callers == Callers::Identified => {
            "it covers only callers with an identity".into()
        }
        Mismatch::Callers => "it covers only anonymous callers".into(),
        Mismatch::Hosts => format!("the host is not {}", join_hosts(rule)),
        Mismatch::Paths => format!("the path does not match {}", join_patterns(&rule.paths)),
        Mismatch::Methods => format!("the method is not {}", join_methods(rule)),
        Mismatch::Exclude => "the path is in the rule's exclude".into(),
        Mismatch::Fallback => "it is a fallback, and another limit matches".into(),
    }
}

fn join_patterns(patterns: &[Pattern]) -> String {
    let texts: Vec<_> = patterns.iter().map(Pattern::as_str).collect();
    texts.join(", ")
}

fn join_methods(rule: &Rule) -> String {
    let names: Vec<_> = rule.methods.iter().map(Method::as_str).collect();
    names.join(", ")
}

fn join_hosts(rule: &Rule) -> String {
    let names: Vec<_> = rule.hosts.iter().map(ToString::to_string).collect();
    names.join(", ")
}

/// Returns one getter for each route of the request or, without a request, for each route that has
/// its own bucket. A given value takes precedence over the request's.
fn build_value_getters<'a>(
    rule: &'a Rule,
    caller: &'a Caller,
    request: Option<&'a MatchedRequest>,
) -> Vec<ValueGetter<'a>> {
    let get_given_value = move |part: &KeyPart| caller.get_value(part).map(Cow::from);
    if let Some(request) = request {
        let routes = find_route_matches(rule, &request.path).into_iter();
        return routes
            .map(|route| -> ValueGetter {
                Box::new(move |part| {
                    let given_value = get_given_value(part).filter(|_| *part != KeyPart::Route);
                    given_value.or_else(|| get_key_value(part, &request.info, None, route))
                })
            })
            .collect();
    }

    let mut routes = Vec::new();
    if rule.key.uses_part(&KeyPart::Route) {
        routes.extend(
            rule.paths
                .iter()
                .map(|pattern| Some(pattern.as_str().as_bytes())),
        );
    }
    let given_route = caller.get_value(&KeyPart::Route);
    if routes.is_empty() {
        routes.push(None);
    } else if routes.contains(&given_route) {
        routes = vec![given_route];
    }
    routes
        .into_iter()
        .map(|route| -> ValueGetter {
            Box::new(move |part| match part {
                KeyPart::Constant => Some(Cow::default()),
                KeyPart::Route => route.map(Cow::from),
                _ => get_given_value(part),
            })
        })
        .collect()
}

/// Returns why a limiter rejects `request` without asking the fleet, if it does.
fn find_key_error(
    rules: &Rules,
    rule_index: usize,
    value_getters: &[ValueGetter],
    request: &RequestInfo,
) -> Option<&'static str> {
    let mut plan = Plan::default();
    let tier_id = TierId::new(rule_index, DEFAULT_TIER_INDEX);
    plan.add_buckets(rules, &tier_id, value_getters, Some(request));
    match plan.error? {
        (EvaluationError::RepeatedValue, _) => Some("a part of the key has several values"),
        (EvaluationError::AmbiguousPath, _) => Some("the path has too many normalizations"),
        _ => None,
    }
}
