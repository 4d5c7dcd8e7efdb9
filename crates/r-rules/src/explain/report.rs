//! The result of an explanation. The field and variant names are those of `r-ctl explain --json`.

use r_client::{Bucket, Guard};
use serde::Serialize;

/// The limits that apply to one caller, and whether any of them would refuse its next request.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The summary of `throttled_by`.
    pub verdict: Verdict,
    /// The enforced limits and guards that would refuse: first those without a condition, each
    /// group with the longest wait first.
    pub throttled_by: Vec<Throttle>,
    /// The rules, in the order of the file.
    pub rules: Vec<RuleReport>,
}

/// Whether the caller's next request would be refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The usage has not been read.
    Unknown,
    /// No limit that could be read would refuse it.
    NotThrottled,
    /// A limit would refuse it under a [condition](Throttle::condition).
    PossiblyThrottled,
    /// A limit would refuse it.
    Throttled,
}

/// A limit or guard that would refuse the caller's next request.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Throttle {
    /// The name of the rule.
    pub rule: String,
    /// The name of the limit, or `None` for the rule's guard.
    pub limit: Option<String>,
    /// Whether resetting the caller ends the refusal.
    pub resettable: bool,
    /// The time until the request fits, or `None` if it never will.
    pub retry_after_ms: Option<u64>,
    /// What the query does not say and must be true, such as `the caller has plan "pro"`.
    pub condition: Option<String>,
}

/// How one rule treats the caller.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct RuleReport {
    /// The name of the rule.
    pub name: String,
    /// Whether the rule applies.
    pub state: RuleState,
    /// Why it has that state, as a phrase.
    pub reason: String,
    /// Whether the rule only logs its refusals.
    pub shadow: bool,
    /// The environment variable that replaced the rule's limit or turned it off.
    pub variable: Option<String>,
    /// The rule's `key`.
    pub key: String,
    /// The key parts that the query must add to show the remaining limits of the rule.
    pub missing_parts: Vec<String>,
    /// The parts of earlier alternatives of the key, which the caller is assumed not to send.
    pub assumed_absent_parts: Vec<String>,
    /// One tier if the query determines it. Otherwise the rule's own, followed by the plans'.
    pub tiers: Vec<TierReport>,
    /// The plans that are omitted from `tiers`, because the caller has no usage under them.
    pub unused_plans: Vec<String>,
    /// The rule's latency guard.
    pub guard: Option<GuardReport>,
}

/// Whether a rule applies to the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleState {
    /// It applies.
    Applies,
    /// The query lacks [`RuleReport::missing_parts`], so the caller's bucket is unknown.
    NeedsParts,
    /// It does not match the request or the caller.
    NoMatch,
    /// The caller's address is exempt.
    Exempt,
    /// The rule or the whole table is turned off.
    Off,
    /// It refuses the request whatever the usage, because the request has no single key.
    InvalidRequest,
}

/// The limits that one `limit`, plan or override gives the caller.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct TierReport {
    /// The setting that has the limits.
    pub source: TierSource,
    /// The plans that have these limits.
    pub plans: Vec<String>,
    /// Whether the setting is `unlimited`. The rule's slots still apply.
    pub unlimited: bool,
    /// The limits and slots.
    pub limits: Vec<LimitReport>,
}

/// The setting that selects a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TierSource {
    /// The rule's own `limit`.
    Rule,
    /// An entry of `plans`.
    Plan,
    /// An entry of `overrides`.
    Override,
    /// The limit on CORS preflights.
    Preflight,
}

/// One bucket of the caller.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct LimitReport {
    /// The name in response headers, with `.lockout` for the bucket that counts responses.
    pub name: String,
    /// The pattern, if the key has `route`.
    pub route: Option<String>,
    /// Who is charged to the bucket.
    pub scope: Scope,
    /// When used tokens are freed.
    #[serde(flatten)]
    pub kind: LimitKind,
    /// The number of tokens or slots.
    pub limit: u64,
    /// The number of tokens that a request needs.
    pub cost: u64,
    /// The duration of the lockout that this limit starts.
    pub block_for_ms: Option<u64>,
    /// `None` until the usage is read.
    pub usage: Option<Usage>,
    #[serde(skip)]
    pub(super) bucket: Bucket,
    /// The same bucket with its limit lowered by `cost`. A read of it is refused until a request
    /// fits, so it gives that time without charging. `None` if that time follows from `bucket`.
    #[serde(skip)]
    pub(super) wait_probe: Option<Bucket>,
}

/// Who shares a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// The requests with the caller's key.
    Caller,
    /// The requests from the caller's address.
    Address,
    /// All callers of the rule, route or host. Resetting a caller leaves it unchanged.
    Shared,
}

/// How a limit counts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum LimitKind {
    /// A token is freed one window after its grant.
    Sliding {
        /// The length of the window.
        window_ms: u64,
    },
    /// All tokens are freed when the period ends.
    Calendar {
        /// `day`, `month` and so on.
        period: &'static str,
        /// The IANA name of the period's time zone.
        time_zone: &'static str,
    },
    /// A slot is freed when its request ends.
    Slots,
}

/// The state of one bucket in the fleet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The tokens used, or the slots held.
    pub used: u64,
    /// The tokens or slots that are left.
    pub remaining: u64,
    /// The tokens used above the limit.
    pub debt: u64,
    /// Whether the bucket would refuse the next request.
    pub refuses: bool,
    /// The time until the next request fits: 0 if it fits now, and `None` if it never will. For
    /// slots it is an estimate, because a request can end at any time.
    pub retry_after_ms: Option<u64>,
    /// The time until all used tokens are freed.
    pub empty_after_ms: u64,
    /// The time until the lockout ends, if there is one.
    pub locked_out_ms: Option<u64>,
}

/// A rule's latency guard, which all callers share.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct GuardReport {
    /// The latency at or above which the guard refuses.
    pub threshold_ms: u64,
    /// `None` until the usage is read.
    pub usage: Option<GuardUsage>,
    #[serde(skip)]
    pub(super) guard: Guard,
}

/// The state of a guard's tracker.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct GuardUsage {
    /// The tracker's latency. It is 0 while the tracker has too few samples.
    pub latency_ms: u64,
    /// Whether the guard would refuse the next request.
    pub refuses: bool,
    /// If it refuses, the time after which its current samples have expired.
    pub retry_after_ms: u64,
}

impl Explanation {
    /// Iterates over the limits of every tier of every rule.
    pub fn iter_limits(&self) -> impl Iterator<Item = &LimitReport> {
        let tiers = self.rules.iter().flat_map(|rule| &rule.tiers);
        tiers.flat_map(|tier| &tier.limits)
    }
}

impl LimitReport {
    /// Whether resetting the caller resets this limit. Freeing the slot of a running request would
    /// admit more than `max_concurrent`.
    pub fn is_resettable(&self) -> bool {
        self.scope != Scope::Shared && self.kind != LimitKind::Slots
    }

    /// Whether the bucket has used tokens or a lockout.
    pub fn has_usage(&self) -> bool {
        let usage = self.usage.as_ref();
        usage.is_some_and(|usage| usage.used > 0 || usage.locked_out_ms.is_some())
    }
}
