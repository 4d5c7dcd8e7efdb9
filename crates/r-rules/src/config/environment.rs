//! Environment variables that override the rules file.
//!
//! - `RATELIMITLY_LIMITS` is `on` or `off`, and replaces `enabled`.
//! - `RATELIMITLY_REPORT_KEYS` is `on` or `off`, and replaces `report_keys`.
//! - `RATELIMITLY_LIMIT_{NAMESPACE}__{RULE}` is `LIMIT`, `off`, or one or more `LIMIT/WINDOW`
//!   separated by commas.

use super::limits::Limits;
use super::table::Table;
use super::validate::validate_rule;
use super::values::{Rate, parse_limit, to_env_name};
use crate::error::RulesError;

const ENABLED_VARIABLE: &str = "RATELIMITLY_LIMITS";
const REPORT_KEYS_VARIABLE: &str = "RATELIMITLY_REPORT_KEYS";

/// A variable that changed the table's limits.
#[derive(Clone, Debug)]
pub struct AppliedVariable {
    pub name: String,
    /// The index of the rule that it changed, or `None` if it replaced `enabled`.
    pub rule_index: Option<usize>,
}

/// Applies the overrides among `variables` to `table`, and returns those that affect limits.
/// Variables with an empty value are ignored.
pub fn apply_overrides(
    table: &mut Table,
    variables: impl IntoIterator<Item = (String, String)>,
) -> Result<Vec<AppliedVariable>, RulesError> {
    // A valid name has no consecutive underscores, so the prefix matches only this namespace.
    let rule_prefix = format!("RATELIMITLY_LIMIT_{}__", to_env_name(&table.namespace));

    let mut applied_variables = Vec::new();
    for (name, value) in variables {
        let value = value.trim();
        if value.is_empty() {
            continue;
        }
        let result = if let Some(env_name) = name.strip_prefix(&rule_prefix) {
            override_rule(table, env_name, value).map(Some)
        } else if name == ENABLED_VARIABLE {
            parse_on_off(value)
                .map(|is_enabled| table.enabled = is_enabled)
                .map(|()| None)
        } else if name == REPORT_KEYS_VARIABLE {
            table.report_keys = parse_on_off(value).map_err(|error| error.with_location(&name))?;
            continue;
        } else {
            continue;
        };
        let rule_index = result.map_err(|error| error.with_location(name.escape_debug()))?;
        applied_variables.push(AppliedVariable { name, rule_index });
    }
    Ok(applied_variables)
}

/// Disables the rule that `env_name` names, or replaces its limit. Returns the rule's index.
fn override_rule(table: &mut Table, env_name: &str, value: &str) -> Result<usize, RulesError> {
    let (rule_index, rule) = table
        .rules
        .iter_mut()
        .enumerate()
        .find(|(_, rule)| to_env_name(&rule.name) == env_name)
        .ok_or_else(|| RulesError::new("no rule matches this variable name"))?;
    if value.eq_ignore_ascii_case("off") {
        rule.disable();
        return Ok(rule_index);
    }

    let Some(old_limits) = &rule.limit else {
        return Err(RulesError::new(
            "the rule has no limit, so the only valid value is off",
        ));
    };
    rule.limit = Some(match old_limits.as_slice() {
        _ if value.contains('/') => Limits::parse_list(value.split([',', ';']))?,
        &[rate] => {
            let limit = parse_limit(value)?;
            Rate { limit, ..rate }.into()
        }
        _ => {
            return Err(RulesError::new(
                "the rule does not have exactly one window, so write each limit: 20/s,1000/h",
            ));
        }
    });
    validate_rule(rule, &[])?;
    Ok(rule_index)
}

fn parse_on_off(value: &str) -> Result<bool, RulesError> {
    match value.to_ascii_lowercase().as_str() {
        "on" | "true" | "1" => Ok(true),
        "off" | "false" | "0" => Ok(false),
        _ => Err(RulesError::new("expected on or off")),
    }
}
