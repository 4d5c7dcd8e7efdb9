//! The checks that need the observation of only one node.

use std::time::Duration;

use r_client::Policy;
use r_service::status::{NodeState, NodeStatus};
use r_wire::KeyId;

use super::finding::{Cause, Finding, Level};
use super::observation::{Observation, ProbeResult, find_tenant};
use super::overload_check::check_overload;
use crate::inspect::{Endpoint, StatusError, StatusSample};
use crate::output::{format_duration_ms, format_state};

/// Runs every single-node check. `unit` is the clients' retransmission interval.
pub fn check_node(observation: &Observation, key_id: KeyId, unit: Duration) -> Vec<Finding> {
    let endpoint = &observation.endpoint;
    let mut findings = Vec::new();
    findings.extend(check_probe_result(observation, key_id, unit));
    findings.extend(check_overload(observation));
    findings.extend(check_cold(observation));
    findings.extend(check_clock_skew(observation));
    findings.extend(check_advertised_id(observation));

    match (&observation.status_result, &observation.probe_result) {
        (Ok(sample), _) => findings.extend(check_configuration(endpoint, &sample.status, key_id)),
        (Err(error), ProbeResult::Replied(_)) => {
            let text = format!("{endpoint}: its peers were not checked: {error}");
            findings.push(Finding::warning(Cause::NoStatus, text));
        }
        // `check_probe_result` has reported a fault for this node.
        (Err(_), _) => {}
    }
    findings
}

fn check_cold(observation: &Observation) -> Option<Finding> {
    let sample = observation.status_result.as_ref().ok()?;
    sample.status.cold.then(|| {
        let text = format!(
            "{} is cold: it may lack a peer's counts, so it decides only retransmitted requests",
            observation.endpoint
        );
        Finding::warning(Cause::Cold, text)
    })
}

/// Reports the node's round-trip time, or the most likely reason why it did not reply.
fn check_probe_result(observation: &Observation, key_id: KeyId, unit: Duration) -> Option<Finding> {
    let endpoint = &observation.endpoint;
    let (cause, text) = match (&observation.probe_result, &observation.status_result) {
        (ProbeResult::Replied(reply), _) => {
            return Some(check_round_trip(endpoint, reply.round_trip, unit));
        }
        (ProbeResult::TimedOut { .. }, Ok(sample)) => {
            return diagnose_timeout(observation, sample, key_id);
        }
        (ProbeResult::RepliedToShiftedTimestamp { clock_offset_ms }, _) => {
            let skew = format_clock_skew(endpoint, *clock_offset_ms);
            (
                Cause::ClockSkew,
                format!("{skew}, so it drops every request"),
            )
        }
        (ProbeResult::Failed(error), Ok(_)) => (
            Cause::UdpBlocked,
            format!("{endpoint} is up, but sending UDP to it fails: {error}"),
        ),
        (ProbeResult::Failed(error), Err(_)) => (
            Cause::NodeDown,
            format!("{endpoint} is down or unreachable: {error}"),
        ),
        (ProbeResult::TimedOut { .. }, Err(error @ StatusError::ResponseTimeout(_))) => {
            (Cause::NodeHung, format!("{endpoint} is hung: {error}"))
        }
        (ProbeResult::TimedOut { is_host_up: false }, Err(_)) => (
            Cause::NodeDown,
            format!("{endpoint} is down or unreachable: no response on either UDP or TCP"),
        ),
        (ProbeResult::TimedOut { is_host_up: true }, Err(error)) => (
            Cause::NoReply,
            format!(
                "{endpoint} is up but does not reply to key {key_id}, and the cause is unknown \
                 without its status: {error}"
            ),
        ),
    };
    Some(Finding::fault(cause, text))
}

/// Uses a node's status to explain why it did not reply. Returns `None` if the cause is clock skew
/// or overload, which [`check_clock_skew`] and [`check_overload`] report.
fn diagnose_timeout(
    observation: &Observation,
    sample: &StatusSample,
    key_id: KeyId,
) -> Option<Finding> {
    let endpoint = &observation.endpoint;
    let status = &sample.status;

    let Some(tenant) = find_tenant(status, key_id) else {
        let text = format!("{endpoint} does not know key {key_id}");
        return Some(Finding::fault(Cause::KeyUnknownToNode, text));
    };
    if status.state != NodeState::Serving {
        let state = format_state(status.state);
        let text = format!("{endpoint} is not serving because it is {state}");
        return Some(Finding::fault(Cause::NotServing, text));
    }
    if sample.clock_offset_ms.unsigned_abs() > status.clock_tolerance_ms {
        return None;
    }

    if !observation.was_ready_during_probe(key_id) {
        let text = format!(
            "{endpoint} did not reply to key {key_id}, and the cause is unknown because it \
             restarted or changed its state during the check"
        );
        return Some(Finding::fault(Cause::NoReply, text));
    }

    let has_new_datagrams = |outcome| observation.count_new_datagrams(outcome) > Some(0);
    let has_new_auth_failures =
        has_new_datagrams("not_authentic") || has_new_datagrams("wrong_auth_type");
    if has_new_auth_failures {
        let text = format!("{endpoint} has a different secret or auth method for key {key_id}");
        return Some(Finding::fault(Cause::KeyDiffers, text));
    }

    // Shedding another tenant's requests does not explain the timeout. Expiry affects every tenant.
    let is_tenant_shed = tenant.admit_fraction.is_some_and(|fraction| fraction < 1.0);
    if is_tenant_shed || has_new_datagrams("expired") {
        return None;
    }

    let text = format!("{endpoint} is serving and knows key {key_id}, but UDP datagrams are lost");
    Some(Finding::fault(Cause::UdpBlocked, text))
}

