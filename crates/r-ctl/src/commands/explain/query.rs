//! A caller as the words of a command line describe it, and the calls that explain or reset it.

use anyhow::{Context, Result, ensure};
use hyper::Method;
use r_client::Client;
use r_rules::Rules;
use r_rules::explain::{Explanation, Query};

use crate::connection::finish_call;
use crate::key_parts::{KeyValue, to_pairs};

/// What is known about a caller. It has no `Debug`, because its values may be secrets.
#[derive(Default)]
pub struct CallerQuery {
    /// The only rule to explain or reset, or `None` for all.
    pub rule_name: Option<String>,
    /// The caller's key parts, and its plan.
    pub key_values: Vec<KeyValue>,
    /// A method, and a path or URL.
    pub request: Option<(Method, String)>,
}

impl CallerQuery {
    /// Parses `[RULE] [PART=VALUE]... [[METHOD] PATH]`, in any order. `RULE` may also be the name
    /// of one of its limits, such as `api.1h`. No error quotes a word.
    pub fn parse(rules: &Rules, words: &[String]) -> Result<Self> {
        let mut query = Self::default();
        let mut method = None;
        let mut target = None;
        for (index, word) in words.iter().enumerate() {
            if is_request_target(word) {
                ensure!(target.replace(word).is_none(), "expected only one path");
            } else if word.contains('=') {
                query.key_values.push(KeyValue::parse(word)?);
            } else if let Some(name) = find_rule_name(rules, word) {
                let previous = query.rule_name.replace(name.to_owned());
                ensure!(previous.is_none(), "expected only one rule name");
            } else {
                let precedes_target = words
                    .get(index + 1)
                    .is_some_and(|next| is_request_target(next));
                let parsed = word
                    .to_ascii_uppercase()
                    .parse()
                    .ok()
                    .filter(|_| precedes_target);
                method = Some(parsed.with_context(|| {
                    format!(
                        "word {} after the rules file is not PART=VALUE (such as identity=42), the \
                         name of a rule, or a method that is followed by a path",
                        index + 1
                    )
                })?);
            }
        }
        query.request = target.map(|target| (method.unwrap_or(Method::GET), target.clone()));
        Ok(query)
    }

    /// Returns the rules and limits that apply, without their usage. It does no I/O.
    pub fn list_limits(&self, rules: &Rules) -> Result<Explanation> {
        let request = self.request.as_ref();
        Ok(rules.explain(&Query {
            key_values: &to_pairs(&self.key_values),
            request: request.map(|(method, target)| (method, target.as_str())),
            rule_name: self.rule_name.as_deref(),
        })?)
    }
}

/// Returns the report that `r-ctl explain --json` prints. It charges nothing.
pub async fn explain_caller(
    rules: &Rules,
    query: &CallerQuery,
    client: &Client,
) -> Result<Explanation> {
    let mut explanation = query.list_limits(rules)?;
    finish_call(client, explanation.read_usage(client).await).await?;
    Ok(explanation)
}

/// Resets the caller's limits and lockouts under every rule that applies, or under
/// `query.rule_name`. Slots and shared limits are unchanged. Returns the number of tokens freed.
pub async fn reset_caller(rules: &Rules, query: &CallerQuery, client: &Client) -> Result<u64> {
    let explanation = query.list_limits(rules)?;
    ensure!(
        explanation.iter_limits().any(|limit| limit.is_resettable()),
        "no limit of this caller alone applies, so there is nothing to reset"
    );
    finish_call(client, explanation.reset_caller(client).await).await
}

fn is_request_target(word: &str) -> bool {
    let scheme = word
        .split_once("://")
        .map(|(scheme, _)| scheme.to_ascii_lowercase());
    word.starts_with('/') || matches!(scheme.as_deref(), Some("http" | "https"))
}

fn find_rule_name<'a>(rules: &Rules, word: &'a str) -> Option<&'a str> {
    let name = word.split('.').next()?;
    rules
        .table()
        .rules
        .iter()
        .any(|rule| rule.name == name)
        .then_some(name)
}
