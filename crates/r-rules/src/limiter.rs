//! Decides a request by sending its rules' buckets and guards to the fleet.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use http::{HeaderMap, StatusCode};
use r_client::{Client, Decision, Guard, InvalidRequest};

use crate::completion::Completion;
use crate::cost_ledger::CostLedger;
use crate::deferred::DeferredWork;
use crate::error::{EvaluationError, RulesError};
use crate::limiter_state::LimiterState;
use crate::log::LoggedRequest;
use crate::old_server::retry_for_old_server;
use crate::plan::{Plan, QuotaIds};
use crate::planner::{RuleEvent, build_plans};
use crate::refusal::Refusal;
use crate::request::info::RequestInfo;
use crate::response_headers::add_rate_limit_headers;
use crate::rules::Rules;
use crate::stats::RuleOutcome;

/// Applies [`Rules`] to requests through a [`Client`]. Clones share both.
#[derive(Clone)]
pub struct Limiter {
    state: Arc<LimiterState>,
}

/// The result for a request that may proceed to the service.
pub struct Admission {
    /// The quota of each bucket in `decision`.
    quota_ids: QuotaIds,
    decision: Decision,
    /// Boxed, because most requests have none and this struct is moved for every request.
    deferred_work: Option<Box<DeferredWork>>,
}

impl Admission {
    /// Returns the receiver of the request's real cost, if a matching rule has `estimated_cost` and
    /// the deferred work has not been taken.
    #[inline]
    pub fn cost_ledger(&self) -> Option<&Arc<CostLedger>> {
        self.deferred_work.as_ref()?.cost_ledger()
    }

    /// Takes the work that depends on the response. There is none unless a matching rule has
    /// `guard`, `count_only`, `max_concurrent`, `estimated_cost` or `shadow`.
    #[inline]
    pub fn take_deferred_work(&mut self) -> Option<Box<DeferredWork>> {
        self.deferred_work.take()
    }
}

impl Limiter {
    /// Creates a limiter that sends its requests through `client`.
    ///
    /// # Errors
    ///
    /// Fails if the client's API key does not allow a rule's window, or if the rules that match one
    /// of the table's paths do not fit in one datagram.
    pub fn new(client: Client, rules: Rules) -> Result<Self, RulesError> {
        let state = LimiterState::new(client, rules, None)?;
        Ok(Self::from_state(Arc::new(state)))
    }

    pub(crate) fn from_state(state: Arc<LimiterState>) -> Self {
        Self { state }
    }

    /// The client that this limiter uses.
    pub fn client(&self) -> &Client {
        &self.state.client
    }

    /// Returns the number of requests since the previous call that were charged to a trusted proxy,
    /// because it sent no valid client address.
    pub fn take_unreadable_address_count(&self) -> u64 {
        let count = &self.state.unreadable_address_count;
        match count.load(Ordering::Relaxed) {
            0 => 0,
            _ => count.swap(0, Ordering::Relaxed),
        }
    }

    /// Charges all the enforced rules that match `request`, or none of them. If it is admitted,
    /// evaluates the matching shadow rules in background tasks.
    ///
    /// # Errors
    ///
    /// Logs and returns a [`Refusal`] if a rule refuses the request or cannot be evaluated for it.
    pub async fn admit(&self, request: &RequestInfo<'_>) -> Result<Admission, Refusal> {
        let LimiterState { client, rules, .. } = &*self.state;
        let (mut plan, shadow_plans) = self.build_plans(request);
        if let Some((error, _)) = plan.error {
            return Err(self.reject_request(request, &plan, error));
        }

        let decision = match client.admit(plan.as_request(rules)).await {
            Ok(decision) => decision,
            // Boxed, so that its state does not enlarge the future of every request.
            Err(cause) => Box::pin(self.retry_or_reject(request, &mut plan, cause)).await?,
        };
        let log = &self.state.log;
        self.state.count_decision(&plan, &decision, request.plan);
        log.log_if_outage(decision.source());
        if !decision.is_granted() {
            log.refusals
                .log_refusal(rules, &plan, &decision, LoggedRequest::Borrowed(request));
            return Err(Refusal::from_decision(rules, &plan, &decision));
        }

        let quota_ids = plan.quota_ids.clone();
        let has_deferred_work = decision.ticket().is_some()
            || decision.lease().is_some()
            || !plan.guards.is_empty()
            || !shadow_plans.is_empty();
        let deferred_work = has_deferred_work
            .then(|| DeferredWork::start(&self.state, request, plan, &decision, shadow_plans));
        Ok(Admission {
            quota_ids,
            decision,
            deferred_work,
        })
    }

