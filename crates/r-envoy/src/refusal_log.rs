//! Logs the descriptors that are over their limits.

use r_service::log_throttle::KeyedThrottle;
use tokio::time::Instant;
use tracing::warn;

use crate::bucket_name::format_public_name;
use crate::charges::{Role, Usage};
use crate::plan::Plan;
use crate::response::find_reported_index;

/// The length to which a logged descriptor is truncated.
const MAX_NAME_BYTES: usize = 200;

#[derive(Default)]
pub struct RefusalLog {
    enforced: KeyedThrottle,
    /// Separate, so that a shadow limit cannot suppress the lines of real refusals.
    shadow: KeyedThrottle,
}

impl RefusalLog {
    /// Logs each descriptor of `plan` that refuses the call, or would without shadow mode.
    /// `is_shadow_mode` is the setting for the whole service.
    pub fn log_refusals(&self, plan: &Plan, usages: &[Usage], is_shadow_mode: bool) {
        if !usages.iter().any(|usage| usage.is_over) {
            return;
        }
        let is_refused = plan.charges.is_refused(usages);
        for group in &plan.charges.groups {
            let (throttle, action) = match group.role {
                Role::Credit => continue,
                Role::Quota if !is_refused => continue,
                Role::Enforced | Role::Quota if !is_shadow_mode => (&self.enforced, "refused"),
                _ => (&self.shadow, "would refuse"),
            };
            let index = find_reported_index(plan, group, usages);
            let bucket_name = plan.charges.buckets[index].name();
            if usages[index].is_over
                && let Some(skipped) = throttle.try_acquire(bucket_name, Instant::now().into_std())
            {
                let name = format_public_name(bucket_name);
                let limit = &plan.limits[index];
                warn!(
                    bucket = &name[..name.floor_char_boundary(MAX_NAME_BYTES)],
                    rule = Some(limit.name).filter(|name| !name.is_empty()),
                    window = %humantime::format_duration(limit.rate.window),
                    limit = limit.rate.requests_per_unit,
                    repeated = skipped.key,
                    skipped = skipped.total,
                    "{action}"
                );
            }
        }
    }
}
