//! Converts between HTTP statuses and gRPC status codes, which are sent in the `grpc-status`
//! header.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use r_rules::Refusal;

static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

const INVALID_ARGUMENT: u16 = 3;
const RESOURCE_EXHAUSTED: u16 = 8;
const INTERNAL: u16 = 13;

/// Returns the request's content type if it is gRPC or gRPC-Web.
pub fn get_grpc_content_type(headers: &HeaderMap) -> Option<&HeaderValue> {
    headers
        .get(CONTENT_TYPE)
        .filter(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// Builds a trailers-only gRPC response: HTTP status 200, an empty body, and the error in headers.
pub fn build_grpc_refusal(refusal: Refusal, content_type: HeaderValue) -> Response<Bytes> {
    let code = match refusal.status {
        StatusCode::BAD_REQUEST => INVALID_ARGUMENT,
        StatusCode::INTERNAL_SERVER_ERROR => INTERNAL,
        _ => RESOURCE_EXHAUSTED,
    };
    let message = HeaderValue::from_static(refusal.message());
    // Without a pushback, a client retries with its own backoff. A negative one disables retries.
    let pushback_ms = refusal
        .retry_after
        .map_or(-1, |delay| delay.as_millis() as i64);

    let mut headers = refusal.headers;
    headers.insert(CONTENT_TYPE, content_type);
    headers.insert(&GRPC_STATUS, code.into());
    headers.insert("grpc-message", message);
    headers.insert("grpc-retry-pushback-ms", pushback_ms.into());

    let mut response = Response::default();
    *response.headers_mut() = headers;
    response
}

/// Returns the HTTP status of `response`, or the closest equivalent of the gRPC error in its
/// headers. An error after the first message is in the trailers, which are not read.
pub fn get_effective_status<B>(response: &Response<B>) -> StatusCode {
    let Some(code) = response.headers().get(&GRPC_STATUS) else {
        return response.status();
    };
    match code.as_bytes() {
        b"0" => response.status(),
        // CANCELLED, INVALID_ARGUMENT, FAILED_PRECONDITION, OUT_OF_RANGE
        b"1" | b"3" | b"9" | b"11" => StatusCode::BAD_REQUEST,
        b"16" => StatusCode::UNAUTHORIZED,     // UNAUTHENTICATED
        b"7" => StatusCode::FORBIDDEN,         // PERMISSION_DENIED
        b"5" => StatusCode::NOT_FOUND,         // NOT_FOUND
        b"6" | b"10" => StatusCode::CONFLICT,  // ALREADY_EXISTS, ABORTED
        b"8" => StatusCode::TOO_MANY_REQUESTS, // RESOURCE_EXHAUSTED
        b"12" => StatusCode::NOT_IMPLEMENTED,  // UNIMPLEMENTED
        b"14" => StatusCode::SERVICE_UNAVAILABLE, // UNAVAILABLE
        b"4" => StatusCode::GATEWAY_TIMEOUT,   // DEADLINE_EXCEEDED
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
