//! The handlers of the JSON API.

use hyper::StatusCode;
use r_client::json::{BucketSummary, Summary};
use r_client::{Bucket, Client, Error, LeaseGuard, RequestRef, Status, Ticket};
use serde::Serialize;
use serde_json::json;

use crate::body::parse_json;
use crate::client_error::convert_client_error;
use crate::endpoint::Outcome;
use crate::refusal_log::log_refusal;
use crate::response::{ApiError, ApiResponse, JSON_CONTENT_TYPE};
use crate::schema::{
    BucketInput, BucketsRequest, CheckRequest, LeasesRequest, ReportRequest, ReservationRequest,
    convert_buckets, convert_guards, convert_leases, convert_samples, parse_ticket,
};

const MAX_LABEL_BYTES: usize = 128;
/// Identifies the gateway in the fleet's metrics and tables if the caller gives no label.
const DEFAULT_LABEL: &str = "gateway";
/// A request with more buckets and guards gets no default label, because it may fill its datagram.
const MAX_DEFAULT_LABEL_ITEMS: usize = 16;
const MAX_SAMPLES: usize = 256;
const OK_BODY: &str = r#"{"ok":true}"#;

#[derive(Serialize)]
struct CheckResponse<'a> {
    #[serde(flatten)]
    summary: Summary<'a>,
    /// Present for a grant that is refundable or takes a lease.
    #[serde(skip_serializing_if = "Option::is_none")]
    ticket: Option<String>,
}

/// The response to a record or a settlement.
#[derive(Serialize)]
struct UsageResponse<'a> {
    /// Whether the usage of every bucket was applied or queued.
    counted: bool,
    buckets: Vec<BucketSummary<'a>>,
    server_id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    outage: Option<String>,
}

/// `POST /v1/check`: charges all the buckets and leases or none. A refusal also has status 200.
pub async fn handle_check(client: &Client, body: &[u8]) -> Result<ApiResponse, ApiError> {
    let input: CheckRequest = parse_json(body)?;
    let mut buckets = convert_buckets(&input.buckets)?;
    if let Some(leases) = &input.leases {
        buckets.extend(convert_leases(leases)?);
    }
    let guards = convert_guards(input.guards.as_deref().unwrap_or_default())?;
    let default_label =
        (buckets.len() + guards.len() <= MAX_DEFAULT_LABEL_ITEMS).then_some(DEFAULT_LABEL);
    let request = RequestRef {
        buckets: &buckets,
        guards: &guards,
        label: input.label.as_deref().or(default_label),
        refundable: input.refundable.unwrap_or(false),
    };
    if request.buckets.is_empty() && request.guards.is_empty() {
        let cause = "at least one bucket, lease or guard is required";
        return Err(ApiError::invalid_field("buckets", cause));
    }
    if let Some(label) = request.label
        && !(1..=MAX_LABEL_BYTES).contains(&label.len())
    {
        let cause = format_args!("length must be 1 to {MAX_LABEL_BYTES} bytes");
        return Err(ApiError::invalid_field("label", cause));
    }

    let result = if input.has_fallback() {
        // Boxed, so that it does not enlarge the future of a plain check.
        Box::pin(client.admit(request)).await.map_err(Error::from)
    } else {
        client.check(request).await
    };
    let decision = result.map_err(|error| convert_client_error(client, request, error))?;
    // The caller renews and releases the leases, through any gateway.
    let lease_ticket = decision.lease().cloned().map(LeaseGuard::detach);

    let outcome = if decision.is_granted() {
        Outcome::Granted
    } else {
        log_refusal(request, &decision);
        Outcome::Refused
    };
    let response = CheckResponse {
        summary: Summary::new(&request, &decision),
        ticket: lease_ticket
            .or(decision.ticket())
            .map(|ticket| ticket.to_string()),
    };
    Ok(ApiResponse::json(StatusCode::OK, outcome, &response))
}

/// `POST /v1/report`: queues latency samples, which the fleet does not acknowledge.
pub fn handle_report(client: &Client, body: &[u8]) -> Result<ApiResponse, ApiError> {
    let input: ReportRequest = parse_json(body)?;
    let samples = convert_samples(&input.samples)?;
    if !(1..=MAX_SAMPLES).contains(&samples.len()) {
        let cause = format_args!("must contain 1 to {MAX_SAMPLES} items");
        return Err(ApiError::invalid_field("samples", cause));
    }

    for (tracker, latency) in &samples {
        client
            .report(tracker, *latency)
            .map_err(|error| ApiError::invalid_field("samples", error))?;
    }

    let response = json!({ "accepted": samples.len() });
    Ok(ApiResponse::json(
        StatusCode::ACCEPTED,
        Outcome::Ok,
        &response,
    ))
}

