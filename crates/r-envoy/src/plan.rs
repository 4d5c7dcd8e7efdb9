//! Converts a request to the buckets that count it.

use std::borrow::Cow;
use std::collections::HashSet;
use std::time::Duration;

use r_client::{Bucket, OnOutage};
use smallvec::SmallVec;
use tonic::Status;

use crate::bucket_name::build_bucket_name;
use crate::charges::{Charges, Group, Role, Usage};
use crate::config::{Config, Node, NodePath, Rule};
use crate::proto::{Descriptor, RateLimitOverride, RateLimitRequest};
use crate::rate::{MAX_WINDOW, Rate, get_unit_length};

/// The maximum number of descriptors in a request.
pub const MAX_DESCRIPTORS: usize = 1024;
/// The maximum number of entries in a descriptor.
pub const MAX_ENTRIES: usize = 64;

/// The largest cost that the fleet counts. A larger one is reduced to it.
const MAX_COST: u64 = 1 << 53;

/// How to count a request and to report each of its descriptors.
pub struct Plan<'a> {
    /// One for each descriptor. It is `None` if the descriptor has no limit.
    pub matches: SmallVec<Option<Match<'a>>, 2>,
    /// One for each of `charges.buckets`.
    pub limits: SmallVec<AppliedLimit<'a>, 2>,
    pub charges: Charges,
    /// The Unix time of the request.
    now: Duration,
}

/// A descriptor that has an override or matches a rule.
pub struct Match<'a> {
    /// `None` for an override.
    pub rule: Option<&'a Rule>,
    /// Empty for an override.
    pub path: NodePath<'a>,
    pub cost: u64,
    /// `None` if the descriptor is unlimited.
    pub group: Option<Group>,
}

pub struct AppliedLimit<'a> {
    pub name: &'a str,
    pub rate: Cow<'a, Rate>,
}

impl Plan<'_> {
    /// Returns `duration_until_reset` for the bucket at `index`, which has `usage`.
    pub fn compute_reset_time(&self, index: usize, usage: Usage) -> Duration {
        let rate = &self.limits[index].rate;
        let reset_after = usage.reset_after.unwrap_or(rate.window);
        rate.compute_time_to_reset(self.now)
            .map_or(reset_after, |time_to_reset| time_to_reset.min(reset_after))
    }
}

/// Matches each descriptor of `request` at the Unix time `now`. With `is_quota_mode`, all are in
/// quota mode.
pub fn plan_request<'a>(
    config: &'a Config,
    request: &RateLimitRequest,
    is_quota_mode: bool,
    now: Duration,
) -> Result<Plan<'a>, Status> {
    validate_request(request)?;
    let root = config.find_domain(&request.domain);
    let matches: SmallVec<_, 2> = request
        .descriptors
        .iter()
        .map(|descriptor| match_descriptor(root?, descriptor, request.hits_addend))
        .collect();
    let replaced_names: HashSet<&str> = matches
        .iter()
        .filter_map(|matched| matched.as_ref()?.rule)
        .flat_map(|rule| &rule.limits)
        .flat_map(|limit| &limit.replaces)
        .map(String::as_str)
        .collect();

    let mut plan = Plan {
        matches,
        limits: SmallVec::new(),
        charges: Charges::for_domain(&request.domain),
        now,
    };
    for (slot, descriptor) in plan.matches.iter_mut().zip(&request.descriptors) {
        let Some(matched) = slot else {
            continue;
        };
        let limits = matched.rule.map_or(&[][..], |rule| &rule.limits);
        if limits.iter().any(|limit| limit.rate.is_none()) {
            continue;
        }

        let first_index = plan.limits.len();
        if let Some(limit) = descriptor.limit {
            let rate = Cow::Owned(convert_override(limit)?);
            plan.limits.push(AppliedLimit { name: "", rate });
        }
        for limit in limits {
            if let Some(rate) = &limit.rate
                && !replaced_names.contains(limit.name.as_str())
            {
                plan.limits.push(AppliedLimit {
                    name: &limit.name,
                    rate: Cow::Borrowed(rate),
                });
            }
        }
        if plan.limits.len() == first_index {
            *slot = None;
            continue;
        }

        let name = build_bucket_name(&request.domain, descriptor, &matched.path);
        for limit in &plan.limits[first_index..] {
            let bucket = limit.rate.build_bucket(&name, matched.cost, now);
            add_bucket(
                &mut plan.charges,
                bucket,
                &limit.rate,
                descriptor,
                matched.cost,
            );
        }
        let group = Group {
            role: select_role(matched.rule, descriptor, is_quota_mode),
            bucket_indexes: first_index..plan.limits.len(),
        };
        plan.charges.groups.push(group.clone());
        matched.group = Some(group);
    }
    Ok(plan)
}

