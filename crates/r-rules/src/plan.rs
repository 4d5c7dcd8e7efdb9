//! The buckets and guards that a request must pass, and how a rule's key selects them.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::HOST;
use r_client::{Bucket, Guard, RequestRef, Status};
use smallvec::SmallVec;

use crate::config::key::{BucketName, KeyPart};
use crate::config::proxies::ForwardingError;
use crate::config::table::Rule;
use crate::error::EvaluationError;
use crate::key_value::{apply_ignore_case, is_value_repeated};
use crate::quota::{Quota, QuotaKind};
use crate::request::info::RequestInfo;
use crate::rules::Rules;
use crate::tier::Tier;

/// The maximum number of distinct keys that one request may produce for one rule. Only a path that
/// combines several ambiguities, such as dot segments and `;parameters`, can exceed it.
const MAX_KEYS_PER_RULE: usize = 3;

/// The buckets and guards of one request to the fleet, and the rules that they come from.
#[derive(Default)]
pub struct Plan {
    /// The indices of the rules that apply, including those that are unlimited for this caller.
    pub rule_indices: SmallVec<u16, 4>,
    pub buckets: SmallVec<Bucket, 1>,
    /// The quota of each of `buckets`.
    pub quota_ids: QuotaIds,
    pub guards: Vec<Guard>,
    /// The rule index of each of `guards`.
    pub guard_rule_indices: Vec<usize>,
    /// Whether any bucket's rule has `count_only` or `estimated_cost`.
    is_refundable: bool,
    /// Set if a trusted proxy gave no client address, so that the buckets use the proxy's.
    pub forwarding_error: Option<ForwardingError>,
    /// An error and the index of the rule that raised it. If set, the plan must not be sent.
    pub error: Option<(EvaluationError, usize)>,
}

/// Identifies one [`Tier`] of one rule.
#[derive(Clone)]
pub enum TierId {
    /// An element of [`CompiledRule::tiers`](crate::compiled::CompiledRule::tiers).
    Compiled { rule_index: u16, tier_index: u32 },
    /// A tier that was built from the request's custom limits.
    Custom { rule_index: u16, tier: Arc<Tier> },
}

/// Identifies one [`Quota`] of a tier.
#[derive(Clone)]
pub struct QuotaId {
    tier_id: TierId,
    quota_index: usize,
}

pub type QuotaIds = SmallVec<QuotaId, 1>;

impl TierId {
    pub fn new(rule_index: usize, tier_index: u32) -> Self {
        Self::Compiled {
            rule_index: rule_index as u16,
            tier_index,
        }
    }

    fn rule_index(&self) -> usize {
        let (Self::Compiled { rule_index, .. } | Self::Custom { rule_index, .. }) = *self;
        rule_index.into()
    }

    fn get_tier<'a>(&'a self, rules: &'a Rules) -> &'a Tier {
        match self {
            Self::Compiled { tier_index, .. } => {
                &rules.compiled[self.rule_index()].tiers[*tier_index as usize]
            }
            Self::Custom { tier, .. } => tier,
        }
    }
}

impl QuotaId {
    pub fn rule_index(&self) -> usize {
        self.tier_id.rule_index()
    }

    /// Returns the index of the quota's tier, unless it comes from custom limits.
    pub fn tier_index(&self) -> Option<u32> {
        match self.tier_id {
            TierId::Compiled { tier_index, .. } => Some(tier_index),
            TierId::Custom { .. } => None,
        }
    }

    pub fn get_quota<'a>(&'a self, rules: &'a Rules) -> &'a Quota {
        &self.tier_id.get_tier(rules).quotas[self.quota_index]
    }
}

impl Plan {
    /// Borrows the plan as a request for the client, labelled with the namespace of `rules`.
    pub fn as_request<'a>(&'a self, rules: &'a Rules) -> RequestRef<'a> {
        RequestRef {
            buckets: &self.buckets,
            guards: &self.guards,
            label: Some(&rules.table.namespace),
            refundable: self.is_refundable,
        }
    }

