//! The schema of the rules file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use http::{Method, StatusCode};
use r_client::{Guard, OnOutage, TimeZone, Tracker, TrackerSettings};
use serde::Deserialize;

use super::address_set::AddressSet;
use super::host_pattern::HostPattern;
use super::key::{Key, KeyPart};
use super::limits::Limits;
use super::pattern::Pattern;
use super::proxies::Proxies;
use super::reset::Reset;
use super::values::{self, AddressLimit, Callers, StatusRange};

/// The contents of a rules file, before validation.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Table {
    /// The prefix of all bucket and tracker names. Services share buckets and trackers only if they
    /// have the same namespace. Required.
    pub namespace: String,
    /// If false, every request is admitted. Default: true.
    pub enabled: bool,
    /// Paths that no rule applies to.
    pub exclude: Vec<Pattern>,
    /// Client addresses that no rule applies to.
    pub exempt: AddressSet,
    /// The proxies that are trusted to report the client address.
    pub proxies: Option<Proxies>,
    /// IPv6 addresses that share a prefix of this many bits count as one client. Default: 56.
    #[serde(deserialize_with = "values::deserialize_integer")]
    pub ipv6_prefix: u8,
    /// Whether responses to admitted requests also get the `RateLimit` headers. Default: true.
    pub headers_on_grants: bool,
    /// Whether to add the `X-RateLimit-*` headers. Default: false.
    pub x_ratelimit_headers: bool,
    /// Whether to send the fleet the keys of the most refused and busiest buckets, without their
    /// secret parts, for `r-ctl top`. Default: false.
    pub report_keys: bool,
    /// The `[[rule]]` tables. Their order does not affect matching.
    #[serde(rename = "rule")]
    pub rules: Vec<Rule>,
}

/// Limits, concurrency slots or a guard, and the requests that they apply to.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    /// Identifies the rule in refusals and logs. It is part of the bucket names, so renaming a rule
    /// resets its counts. Required.
    pub name: String,
    /// The methods to match; all if empty. `GET` includes `HEAD`.
    #[serde(deserialize_with = "values::deserialize_methods")]
    pub methods: Vec<Method>,
    /// The hosts to match; all if empty.
    pub hosts: Vec<HostPattern>,
    /// The paths to match; all if empty.
    pub paths: Vec<Pattern>,
    /// Paths that this rule does not apply to.
    pub exclude: Vec<Pattern>,
    /// Client addresses that this rule does not apply to.
    pub exempt: AddressSet,
    /// Whether to match requests with an identity, without one, or both.
    pub callers: Callers,
    /// If true, the rule applies only when no enforced, non-fallback limit matches by its `paths`
    /// or `hosts`.
    pub fallback: bool,
    /// The limits of each key. Each has its own bucket.
    pub limit: Option<Limits>,
    /// The limits that replace `limit` for callers with each [plan](crate::RequestInfo::plan).
    pub plans: BTreeMap<String, Limits>,
    /// The limits of single keys, by `VALUE` or `PART=VALUE`. They take precedence over all others.
    pub overrides: BTreeMap<String, Limits>,
    /// Whether windows slide or are calendar periods. Default: they slide, and a window in months or
    /// years is an error.
    pub reset: Option<Reset>,
    /// The time zone of calendar periods. Default: UTC.
    #[serde(deserialize_with = "values::deserialize_optional_time_zone")]
    pub time_zone: Option<TimeZone>,
    /// How long a key is locked out once a limit has refused it or, with `count_only`, once the
    /// responses that count have used up a limit.
    #[serde(deserialize_with = "values::deserialize_optional_duration")]
    pub block_for: Option<Duration>,
    /// The maximum number of requests in progress for each key.
    #[serde(deserialize_with = "values::deserialize_optional_integer")]
    pub max_concurrent: Option<u64>,
    /// In place of `cost`: the number of tokens charged until the real cost is reported.
    #[serde(deserialize_with = "values::deserialize_optional_integer")]
    pub estimated_cost: Option<u32>,
    /// The number of tokens charged for each request. Default: 1.
    #[serde(deserialize_with = "values::deserialize_integer")]
    pub cost: u32,
    /// The request attributes that select the bucket. Default: `address`.
    pub key: Key,
    /// Whether key values that differ only in letter case share a bucket.
    pub ignore_case: bool,
    /// The per-address limit on requests with unverified key values.
    pub address_limit: AddressLimit,
    /// The limit on CORS preflights, which are counted apart from calls. Default: ten times the
    /// rule's highest limit.
    pub preflight_limit: Option<Limits>,
    /// If not empty, a request is refunded unless its response has one of these statuses.
    pub count_only: Vec<StatusRange>,
    /// What to do when the fleet returns no decision: `local`, `allow` or `refuse`.
    #[serde(deserialize_with = "values::deserialize_on_outage")]
    pub on_outage: OnOutage,
    /// Refuses matching requests while their latency is at or above a threshold.
    pub guard: Option<GuardSettings>,
    /// If true, the rule logs the requests that it would refuse, and refuses none.
    pub shadow: bool,
}

