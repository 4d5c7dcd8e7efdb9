//! The state that a limiter shares with its clones and its background tasks.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use r_client::{Client, Decision, Tracker};

use crate::error::{EvaluationError, RulesError};
use crate::key_names::track_names;
use crate::log::ThrottledLog;
use crate::plan::Plan;
use crate::rules::Rules;
use crate::sample_filter::SampleFilter;
use crate::startup_check::validate_for_client;
use crate::stats::{RuleCounters, RuleOutcome};

pub struct LimiterState {
    pub client: Client,
    pub rules: Rules,
    pub log: ThrottledLog,
    /// Whether the rules or the client have `report_keys`.
    pub reports_keys: bool,
    /// The counters of each rule, by rule index.
    pub counters: Vec<Arc<RuleCounters>>,
    /// See [`LimiterStats::unreadable_addresses`](crate::LimiterStats::unreadable_addresses).
    pub unreadable_address_count: Arc<AtomicU64>,
    /// One filter for the tracker of each guard.
    pub sample_filters: HashMap<Tracker, SampleFilter>,
}

impl LimiterState {
    /// Validates `rules` for `client`. A rule shares its counters with the rule of the same name in
    /// `previous`.
    pub fn new(client: Client, rules: Rules, previous: Option<&Self>) -> Result<Self, RulesError> {
        validate_for_client(&rules, &client)?;
        let table = &rules.table;
        if !table.enabled {
            tracing::warn!(namespace = table.namespace, "rate limiting is disabled");
        }

        let reports_keys = table.report_keys || client.reports_keys();
        if !reports_keys {
            // Previous rules may have had the setting.
            client.clear_names();
        }

        let find_counters = |rule_name| {
            let previous = previous?;
            let rule_index = previous.rules.find_rule_index(rule_name)?;
            Some(Arc::clone(&previous.counters[rule_index]))
        };
        let counters = table
            .rules
            .iter()
            .map(|rule| find_counters(&rule.name).unwrap_or_default())
            .collect();
        let guards = rules.compiled.iter().flat_map(|compiled| &compiled.guard);
        let sample_filters = guards
            .map(|guard| (guard.tracker().clone(), SampleFilter::default()))
            .collect();
        Ok(Self {
            unreadable_address_count: previous
                .map_or_default(|previous| Arc::clone(&previous.unreadable_address_count)),
            sample_filters,
            log: ThrottledLog::new(table.rules.len()),
            reports_keys,
            client,
            rules,
            counters,
        })
    }

    /// Counts `decision` for each rule of `plan`, and with `report_keys` for each bucket.
    /// `plan_name` is the caller's plan.
    pub fn count_decision(&self, plan: &Plan, decision: &Decision, plan_name: Option<&str>) {
        if self.reports_keys {
            track_names(&self.client, &self.rules, plan, decision, plan_name);
        }
        for &rule_index in &plan.rule_indices {
            let rule_index = usize::from(rule_index);
            let outcome = if decision.is_granted() {
                RuleOutcome::Granted
            } else if self.rules.table.rules[rule_index].shadow {
                RuleOutcome::WouldRefuse
            } else if plan.is_refused_by_rule(decision, rule_index) {
                RuleOutcome::Refused
            } else {
                RuleOutcome::RefusedByOtherRule
            };
            self.counters[rule_index].increment(outcome);
        }
    }

    /// Counts a `plan` that could not be decided for each of its rules.
    pub fn count_error(&self, plan: &Plan) {
        for &rule_index in &plan.rule_indices {
            let rule_index = usize::from(rule_index);
            let outcome = match plan.error {
                _ if self.rules.table.rules[rule_index].shadow => RuleOutcome::WouldRefuse,
                Some((_, failed_index)) if failed_index != rule_index => {
                    RuleOutcome::RefusedByOtherRule
                }
                Some((EvaluationError::OldServer, _)) => RuleOutcome::Refused,
                _ => RuleOutcome::Error,
            };
            self.counters[rule_index].increment(outcome);
        }
    }
}