/// `POST /v1/refund`: returns tokens of a refundable grant to their buckets.
pub async fn handle_refund(client: &Client, body: &[u8]) -> Result<ApiResponse, ApiError> {
    let input: ReservationRequest = parse_json(body)?;
    let ticket = parse_ticket(&input.ticket)?;
    let buckets = convert_required_buckets(&input.buckets)?;

    let result = client.refund(ticket, &buckets).await;
    build_freed_response(client, &buckets, result)
}

/// `POST /v1/settle`: replaces the tokens of a refundable grant by the real usage.
pub async fn handle_settle(client: &Client, body: &[u8]) -> Result<ApiResponse, ApiError> {
    let input: ReservationRequest = parse_json(body)?;
    let ticket = parse_ticket(&input.ticket)?;
    let buckets = convert_required_buckets(&input.buckets)?;
    // The default of 1 would free almost the whole reservation.
    if let Some(index) = input
        .buckets
        .iter()
        .position(|bucket| bucket.tokens.is_none())
    {
        let field = format_args!("buckets[{index}].tokens");
        return Err(ApiError::invalid_field(field, "the real usage is required"));
    }

    let result = client.settle(ticket, &buckets).await;
    build_usage_response(client, &buckets, result)
}

/// `POST /v1/record`: charges each bucket, even past its limit.
pub async fn handle_record(client: &Client, body: &[u8]) -> Result<ApiResponse, ApiError> {
    let buckets = parse_buckets_request(body)?;
    let result = client.record(&buckets).await;
    build_usage_response(client, &buckets, result)
}

/// `POST /v1/credit`: returns tokens to each bucket without a ticket.
pub async fn handle_credit(client: &Client, body: &[u8]) -> Result<ApiResponse, ApiError> {
    let buckets = parse_buckets_request(body)?;
    let result = client.credit(&buckets).await;
    build_freed_response(client, &buckets, result)
}

/// `POST /v1/reset`: frees all the used tokens of each bucket.
pub async fn handle_reset(client: &Client, body: &[u8]) -> Result<ApiResponse, ApiError> {
    let buckets = parse_buckets_request(body)?;
    let result = client.reset(&buckets).await;
    build_freed_response(client, &buckets, result)
}

/// `POST /v1/renew`: extends the leases of a ticket by their TTL.
pub async fn handle_renew(client: &Client, body: &[u8]) -> Result<ApiResponse, ApiError> {
    let (ticket, leases) = parse_leases_request(body)?;
    let is_renewed = client
        .renew(ticket, &leases)
        .await
        .map_err(|error| convert_client_error(client, &leases, error))?;
    let response = json!({ "renewed": is_renewed });
    Ok(ApiResponse::json(StatusCode::OK, Outcome::Ok, &response))
}

/// `POST /v1/release`: frees the slots of a ticket.
pub async fn handle_release(client: &Client, body: &[u8]) -> Result<ApiResponse, ApiError> {
    let (ticket, leases) = parse_leases_request(body)?;
    client
        .release(ticket, &leases)
        .await
        .map_err(|error| convert_client_error(client, &leases, error))?;
    Ok(ApiResponse::ok(JSON_CONTENT_TYPE, OK_BODY))
}

/// `GET /healthz`: always succeeds.
pub(crate) fn handle_health() -> ApiResponse {
    ApiResponse::ok(JSON_CONTENT_TYPE, OK_BODY)
}

/// `GET /readyz`: succeeds only if a server replies to a probe. The client's statistics are not
/// used, because they are stale while the gateway is idle.
pub(crate) async fn handle_readiness(client: &Client) -> Result<ApiResponse, ApiError> {
    client.probe().await?;
    Ok(ApiResponse::ok(JSON_CONTENT_TYPE, OK_BODY))
}

fn convert_required_buckets(inputs: &[BucketInput]) -> Result<Vec<Bucket>, ApiError> {
    if inputs.is_empty() {
        return Err(ApiError::invalid_field("buckets", "must not be empty"));
    }
    convert_buckets(inputs)
}

fn parse_buckets_request(body: &[u8]) -> Result<Vec<Bucket>, ApiError> {
    let input: BucketsRequest = parse_json(body)?;
    convert_required_buckets(&input.buckets)
}

fn parse_leases_request(body: &[u8]) -> Result<(Ticket, Vec<Bucket>), ApiError> {
    let input: LeasesRequest = parse_json(body)?;
    let ticket = parse_ticket(&input.ticket)?;
    if input.leases.is_empty() {
        return Err(ApiError::invalid_field("leases", "must not be empty"));
    }
    if let Some(index) = input
        .leases
        .iter()
        .position(|lease| lease.tokens == Some(0))
    {
        let field = format_args!("leases[{index}].tokens");
        return Err(ApiError::invalid_field(field, "0 is valid only in a check"));
    }
    Ok((ticket, convert_leases(&input.leases)?))
}

