//! Builds requests to the gateway's endpoints.

use serde_json::{Value, json};

use super::http_client::HttpRequest;

/// Returns a POST to `/v1/{endpoint}`.
pub fn create_api_request(endpoint: &str, body: impl ToString) -> HttpRequest {
    HttpRequest::new(&format!("POST /v1/{endpoint}")).body(body)
}

/// Returns a request body for `tokens` from the bucket `job`, whose limit is 3 per hour.
pub fn create_job_body(tokens: u32) -> Value {
    json!({"buckets": [{"name": "job", "limit": 3, "window_ms": 3_600_000, "tokens": tokens}]})
}

/// Returns a POST to `/v1/check` for one token from the bucket `job`.
pub fn create_check_request() -> HttpRequest {
    create_api_request("check", create_job_body(1))
}

/// Returns the request that a proxy sends to `/v1/auth` to authorize a GET of `target`.
pub fn create_auth_request(target: &str) -> HttpRequest {
    add_forwarding_headers(HttpRequest::new("GET /v1/auth"), target)
}

/// Like [`create_auth_request`], for `/v1/auth/nginx`.
pub fn create_nginx_auth_request(target: &str) -> HttpRequest {
    add_forwarding_headers(HttpRequest::new("GET /v1/auth/nginx"), target)
}

fn add_forwarding_headers(request: HttpRequest, target: &str) -> HttpRequest {
    request
        .header("X-Forwarded-Method", "GET")
        .header("X-Forwarded-Uri", target)
        .header("X-Forwarded-For", "192.0.2.9, 192.0.2.1")
        .header("X-Gateway-Identity-Header", "X-User")
}