    /// Adds the `RateLimit` headers for `admission`, unless `headers_on_grants` is false.
    pub fn add_response_headers(&self, admission: &Admission, headers: &mut HeaderMap) {
        let rules = &self.state.rules;
        if rules.table.headers_on_grants {
            add_rate_limit_headers(rules, &admission.quota_ids, &admission.decision, headers);
        }
    }

    /// Runs `response`, and reports its latency to `guard`, which is one of the guards of `work`.
    ///
    /// It is like [`Client::time_with`], but does not report a fast response that would hide slow
    /// ones on other routes.
    pub async fn time_response<T>(
        &self,
        work: &DeferredWork,
        guard: &Guard,
        response: impl Future<Output = T>,
        is_success: impl FnOnce(&T) -> bool,
    ) -> T {
        let filter = &self.state.sample_filters[guard.tracker()];
        filter
            .time_response(self.client(), guard, work.route_id(), response, is_success)
            .await
    }

    /// Refunds each rule whose `count_only` does not include the response's `status`. `work` must
    /// come from this limiter or a clone of it.
    ///
    /// Await this before sending the response, so that the caller's next request is not refused
    /// because of tokens that are about to be refunded.
    ///
    /// Returns the work that remains for the end of the response body, if there is any.
    pub async fn finish_deferred_work(
        &self,
        work: Box<DeferredWork>,
        status: StatusCode,
    ) -> Option<Box<Completion>> {
        work.finish(&self.state, status).await
    }

    /// Builds the plans for `request`, and logs or counts what does not appear in them.
    fn build_plans(&self, request: &RequestInfo) -> (Plan, Vec<Plan>) {
        let LimiterState {
            client,
            rules,
            log,
            counters,
            ..
        } = &*self.state;
        if let Some(custom_limits) = request.custom_limits {
            for rule_name in custom_limits.iter_rule_names() {
                if rules.find_rule_index(rule_name).is_none() {
                    log.log_invalid_custom_limits(rule_name, &RulesError::new("unknown rule"));
                }
            }
        }

        let plans = build_plans(rules, client, request, |rule_index, event| match event {
            RuleEvent::Exempt => counters[rule_index].increment(RuleOutcome::Exempt),
            RuleEvent::UnknownPlan(plan_name) => log.log_unknown_plan(rules, rule_index, plan_name),
            RuleEvent::InvalidCustomLimits(error) => {
                log.log_invalid_custom_limits(&rules.table.rules[rule_index].name, &error);
            }
        });
        if let Some(error) = plans.0.forwarding_error {
            self.state
                .unreadable_address_count
                .fetch_add(1, Ordering::Relaxed);
            log.log_forwarding_error(rules, error, request);
        }
        plans
    }

    /// Handles a `plan` that the client could not send because of `cause`.
    async fn retry_or_reject(
        &self,
        request: &RequestInfo<'_>,
        plan: &mut Plan,
        cause: InvalidRequest,
    ) -> Result<Decision, Refusal> {
        let error = match retry_for_old_server(&self.state, plan, cause).await {
            Ok(decision) => return Ok(decision),
            Err(InvalidRequest::OldServer { .. }) => EvaluationError::OldServer,
            // `new` validated each rule, so the only other error is an oversized request.
            Err(_) if request.parse_path().is_ambiguous() => EvaluationError::AmbiguousPath,
            Err(_) => EvaluationError::TooManyRules,
        };
        Err(self.reject_request(request, plan, error))
    }

    /// Counts and logs `error`, and converts it to a refusal.
    fn reject_request(
        &self,
        request: &RequestInfo,
        plan: &Plan,
        error: EvaluationError,
    ) -> Refusal {
        let LimiterState { rules, log, .. } = &*self.state;
        self.state.count_error(plan);
        let rule_index = plan.error.map(|(_, rule_index)| rule_index);
        log.log_evaluation_error(rules, error, rule_index, request);
        Refusal::from_error(error)
    }
}
