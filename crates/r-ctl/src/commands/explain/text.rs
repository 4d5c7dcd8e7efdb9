//! The text that `explain` prints: the verdict, then each rule that applies, then the others.

use r_rules::explain::{
    Explanation, GuardReport, LimitKind, LimitReport, RuleReport, RuleState, Scope, Throttle,
    TierReport, TierSource, Usage, Verdict,
};

use crate::output::{escape_text, format_duration_ms};

/// Formats `explanation`. `reset_hint` says how to reset the caller.
pub fn format_explanation(explanation: &Explanation, reset_hint: &str) -> String {
    let (applying_rules, other_rules): (Vec<_>, Vec<_>) = explanation
        .rules
        .iter()
        .partition(|rule| !rule.tiers.is_empty() || rule.guard.is_some());

    let mut paragraphs = vec![format_verdict(explanation, reset_hint)];
    paragraphs.extend(applying_rules.into_iter().map(format_rule));
    paragraphs.push(other_rules.into_iter().map(format_other_rule).collect());
    paragraphs.retain(|lines| !lines.is_empty());

    let mut text = String::new();
    for lines in paragraphs {
        for line in lines {
            text += &escape_text(&line);
            text.push('\n');
        }
        text.push('\n');
    }
    text
}

fn format_verdict(explanation: &Explanation, reset_hint: &str) -> Vec<String> {
    let mut lines: Vec<_> = explanation
        .throttled_by
        .iter()
        .map(format_throttle)
        .collect();
    let iter_enforced_rules = |state| {
        let rules = explanation.rules.iter();
        rules.filter(move |rule| rule.state == state && !rule.shadow)
    };
    for rule in iter_enforced_rules(RuleState::InvalidRequest) {
        lines.push(format!("Rejected by {}: {}.", rule.name, rule.reason));
    }

    if explanation.verdict == Verdict::NotThrottled && lines.is_empty() {
        let rules = explanation.rules.iter();
        lines.push(
            match rules.filter(|rule| !rule.missing_parts.is_empty()).count() {
                0 => "Not throttled.".into(),
                1 => "Not throttled by the limits below, but 1 rule needs more key parts.".into(),
                count => format!(
                    "Not throttled by the limits below, but {count} rules need more key parts."
                ),
            },
        );
    }
    if explanation
        .throttled_by
        .iter()
        .any(|throttle| throttle.resettable)
    {
        lines.push(format!("To free the caller: {reset_hint}"));
    }
    lines
}

fn format_throttle(throttle: &Throttle) -> String {
    let cause = match &throttle.limit {
        Some(name) => name.clone(),
        None => format!("the latency guard of {}", throttle.rule),
    };
    let wait = match throttle.retry_after_ms {
        Some(wait_ms) => format!("retry in {}", format_wait(wait_ms)),
        None => "a request never fits".into(),
    };
    match &throttle.condition {
        Some(condition) => format!("Throttled by {cause} if {condition}: {wait}."),
        None => format!("Throttled by {cause}: {wait}."),
    }
}

fn format_rule(rule: &RuleReport) -> Vec<String> {
    let mut lines = vec![format!("{}: {}; key {}", rule.name, rule.reason, rule.key)];
    if rule.shadow {
        lines.push("  shadow rule: it logs, and refuses nothing".into());
    }
    if let Some(variable) = &rule.variable {
        lines.push(format!("  its own limit is set by {variable}"));
    }
    if !rule.assumed_absent_parts.is_empty() {
        lines.push(format!(
            "  for requests with no {}",
            rule.assumed_absent_parts.join(" or ")
        ));
    }

    let is_plan_unknown = rule.tiers.len() > 1 || !rule.unused_plans.is_empty();
    for tier in &rule.tiers {
        let suffix = if tier.unlimited { ": unlimited" } else { "" };
        lines.push(format!("  {}{suffix}", format_tier_source(tier)));
        lines.extend(
            tier.limits
                .iter()
                .map(|limit| format!("    {}", format_limit(limit))),
        );
    }
    if !rule.unused_plans.is_empty() {
        lines.push(format!(
            "  no usage under plan {}",
            rule.unused_plans.join(", ")
        ));
    }
    if is_plan_unknown {
        lines.push("  only the service knows the caller's plan: add plan=NAME".into());
    }
    lines.extend(rule.guard.as_ref().map(format_guard));
    if !rule.missing_parts.is_empty() {
        lines.push(format!(
            "  for its other limits, {}",
            format_missing_parts(rule)
        ));
    }
    lines
}