    /// Yields each bucket that admission charges tokens to, with the index of its rule.
    pub fn iter_token_buckets(&self, rules: &Rules) -> impl Iterator<Item = (usize, &Bucket)> {
        std::iter::zip(&self.quota_ids, &self.buckets)
            .filter(|(id, bucket)| !bucket.is_lease() && !id.get_quota(rules).counts_responses)
            .map(|(id, bucket)| (id.rule_index(), bucket))
    }

    /// Like [`Self::iter_token_buckets`], for the rules that have `estimated_cost`.
    pub fn iter_estimated_buckets(&self, rules: &Rules) -> impl Iterator<Item = (usize, &Bucket)> {
        self.iter_token_buckets(rules)
            .filter(|&(rule_index, _)| rules.table.rules[rule_index].estimated_cost.is_some())
    }

    /// Whether a bucket or the guard of the rule at `rule_index` refused in `status`.
    pub fn is_refused_by_rule(&self, status: &Status, rule_index: usize) -> bool {
        let mut buckets = self.quota_ids.iter().zip(status.buckets());
        let mut guards = self.guard_rule_indices.iter().zip(status.guards());
        buckets.any(|(id, bucket)| id.rule_index() == rule_index && bucket.refused.is_some())
            || guards.any(|(&index, guard)| index == rule_index && !guard.passed)
    }

    /// Adds the guard of the rule at `rule_index`, if it has one.
    pub fn add_guard(&mut self, rules: &Rules, rule_index: usize) {
        if let Some(guard) = &rules.compiled[rule_index].guard {
            self.guards.push(guard.clone());
            self.guard_rule_indices.push(rule_index);
        }
    }

