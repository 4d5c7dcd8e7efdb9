//! The service: one call from its request to its response, independent of the transport.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::RwLock;
use r_service::metrics::encode_metrics;
use tonic::Status;

use crate::charges::{Backend, Role, Usage};
use crate::config::Config;
use crate::metrics::Metrics;
use crate::plan::{Plan, plan_request};
use crate::proto::{Code, RateLimitRequest, RateLimitResponse};
use crate::refusal_log::RefusalLog;
use crate::response::{Options, build_response, find_reported_index};

/// Decides `ShouldRateLimit` calls with a config that can be replaced.
pub struct Service<B> {
    backend: B,
    config: RwLock<Arc<Config>>,
    options: Options,
    metrics: Arc<Metrics>,
    refusal_log: RefusalLog,
}

impl<B: Backend> Service<B> {
    /// Creates a service that stores its counts in `backend`.
    pub fn new(backend: B, config: Config, options: Options) -> Self {
        let metrics = Metrics::default();
        metrics.load_count.fetch_add(1, Relaxed);
        Self {
            backend,
            config: RwLock::new(Arc::new(config)),
            options,
            metrics: Arc::new(metrics),
            refusal_log: RefusalLog::default(),
        }
    }

    /// Returns the backend.
    pub fn get_backend(&self) -> &B {
        &self.backend
    }

    /// Uses `config` for all later calls. Counts are kept.
    pub fn replace_config(&self, config: Config) {
        self.metrics.remove_unused_series();
        // The previous config is dropped after the lock is released.
        let _previous = std::mem::replace(&mut *self.config.write(), Arc::new(config));
        self.metrics.load_count.fetch_add(1, Relaxed);
    }

    /// Counts a reload that failed.
    pub fn record_load_error(&self) {
        self.metrics.load_error_count.fetch_add(1, Relaxed);
    }

    /// Counts a gRPC call that had no valid token.
    pub(crate) fn record_unauthenticated_call(&self) {
        self.metrics.unauthenticated_count.fetch_add(1, Relaxed);
    }

    /// Returns the metrics in the OpenMetrics text format.
    pub fn encode_metrics(&self) -> String {
        let metrics = Arc::clone(&self.metrics);
        encode_metrics("ratelimit_service", move |writer| {
            metrics.write_families(writer)
        })
    }

    /// Decides one call that arrived at `now`.
    ///
    /// # Errors
    ///
    /// `INVALID_ARGUMENT` if `request` is not valid. Nothing is counted then.
    pub async fn decide_request(
        &self,
        request: &RateLimitRequest,
        now: SystemTime,
    ) -> Result<RateLimitResponse, Status> {
        let count_error = |_: &Status| {
            self.metrics.error_count.fetch_add(1, Relaxed);
        };
        self.metrics.call_count.fetch_add(1, Relaxed);

        let config = Arc::clone(&self.config.read());
        let now = now.duration_since(UNIX_EPOCH).unwrap_or_default();
        let plan = plan_request(&config, request, self.options.quota_mode, now)
            .inspect_err(count_error)?;
        let result = self.backend.apply_charges(&plan.charges).await;
        let usages = result.inspect_err(count_error)?;
        self.record_hits(request, &plan, &usages);
        self.refusal_log
            .log_refusals(&plan, &usages, self.options.shadow_mode);

        let mut response = build_response(request, &plan, &usages, self.options);
        if self.options.shadow_mode && response.overall_code() == Code::OverLimit {
            response.set_overall_code(Code::Ok);
            self.metrics.global_shadow_count.fetch_add(1, Relaxed);
        }
        Ok(response)
    }

    fn record_hits(&self, request: &RateLimitRequest, plan: &Plan, usages: &[Usage]) {
        for (matched, descriptor) in plan.matches.iter().zip(&request.descriptors) {
            let Some(matched) = matched.as_ref().filter(|_| !descriptor.is_negative_hits) else {
                continue;
            };
            let entries = &descriptor.entries;
            self.metrics
                .record_hits(&request.domain, entries, matched, |counters| {
                    let Some(group) = &matched.group else {
                        return counters.record_within_limit(matched.cost, 0, 0);
                    };
                    let index = find_reported_index(plan, group, usages);
                    if usages[index].is_over {
                        let is_shadow = matches!(group.role, Role::Shadow | Role::ShadowQuota);
                        counters.record_over_limit(matched.cost, is_shadow);
                    } else {
                        let limit = plan.limits[index].rate.requests_per_unit;
                        counters.record_within_limit(matched.cost, limit, usages[index].remaining);
                    }
                });
        }
    }
}