fn check_round_trip(endpoint: &Endpoint, round_trip: Duration, unit: Duration) -> Finding {
    let round_trip_ms = round_trip.as_secs_f64() * 1e3;
    let measurement = format!("{endpoint} answers in {round_trip_ms:.1} ms");
    let horizon = Policy {
        unit,
        ..Policy::default()
    }
    .horizon();

    if round_trip >= horizon {
        let text = format!(
            "{measurement}, so it is too far away: with a unit of only {unit:?}, calls time out \
             after {horizon:?} and are still charged"
        );
        Finding::fault(Cause::SlowRoundTrip, text)
    } else if round_trip >= unit {
        let text = format!(
            "{measurement}, but clients wait only {unit:?} before they retransmit or use another \
             node's reply"
        );
        Finding::fault(Cause::SlowRoundTrip, text)
    } else if round_trip > unit / 2 {
        let text = format!("{measurement}, more than half of the clients' unit of {unit:?}");
        Finding::warning(Cause::SlowRoundTrip, text)
    } else {
        Finding::new(Level::Ok, Cause::Answers, measurement)
    }
}

/// Reports a fault if the skew exceeds the node's tolerance, and a warning if it exceeds half.
fn check_clock_skew(observation: &Observation) -> Option<Finding> {
    let sample = observation.status_result.as_ref().ok()?;
    let tolerance_ms = sample.status.clock_tolerance_ms;
    let level = match sample.clock_offset_ms.unsigned_abs() {
        skew_ms if skew_ms > tolerance_ms => Level::Fault,
        skew_ms if skew_ms > tolerance_ms / 2 => Level::Warning,
        _ => return None,
    };

    let skew = format_clock_skew(&observation.endpoint, sample.clock_offset_ms);
    let tolerance = format_duration_ms(tolerance_ms);
    let text = format!("{skew}, and it drops requests if the skew exceeds {tolerance}");
    Some(Finding::new(level, Cause::ClockSkew, text))
}

fn format_clock_skew(endpoint: &Endpoint, clock_offset_ms: i64) -> String {
    let direction = if clock_offset_ms > 0 {
        "ahead of"
    } else {
        "behind"
    };
    let seconds = clock_offset_ms.unsigned_abs() as f64 / 1e3;
    format!("the clock of {endpoint} is {seconds:.1} s {direction} this host's")
}

/// Reports a server ID in DNS that differs from the one that the node reports.
fn check_advertised_id(observation: &Observation) -> Option<Finding> {
    let endpoint = &observation.endpoint;
    let advertised_id = endpoint.advertised_id?;
    let actual_id = observation.server_id()?;
    if advertised_id == actual_id {
        return None;
    }

    let text = format!(
        "{endpoint} has the ID {actual_id}, but DNS says {advertised_id}, so clients drop or \
         misattribute its replies"
    );
    Some(Finding::fault(Cause::WrongIdInDns, text))
}

/// Warns of a failed reload, and of `grant_all` or exhausted quotas in the tenant of `key_id`.
fn check_configuration(endpoint: &Endpoint, status: &NodeStatus, key_id: KeyId) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(error) = &status.reload_error {
        let text = format!("{endpoint} could not apply its files as they are written: {error:?}");
        findings.push(Finding::warning(Cause::ReloadFailed, text));
    }

    let Some(tenant) = find_tenant(status, key_id) else {
        return findings;
    };
    if tenant.grants_all {
        let text = format!(
            "{endpoint} grants every request of tenant {:?}",
            tenant.name
        );
        findings.push(Finding::warning(Cause::GrantsAll, text));
    }
    for (quota_name, usage) in &tenant.quotas {
        // The cap on records refuses nothing and has no setting: the oldest are forgotten.
        if usage.used >= usage.limit && quota_name != "records" {
            let text = format!(
                "on {endpoint}, tenant {:?} is at its quota of {} {}",
                tenant.name,
                usage.limit,
                quota_name.escape_debug()
            );
            findings.push(Finding::warning(Cause::QuotaFull, text));
        }
    }
    findings
}