    /// Adds the buckets of the rule of `caller_tier`, and sets `self.error` if its key is invalid.
    /// They have the quotas of `caller_tier`, unless the key has an override.
    ///
    /// `value_getters` has one function for each possible route, which returns the value of a key
    /// part. Each distinct key gets its buckets, because the service may use any of the routes.
    /// `request` is `None` if the values do not come from an HTTP request.
    pub fn add_buckets<'a>(
        &mut self,
        rules: &Rules,
        caller_tier: &TierId,
        value_getters: impl IntoIterator<Item = impl Fn(&KeyPart) -> Option<Cow<'a, [u8]>>>,
        request: Option<&RequestInfo>,
    ) {
        let rule_index = caller_tier.rule_index();
        let rule = &rules.table.rules[rule_index];
        let compiled = &rules.compiled[rule_index];
        if !rule.has_quota() {
            return;
        }
        let prefix = compiled.bucket_prefix.as_bytes();

        let mut key_bucket_names = SmallVec::<BucketName, 2>::new();
        let mut address_bucket = None;
        let mut is_address_missing = false;
        let mut has_repeated_value = false;
        for get_raw_value in value_getters {
            let get_value =
                |part: &KeyPart| Some(apply_ignore_case(rule, part, get_raw_value(part)?));
            let mut name = BucketName::from(prefix);
            let parts = rule.key.encode_into(&mut name, get_value);
            is_address_missing |= parts.is_none();
            let parts = parts.unwrap_or_default();
            if let Some(request) = request {
                has_repeated_value |= parts.iter().any(|part| is_value_repeated(part, request));
            }

            let (overridden_part, tier_id) = match compiled.overrides.find_tier(parts, get_value) {
                Some((part, tier_index)) => (Some(part), &TierId::new(rule_index, tier_index)),
                None => (None, caller_tier),
            };
            if !key_bucket_names.contains(&name) {
                self.push_buckets(rules, &name, tier_id, QuotaKind::Key);
                key_bucket_names.push(name);
            }

            // A client cannot invent values that have an override, because the file lists them.
            let has_unverified_part = parts.iter().any(|part| {
                part.is_client_controlled()
                    && Some(part) != overridden_part
                    && !is_verified(
                        rule,
                        part,
                        &get_raw_value(part).unwrap_or_default(),
                        request,
                    )
            });
            if has_unverified_part && tier_id.get_tier(rules).has_address_quota() {
                // The key `address` has the same bucket name, so omitting the token gains nothing.
                let mut name = BucketName::from(prefix);
                match get_value(&KeyPart::Address) {
                    Some(address) => KeyPart::Address.encode_into(&mut name, &address),
                    None => is_address_missing = true,
                }
                let address_tier =
                    match compiled.overrides.find_tier(&[KeyPart::Address], get_value) {
                        Some((_, tier_index)) => TierId::new(rule_index, tier_index),
                        None => tier_id.clone(),
                    };
                address_bucket = Some((name, address_tier));
            }
        }

        if let Some((name, tier_id)) = &address_bucket
            && !key_bucket_names.contains(name)
        {
            self.push_buckets(rules, name, tier_id, QuotaKind::Address);
        }

        if has_repeated_value {
            self.error = Some((EvaluationError::RepeatedValue, rule_index));
        } else if is_address_missing {
            self.error = Some((EvaluationError::MissingPeerAddress, rule_index));
        } else if key_bucket_names.len() > MAX_KEYS_PER_RULE {
            self.error = Some((EvaluationError::AmbiguousPath, rule_index));
        }
    }

    /// Adds the buckets of a CORS preflight: those of each key, and those of the address if the
    /// client chooses the key. No call is charged to them.
    pub fn add_preflight_buckets<'a>(
        &mut self,
        rules: &Rules,
        rule_index: usize,
        value_getters: impl IntoIterator<Item = impl Fn(&KeyPart) -> Option<Cow<'a, [u8]>>>,
    ) {
        let rule = &rules.table.rules[rule_index];
        let compiled = &rules.compiled[rule_index];
        let tier_id = TierId::new(rule_index, compiled.preflight_tier_index);
        if tier_id.get_tier(rules).quotas.is_empty() {
            return;
        }
        // No key part is encoded as `cors/`, so no call has this prefix.
        let mut prefix = BucketName::from(compiled.bucket_prefix.as_bytes());
        prefix.extend_from_slice_copy(b"cors/");

        let mut names = SmallVec::<BucketName, 2>::new();
        for get_raw_value in value_getters {
            let get_value =
                |part: &KeyPart| Some(apply_ignore_case(rule, part, get_raw_value(part)?));
            let mut key_name = prefix.clone();
            let Some(parts) = rule.key.encode_into(&mut key_name, get_value) else {
                self.error = Some((EvaluationError::MissingPeerAddress, rule_index));
                return;
            };
            let address_name = get_value(&KeyPart::Address)
                .filter(|_| parts.iter().any(KeyPart::is_client_controlled))
                .map(|address| {
                    let mut name = prefix.clone();
                    KeyPart::Address.encode_into(&mut name, &address);
                    name
                });
            for name in std::iter::once(key_name).chain(address_name) {
                if !names.contains(&name) {
                    self.push_buckets(rules, &name, &tier_id, QuotaKind::Key);
                    names.push(name);
                }
            }
        }
    }

    /// Adds a bucket named `name` for each quota of `kind` in the tier. The buckets are distinct,
    /// because their windows or kinds are.
    fn push_buckets(&mut self, rules: &Rules, name: &[u8], tier_id: &TierId, kind: QuotaKind) {
        let rule = &rules.table.rules[tier_id.rule_index()];
        for (quota_index, quota) in tier_id.get_tier(rules).quotas.iter().enumerate() {
            if quota.kind == kind {
                self.buckets.push(quota.build_bucket(name, rule));
                self.quota_ids.push(QuotaId {
                    tier_id: tier_id.clone(),
                    quota_index,
                });
                self.is_refundable |= !rule.count_only.is_empty() || rule.estimated_cost.is_some();
            }
        }
    }
}

/// Whether `value` is a token that the application has verified, or a host that `rule` lists.
fn is_verified(rule: &Rule, part: &KeyPart, value: &[u8], request: Option<&RequestInfo>) -> bool {
    let verified_token = request.and_then(|request| request.verified_token);
    verified_token.is_some_and(|token| token.as_bytes() == value)
        || (matches!(part, KeyPart::Header(name) if name == HOST)
            && rule.hosts.iter().any(|pattern| pattern.equals(value)))
}
