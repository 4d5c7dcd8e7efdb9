//! Lists every limit that applies to one caller, reads their usage, and resets them.
//!
//! [`Rules::explain`] does no I/O. It uses the matching and planning code that a
//! [`Limiter`](crate::Limiter) uses, so it selects the same buckets.
//! [`Explanation::read_usage`] then queries the fleet without charging anything.
//!
//! An [`Explanation`] has the names of key parts, but never their values, which may be secrets.

mod caller;
mod key_selection;
mod limits;
mod report;
mod selection;
mod usage;
mod verdict;

pub use caller::Query;
pub use report::{
    Explanation, GuardReport, GuardUsage, LimitKind, LimitReport, RuleReport, RuleState, Scope,
    Throttle, TierReport, TierSource, Usage, Verdict,
};
pub use usage::read_buckets;

use crate::error::RulesError;
use crate::rules::Rules;
use caller::Caller;

impl Rules {
    /// Returns whether and why each rule applies to the caller in `query`, with its limits.
    ///
    /// # Errors
    ///
    /// Fails if a key part, its value or the request target is invalid, or if the rule does not
    /// exist. No error contains a value.
    pub fn explain(&self, query: &Query) -> Result<Explanation, RulesError> {
        let caller = Caller::parse(&self.table, query)?;
        let rule_indices = match query.rule_name {
            Some(name) => vec![self.require_rule_index(name)?],
            None => (0..self.table.rules.len()).collect(),
        };
        Ok(Explanation {
            verdict: Verdict::Unknown,
            throttled_by: Vec::new(),
            rules: selection::explain_rules(self, &caller, &rule_indices),
        })
    }
}
