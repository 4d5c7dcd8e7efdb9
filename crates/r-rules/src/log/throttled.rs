//! The limiter's log, and its lines other than refusals.

use std::sync::OnceLock;

use r_client::{Error, InvalidRequest, Source};
use r_service::log_throttle::Throttle;
use tokio::time::Instant;
use tracing::warn;

use super::fields::{MAX_FIELD_BYTES, RequestLogFields, truncate_field};
use super::refusals::RefusalLog;
use crate::config::proxies::ForwardingError;
use crate::error::{EvaluationError, RulesError};
use crate::request::address::X_FORWARDED_FOR;
use crate::request::info::RequestInfo;
use crate::rules::Rules;

/// The number of unknown plans for each rule that are logged only once. Others are throttled.
const MAX_REMEMBERED_PLANS: usize = 16;

/// The limiter's log. Each kind of line has its own throttle, so that a frequent kind does not
/// suppress the others.
pub struct ThrottledLog {
    pub refusals: RefusalLog,
    outages: Throttle,
    old_servers: Throttle,
    /// Missing and invalid client addresses, by `ForwardingError`.
    forwarding_errors: [Throttle; 2],
    /// Evaluation errors that any client can cause (status 400).
    client_errors: Throttle,
    /// Evaluation errors that the service's configuration causes (status 500).
    server_errors: Throttle,
    /// The unknown plans that have been logged, by rule index. A rule's own limit often serves an
    /// unlisted free plan, so this is read for many requests and takes no lock.
    logged_plans: Vec<[OnceLock<String>; MAX_REMEMBERED_PLANS]>,
    unknown_plans: Throttle,
    invalid_custom_limits: Throttle,
}

impl ThrottledLog {
    pub fn new(rule_count: usize) -> Self {
        Self {
            refusals: RefusalLog::new(rule_count),
            outages: Throttle::default(),
            old_servers: Throttle::default(),
            forwarding_errors: Default::default(),
            client_errors: Throttle::default(),
            server_errors: Throttle::default(),
            logged_plans: vec![Default::default(); rule_count],
            unknown_plans: Throttle::default(),
            invalid_custom_limits: Throttle::default(),
        }
    }

    /// Logs that the rule at `rule_index` does not list `plan_name`.
    pub fn log_unknown_plan(&self, rules: &Rules, rule_index: usize, plan_name: &str) {
        let plan_name = &plan_name[..plan_name.floor_char_boundary(MAX_FIELD_BYTES)];
        let mut is_new = false;
        let is_remembered = self.logged_plans[rule_index].iter().any(|slot| {
            let logged_name = slot.get_or_init(|| {
                is_new = true;
                plan_name.to_owned()
            });
            logged_name == plan_name
        });
        if is_new || (!is_remembered && try_acquire(&self.unknown_plans).is_some()) {
            let rule = rules.table.rules[rule_index].name.as_str();
            warn!(
                rule,
                plan = plan_name,
                "unknown plan; applying the rule's own limit"
            );
        }
    }

    pub fn log_invalid_custom_limits(&self, rule_name: &str, error: &RulesError) {
        if let Some(skipped) = try_acquire(&self.invalid_custom_limits) {
            let rule = truncate_field(rule_name.as_bytes());
            warn!(rule, %error, skipped, "ignoring a request's custom limits");
        }
    }

    /// Logs a warning if `source` shows that `on_outage` decided instead of the fleet.
    pub fn log_if_outage(&self, source: Source) {
        match source {
            Source::Outage(cause) if let Some(skipped) = try_acquire(&self.outages) => {
                warn!(%cause, skipped, "no decision from the fleet; applying on_outage");
            }
            Source::NoRoom if let Some(skipped) = try_acquire(&self.outages) => {
                warn!(
                    skipped,
                    "tenant has no capacity for a new bucket; applying on_outage"
                );
            }
            _ => {}
        }
    }

    pub fn log_old_server(&self, error: &InvalidRequest) {
        if let Some(skipped) = try_acquire(&self.old_servers) {
            warn!(%error, skipped, "a server lacks a limit of the rules; applying on_outage");
        }
    }

    pub fn log_lockout_failure(&self, error: &Error) {
        if let Some(skipped) = try_acquire(&self.outages) {
            warn!(%error, skipped, "cannot count a response for block_for");
        }
    }

    pub fn log_settle_failure(&self, error: &Error) {
        if let Some(skipped) = try_acquire(&self.outages) {
            warn!(%error, skipped, "cannot settle a reported cost; estimated_cost may remain charged");
        }
    }

    pub fn log_refund_failure(&self, error: &Error) {
        if let Some(skipped) = try_acquire(&self.outages) {
            warn!(%error, skipped, "count_only refund failed; the request may remain charged");
        }
    }

    /// Logs that `request` is charged to a trusted proxy instead of its client.
    pub fn log_forwarding_error(
        &self,
        rules: &Rules,
        error: ForwardingError,
        request: &RequestInfo,
    ) {
        let Some(skipped) = try_acquire(&self.forwarding_errors[error as usize]) else {
            return;
        };
        let proxies = rules.table.proxies.as_ref();
        let cause = match error {
            ForwardingError::Missing => "sent no client address",
            ForwardingError::Invalid => "sent a client address that cannot be parsed",
        };
        warn!(
            proxy = rules.find_client_address(request).map(display),
            header = proxies
                .map_or(&X_FORWARDED_FOR, |proxies| &proxies.header)
                .as_str(),
            skipped,
            "a trusted proxy {cause}; charging the proxy's own address"
        );
    }

    /// Logs `error`, which the rule at `rule_index` raised, if that rule is known.
    pub fn log_evaluation_error(
        &self,
        rules: &Rules,
        error: EvaluationError,
        rule_index: Option<usize>,
        request: &RequestInfo,
    ) {
        let (error_throttle, cause) = match error {
            EvaluationError::AmbiguousPath => {
                (&self.client_errors, "the path has too many normalizations")
            }
            EvaluationError::RepeatedValue => (
                &self.client_errors,
                "a header or query parameter used in the key is repeated",
            ),
            EvaluationError::OldServer => (
                &self.server_errors,
                "a server is too old for a calendar period, block_for, max_concurrent or a large \
                 amount; upgrade every node",
            ),
            EvaluationError::TooManyRules => (
                &self.server_errors,
                "the matching rules do not fit in one datagram",
            ),
            EvaluationError::MissingPeerAddress => (
                &self.server_errors,
                "the peer address is missing; with axum, serve \
                 into_make_service_with_connect_info::<SocketAddr>(), or on a Unix socket add the \
                 extension UnixSocketPeer",
            ),
        };
        // A shadow rule uses its own throttle, so that it cannot suppress lines for real refusals.
        let (skipped, action) = match rule_index {
            Some(index) if rules.table.rules[index].shadow => (
                self.refusals.try_acquire_for_error(index, cause),
                "would refuse",
            ),
            _ => (try_acquire(error_throttle), "cannot evaluate"),
        };
        let Some(skipped) = skipped else {
            return;
        };

        let fields = RequestLogFields::new(rules, request);
        warn!(
            rule = rule_index.map(|index| rules.table.rules[index].name.as_str()),
            address = fields.address.map(display),
            path = fields.path,
            skipped,
            "{action} a request: {cause}"
        );
    }
}

fn try_acquire(throttle: &Throttle) -> Option<u64> {
    throttle.try_acquire(Instant::now().into_std())
}
