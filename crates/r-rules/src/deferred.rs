//! Work that continues after a request is admitted: shadow rules, `count_only` refunds, and what
//! is kept for the end of the response.

use std::sync::Arc;

use http::StatusCode;
use r_client::{Bucket, Decision, Guard, LeaseGuard, Ticket};
use tokio::sync::watch;

use crate::completion::Completion;
use crate::cost_ledger::CostLedger;
use crate::limiter_state::LimiterState;
use crate::lockout::charge_lockout_buckets;
use crate::log::{LoggedRequest, RequestLogFields};
use crate::old_server::retry_for_old_server;
use crate::plan::Plan;
use crate::request::info::RequestInfo;
use crate::sample_filter::RouteId;

/// The part of an admission that depends on the response.
///
/// The front end reports the service's latency to each of [`guards`](Self::guards), then passes the
/// response status to [`Limiter::finish_deferred_work`](crate::Limiter::finish_deferred_work). If
/// this value is dropped instead, the request remains charged and its slots are released.
pub struct DeferredWork {
    /// The plan of the enforced rules.
    plan: Plan,
    /// Present if an enforced rule has `count_only` or `estimated_cost`.
    refund_ticket: Option<Ticket>,
    /// The slots of the enforced rules.
    lease: Option<LeaseGuard>,
    has_shadow_slots: bool,
    cost_ledger: Option<Arc<CostLedger>>,
    guards: Vec<Guard>,
    route_id: RouteId,
    /// Sends the response status to the shadow rule tasks, if there are any.
    status_sender: Option<watch::Sender<StatusCode>>,
}

impl DeferredWork {
    /// Spawns a task for each of `shadow_plans`, and keeps what is needed for the response.
    pub(crate) fn start(
        state: &Arc<LimiterState>,
        request: &RequestInfo,
        plan: Plan,
        decision: &Decision,
        shadow_plans: Vec<Plan>,
    ) -> Box<Self> {
        let shadow_guards = shadow_plans.iter().flat_map(|plan| &plan.guards);
        let guards = deduplicate_guards(plan.guards.iter().chain(shadow_guards));

        let refund_ticket = decision.ticket();
        let mut plans = std::iter::once(&plan).chain(&shadow_plans);
        let cost_ledger = plans
            .any(|plan| plan.iter_estimated_buckets(&state.rules).next().is_some())
            .then(|| Arc::new(CostLedger::new(state)));
        if let (Some(ledger), Some(ticket)) = (&cost_ledger, refund_ticket) {
            ledger.add_reservations(&plan, ticket);
        }

        let mut shadow_buckets = shadow_plans.iter().flat_map(|plan| &plan.buckets);
        let has_shadow_slots = shadow_buckets.any(Bucket::is_lease);
        let status_sender = spawn_shadow_tasks(state, request, shadow_plans, cost_ledger.as_ref());
        Box::new(Self {
            plan,
            refund_ticket,
            lease: decision.lease().cloned(),
            has_shadow_slots,
            cost_ledger,
            guards,
            route_id: RouteId::new(request),
            status_sender,
        })
    }

    /// The guards of the matching enforced and shadow rules, one for each tracker.
    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    pub(crate) fn route_id(&self) -> RouteId {
        self.route_id
    }

    pub(crate) fn cost_ledger(&self) -> Option<&Arc<CostLedger>> {
        self.cost_ledger.as_ref()
    }

    pub(crate) async fn finish(
        self: Box<Self>,
        state: &LimiterState,
        status: StatusCode,
    ) -> Option<Box<Completion>> {
        if let Some(ledger) = &self.cost_ledger {
            ledger.set_status(status);
        }
        if let Some(sender) = &self.status_sender {
            sender.send_replace(status);
        }
        if let Some(ticket) = self.refund_ticket {
            refund_uncounted_buckets(state, &self.plan, ticket, status).await;
            charge_lockout_buckets(state, &self.plan, status).await;
        }

        let has_work = self.lease.is_some() || self.cost_ledger.is_some() || self.has_shadow_slots;
        has_work.then(|| {
            Box::new(Completion {
                lease: self.lease,
                cost_ledger: self.cost_ledger,
                _status_sender: self.status_sender,
            })
        })
    }
}