/// Builds the response to a refund, credit or reset of `buckets`. `result` has the number of tokens
/// freed.
fn build_freed_response(
    client: &Client,
    buckets: &[Bucket],
    result: Result<u64, Error>,
) -> Result<ApiResponse, ApiError> {
    let freed_tokens = result.map_err(|error| convert_client_error(client, buckets, error))?;
    let response = json!({ "freed": freed_tokens });
    Ok(ApiResponse::json(StatusCode::OK, Outcome::Ok, &response))
}

/// Builds the response to a record or settlement of `buckets`. Its status is 202 if the usage is
/// only queued for write-back.
fn build_usage_response(
    client: &Client,
    buckets: &[Bucket],
    result: Result<Status, Error>,
) -> Result<ApiResponse, ApiError> {
    let status = result.map_err(|error| convert_client_error(client, buckets, error))?;
    let summary = Summary::new(buckets, &status);
    let is_queued = summary.outage.is_some();

    let response = UsageResponse {
        counted: summary.allowed || is_queued,
        buckets: summary.buckets,
        server_id: summary.server_id,
        outage: summary.outage,
    };
    let http_status = if is_queued {
        StatusCode::ACCEPTED
    } else {
        StatusCode::OK
    };
    Ok(ApiResponse::json(http_status, Outcome::Ok, &response))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::Duration;

    use hyper::HeaderMap;
    use r_client::NoDecision;
    use r_client::testing::TestFleet;
    use r_wire::{ApiKey, AuthMethod, KeyFormat, Quotas};
    use tokio::time::sleep;

    use super::*;
    use crate::forward_auth::ForwardAuth;

    async fn get_readiness_status(client: &Client) -> StatusCode {
        let result = handle_readiness(client).await;
        result.unwrap_or_else(ApiError::into_response).http.status()
    }

    #[tokio::test(start_paused = true)]
    async fn readiness_requires_a_reply_for_any_window_quota() {
        for window_ms in [None, Some(512)] {
            let quotas = Quotas {
                window_ms,
                ..Quotas::default()
            };
            let key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, quotas).unwrap();
            let fleet = TestFleet::with_key(key);
            let client = fleet.client();
            assert_eq!(get_readiness_status(&client).await, 200, "{window_ms:?}");

            fleet.set_silent(true);
            assert_eq!(get_readiness_status(&client).await, 503, "{window_ms:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn overloaded_fleet_fails_checks_but_not_readiness_and_forward_auth_keeps_its_count() {
        let fleet = TestFleet::new();
        let client = fleet.client();
        let mut rules_file = tempfile::NamedTempFile::new().unwrap();
        let rules = b"namespace = 'shop'\n[[rule]]\nname = 'once'\nlimit = '1/h'";
        rules_file.write_all(rules).unwrap();
        let forward_auth = ForwardAuth::load(rules_file.path(), None, None, &client).unwrap();
        let mut headers = HeaderMap::new();
        headers.insert("x-forwarded-method", "GET".parse().unwrap());
        headers.insert("x-forwarded-uri", "/".parse().unwrap());
        headers.insert("x-forwarded-for", "192.0.2.1".parse().unwrap());
        assert!(matches!(
            forward_auth.decide_request(&mut headers).await,
            Ok(Ok(_))
        ));

        fleet.set_shed_fraction(0.5);
        tokio::spawn(generate_load(client.clone()));
        sleep(Duration::from_millis(700)).await;

        let check_body = br#"{"buckets": [{"name": "job", "limit": 100, "window_ms": 1000}]}"#;
        let expected_message = NoDecision::FleetOverloaded.to_string();
        let mut throttled_count = 0;
        for _ in 0..15 {
            assert_eq!(get_readiness_status(&client).await, 200);
            assert!(matches!(
                forward_auth.decide_request(&mut headers).await,
                Ok(Err(_))
            ));

            if let Err(error) = handle_check(&client, check_body).await {
                let response = error.into_response().http;
                assert_eq!(response.status(), 503);
                assert_eq!(response.headers()["retry-after"], "1");
                let body = String::from_utf8_lossy(response.body());
                throttled_count += u32::from(body.contains(&expected_message));
            }
        }
        assert!(throttled_count > 0 && client.stats().fallbacks > 0);
    }

    /// Starts 10 calls in each millisecond, for 3 s.
    async fn generate_load(client: Client) {
        for _ in 0..3000 {
            for _ in 0..10 {
                let client = client.clone();
                tokio::spawn(async move { client.peek(Bucket::per_hour("load", 10)).await });
            }
            sleep(Duration::from_millis(1)).await;
        }
    }
}