fn validate_request(request: &RateLimitRequest) -> Result<(), Status> {
    let descriptors = &request.descriptors;
    let has_too_many_entries = |descriptor: &Descriptor| descriptor.entries.len() > MAX_ENTRIES;
    let cause = if request.domain.is_empty() {
        "domain must not be empty".to_owned()
    } else if descriptors.is_empty() {
        "descriptors must not be empty".to_owned()
    } else if descriptors.len() > MAX_DESCRIPTORS {
        format!("a request can have at most {MAX_DESCRIPTORS} descriptors")
    } else if descriptors.iter().any(has_too_many_entries) {
        format!("a descriptor can have at most {MAX_ENTRIES} entries")
    } else {
        return Ok(());
    };
    Err(Status::invalid_argument(cause))
}

fn match_descriptor<'a>(
    root: &'a Node,
    descriptor: &Descriptor,
    request_hits_addend: u32,
) -> Option<Match<'a>> {
    let (rule, path) = if descriptor.limit.is_some() {
        (None, NodePath::new())
    } else {
        let path = root.match_entries(&descriptor.entries)?;
        let node: &Node = path.last()?;
        (Some(node.rule.as_ref()?), path)
    };
    let request_cost = request_hits_addend.max(1).into();
    Some(Match {
        rule,
        path,
        cost: descriptor.hits_addend.unwrap_or(request_cost).min(MAX_COST),
        group: None,
    })
}

fn convert_override(limit: RateLimitOverride) -> Result<Rate, Status> {
    let unit_length = get_unit_length(limit.unit()).ok_or_else(|| {
        Status::invalid_argument(format!("limit.unit {} is not valid", limit.unit))
    })?;
    let window = unit_length * limit.unit_multiplier.unwrap_or(1);
    if window.is_zero() || window > MAX_WINDOW {
        return Err(Status::invalid_argument(
            "limit.unit_multiplier must give a window from 1 second to 366 days",
        ));
    }
    Ok(Rate::new(limit.requests_per_unit.into(), window))
}

fn select_role(rule: Option<&Rule>, descriptor: &Descriptor, is_quota_mode: bool) -> Role {
    let is_shadow = rule.is_some_and(|rule| rule.shadow_mode);
    let is_quota = is_quota_mode || rule.is_some_and(|rule| rule.quota_mode);
    match (is_shadow, is_quota) {
        _ if descriptor.is_negative_hits => Role::Credit,
        (false, false) => Role::Enforced,
        (false, true) => Role::Quota,
        (true, false) => Role::Shadow,
        (true, true) => Role::ShadowQuota,
    }
}

fn add_bucket(
    charges: &mut Charges,
    bucket: Bucket,
    rate: &Rate,
    descriptor: &Descriptor,
    cost: u64,
) {
    charges
        .refuses_on_outage
        .push(rate.on_outage == OnOutage::Refuse);
    if descriptor.is_negative_hits {
        charges.costs.push(0);
        charges.buckets.push(bucket.clone().tokens(0));
        charges.credits.extend((cost > 0).then_some(bucket));
        return;
    }

    // A cost that arrives after the response differs from others only by being the descriptor's own.
    let has_own_cost = descriptor.hits_addend.is_some();
    if cost > 0 && rate.count_refused.unwrap_or(has_own_cost) {
        charges.forced_indexes.push(charges.buckets.len());
    }
    charges.costs.push(cost);
    charges.buckets.push(bucket);
}