/// Formats a rule that has no limit or guard to show.
fn format_other_rule(rule: &RuleReport) -> String {
    let RuleReport { name, reason, .. } = rule;
    match (rule.state, &rule.variable) {
        (RuleState::NeedsParts, _) => format!("{name}: {reason}; {}", format_missing_parts(rule)),
        (RuleState::NoMatch, _) => format!("{name}: no match: {reason}"),
        (RuleState::Off, Some(variable)) => format!("{name}: {reason} by {variable}"),
        _ => format!("{name}: {reason}"),
    }
}

fn format_missing_parts(rule: &RuleReport) -> String {
    let arguments: Vec<_> = rule
        .missing_parts
        .iter()
        .map(|part| format!("{part}=VALUE"))
        .collect();
    format!("add {}", arguments.join(" "))
}

fn format_tier_source(tier: &TierReport) -> String {
    let plans = tier.plans.join(", ");
    match tier.source {
        TierSource::Rule if plans.is_empty() => "the rule's own limit".into(),
        TierSource::Rule => format!("the rule's own limit, and plan {plans}"),
        TierSource::Plan => format!("plan {plans}"),
        TierSource::Override => "an override for this caller".into(),
        TierSource::Preflight => "the limit on CORS preflights".into(),
    }
}

fn format_limit(limit: &LimitReport) -> String {
    let mut settings = vec![match limit.kind {
        LimitKind::Sliding { window_ms } => {
            format!("{} per {}", limit.limit, format_duration_ms(window_ms))
        }
        LimitKind::Calendar { period, time_zone } => {
            format!("{} per calendar {period} in {time_zone}", limit.limit)
        }
        LimitKind::Slots => format!("{} at once", limit.limit),
    }];
    if limit.cost > 1 {
        settings.push(format!("cost {}", limit.cost));
    }
    settings.extend(
        limit
            .block_for_ms
            .map(|duration_ms| format!("lockout {}", format_duration_ms(duration_ms))),
    );
    settings.extend(limit.route.as_ref().map(|route| format!("on {route}")));
    match limit.scope {
        Scope::Caller => {}
        Scope::Address => settings.push("for the address".into()),
        Scope::Shared => settings.push("shared by all callers".into()),
    }

    let heading = format!("{} ({})", limit.name, settings.join(", "));
    match &limit.usage {
        Some(usage) => format!("{heading}: {}", format_usage(limit, usage)),
        None => heading,
    }
}

fn format_usage(limit: &LimitReport, usage: &Usage) -> String {
    let Usage {
        used, remaining, ..
    } = usage;
    if limit.kind == LimitKind::Slots {
        return format!("{used} held by running requests, {remaining} free");
    }

    let mut text = format!("{used} used, {remaining} left");
    if usage.debt > 0 {
        text += &format!(", {} over the limit", usage.debt);
    }
    if let Some(lockout_ms) = usage.locked_out_ms {
        text += &format!(", locked out for {}", format_wait(lockout_ms));
    }
    match usage.retry_after_ms {
        Some(0) => {}
        Some(wait_ms) => text += &format!("; next request in {}", format_wait(wait_ms)),
        None => text += "; a request never fits",
    }
    if usage.empty_after_ms > 0 {
        text += &format!("; all back in {}", format_wait(usage.empty_after_ms));
    }
    text
}

fn format_guard(guard: &GuardReport) -> String {
    let threshold = format_duration_ms(guard.threshold_ms);
    let heading = format!("  guard (latency below {threshold}, shared by all callers)");
    match guard.usage {
        Some(usage) => {
            let outcome = if usage.refuses { "refuses" } else { "passes" };
            format!("{heading}: {outcome} at {} ms", usage.latency_ms)
        }
        None => heading,
    }
}

/// Formats `wait_ms`, rounded up to whole seconds.
fn format_wait(wait_ms: u64) -> String {
    format_duration_ms(wait_ms.next_multiple_of(1000))
}