/// Keeps the guard with the highest threshold for each tracker, so that each tracker gets one
/// sample.
fn deduplicate_guards<'a>(guards: impl Iterator<Item = &'a Guard>) -> Vec<Guard> {
    let mut unique_guards = Vec::<Guard>::new();
    for guard in guards {
        let existing = unique_guards
            .iter_mut()
            .find(|existing| existing.tracker() == guard.tracker());
        match existing {
            Some(existing) if existing.threshold() < guard.threshold() => *existing = guard.clone(),
            Some(_) => {}
            None => unique_guards.push(guard.clone()),
        }
    }
    unique_guards
}

/// Spawns a task for each valid plan, and logs the others. Returns the sender of the response
/// status if it spawned any task.
///
/// The client bounds the number of pending calls and their duration, so no limit is needed here.
fn spawn_shadow_tasks(
    state: &Arc<LimiterState>,
    request: &RequestInfo,
    shadow_plans: Vec<Plan>,
    cost_ledger: Option<&Arc<CostLedger>>,
) -> Option<watch::Sender<StatusCode>> {
    let LimiterState { rules, log, .. } = &**state;
    let mut status_sender = None;
    for plan in shadow_plans {
        if let Some((error, rule_index)) = plan.error {
            state.count_error(&plan);
            log.log_evaluation_error(rules, error, Some(rule_index), request);
            continue;
        }
        let log_fields = RequestLogFields::new(rules, request);
        let status_receiver = status_sender
            .get_or_insert_with(watch::Sender::default)
            .subscribe();
        tokio::spawn(evaluate_shadow_rule(
            Arc::clone(state),
            plan,
            log_fields,
            request
                .plan
                .filter(|_| state.reports_keys)
                .map(String::from),
            status_receiver,
            cost_ledger.cloned(),
        ));
    }
    status_sender
}

/// Charges a shadow rule's `plan`, logs a refusal, and applies `count_only` once the response
/// status arrives. Holds any slots until the sender of the status is dropped.
async fn evaluate_shadow_rule(
    state: Arc<LimiterState>,
    mut plan: Plan,
    log_fields: RequestLogFields,
    plan_name: Option<String>,
    mut status_receiver: watch::Receiver<StatusCode>,
    cost_ledger: Option<Arc<CostLedger>>,
) {
    let LimiterState {
        client, rules, log, ..
    } = &*state;
    let result = match client.admit(plan.as_request(rules)).await {
        Err(error) => Box::pin(retry_for_old_server(&state, &mut plan, error)).await,
        result => result,
    };
    let Ok(decision) = result else {
        return state.count_error(&plan);
    };
    state.count_decision(&plan, &decision, plan_name.as_deref());
    log.refusals
        .log_refusal(rules, &plan, &decision, LoggedRequest::Copied(log_fields));

    if let (Some(ledger), Some(ticket)) = (cost_ledger, decision.ticket()) {
        ledger.add_reservations(&plan, ticket);
    }
    if let Some(ticket) = decision.ticket()
        && status_receiver.changed().await.is_ok()
    {
        let status = *status_receiver.borrow();
        refund_uncounted_buckets(&state, &plan, ticket, status).await;
        charge_lockout_buckets(&state, &plan, status).await;
    }
    if decision.lease().is_some() {
        while status_receiver.changed().await.is_ok() {}
    }
}

/// Refunds the buckets of each rule whose `count_only` does not include `status`.
///
/// Requests are charged first and refunded later, so that concurrent requests cannot exceed the
/// limit while their statuses are unknown.
async fn refund_uncounted_buckets(
    state: &LimiterState,
    plan: &Plan,
    ticket: Ticket,
    status: StatusCode,
) {
    let LimiterState {
        client, rules, log, ..
    } = state;
    let uncounted_buckets: Vec<Bucket> = plan
        .iter_token_buckets(rules)
        .filter(|&(rule_index, _)| !rules.table.rules[rule_index].counts_status(status))
        .map(|(_, bucket)| bucket.clone())
        .collect();
    if let Err(error) = client.refund(ticket, uncounted_buckets).await {
        log.log_refund_failure(&error);
    }
}