/// A rule's latency guard. Omitted settings have the defaults of [`Tracker`].
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GuardSettings {
    /// The tracker's name, which the fleet sees as `NAMESPACE/TRACKER`. Default: the rule's name.
    pub tracker: Option<String>,
    /// The latency at or above which the guard refuses.
    #[serde(deserialize_with = "values::deserialize_duration")]
    pub threshold: Duration,
    /// See [`Tracker::ttl`].
    #[serde(default, deserialize_with = "values::deserialize_optional_duration")]
    pub ttl: Option<Duration>,
    /// See [`Tracker::max_samples`].
    #[serde(default, deserialize_with = "values::deserialize_optional_integer")]
    pub max_samples: Option<u32>,
    /// See [`Tracker::min_samples`].
    #[serde(default, deserialize_with = "values::deserialize_optional_integer")]
    pub min_samples: Option<u32>,
}

impl Table {
    /// Creates a table with default settings and no rules.
    pub fn new(namespace: impl Into<String>) -> Self {
        Self {
            namespace: namespace.into(),
            enabled: true,
            exclude: Vec::new(),
            exempt: AddressSet::default(),
            proxies: None,
            ipv6_prefix: 56,
            headers_on_grants: true,
            x_ratelimit_headers: false,
            report_keys: false,
            rules: Vec::new(),
        }
    }

    /// Whether the table or `rule` exempts the client `address`.
    pub(crate) fn is_exempt(&self, rule: &Rule, address: IpAddr) -> bool {
        self.exempt.contains(address) || rule.exempt.contains(address)
    }
}

impl Default for Table {
    fn default() -> Self {
        Self::new("")
    }
}

impl Rule {
    /// Creates a rule that matches every request. It is valid once `limit`, `max_concurrent` or
    /// `guard` is set.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            methods: Vec::new(),
            hosts: Vec::new(),
            paths: Vec::new(),
            exclude: Vec::new(),
            exempt: AddressSet::default(),
            callers: Callers::All,
            fallback: false,
            limit: None,
            plans: BTreeMap::new(),
            overrides: BTreeMap::new(),
            reset: None,
            time_zone: None,
            block_for: None,
            max_concurrent: None,
            estimated_cost: None,
            cost: 1,
            key: Key::default(),
            ignore_case: false,
            address_limit: AddressLimit::Same,
            preflight_limit: None,
            count_only: Vec::new(),
            on_outage: OnOutage::DecideLocally,
            guard: None,
            shadow: false,
        }
    }

    /// Whether `callers` or `key` depends on the request's
    /// [identity](crate::RequestInfo::identity).
    pub fn needs_identity(&self) -> bool {
        self.callers != Callers::All || self.key.parts().any(|part| *part == KeyPart::Identity)
    }

    /// Removes everything that the rule enforces, so that it has no effect on any request.
    pub(crate) fn disable(&mut self) {
        self.limit = None;
        self.plans.clear();
        self.overrides.clear();
        self.max_concurrent = None;
        self.preflight_limit = None;
        self.guard = None;
    }

    /// Whether the rule has any bucket or slot.
    pub(crate) fn has_quota(&self) -> bool {
        self.limit.is_some() || self.max_concurrent.is_some()
    }

    /// Whether a lockout starts with a response that counts, instead of with a refusal.
    pub(crate) fn is_lockout_deferred(&self) -> bool {
        self.block_for.is_some() && !self.count_only.is_empty() && self.estimated_cost.is_none()
    }

    /// Returns the number of tokens that are charged at admission.
    pub(crate) fn get_admission_cost(&self) -> u64 {
        self.estimated_cost.unwrap_or(self.cost).into()
    }

    /// Whether a request whose response has `status` remains charged.
    pub(crate) fn counts_status(&self, status: StatusCode) -> bool {
        self.count_only.is_empty() || self.count_only.iter().any(|range| range.contains(status))
    }
}

impl Default for Rule {
    fn default() -> Self {
        Self::new("")
    }
}

impl GuardSettings {
    pub(crate) fn build_guard(&self, namespace: &str, rule_name: &str) -> Guard {
        let tracker_name = self.tracker.as_deref().unwrap_or(rule_name);
        let settings = TrackerSettings {
            ttl: self.ttl,
            max_samples: self.max_samples,
            min_samples: self.min_samples,
        };
        Tracker::with_settings(format!("{namespace}/{tracker_name}"), settings)
            .below(self.threshold)
    }
}
