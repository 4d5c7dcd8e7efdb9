//! Maps each HTTP request to an asset or an API call, and sets the security headers.

use std::fmt::Display;
use std::sync::Arc;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, StatusCode};
use r_client::{Client, NoDecision};
use serde::Serialize;
use serde_json::json;

use super::access::{Token, is_same_origin};
use super::assets::find_asset;
use super::caller::{Selector, read_details, reset_usage};
use super::state::SharedState;

const MAX_BODY_BYTES: usize = 32 << 10;

/// The headers of every response.
const SECURITY_HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    // With `no-referrer`, a browser may send `Origin: null` in the page's own POST requests.
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

type Response = hyper::Response<Full<Bytes>>;

pub struct Router {
    pub token: Token,
    pub client: Client,
    pub state: Arc<SharedState>,
}

struct HttpError {
    status: StatusCode,
    message: String,
}

impl Router {
    pub async fn handle_request(&self, request: Request<Incoming>) -> Response {
        let mut response = self.route_request(request).await.unwrap_or_else(|error| {
            let mut response = create_json_response(&json!({"error": error.message}));
            *response.status_mut() = error.status;
            response
        });
        for (name, value) in SECURITY_HEADERS {
            response
                .headers_mut()
                .insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn route_request(&self, request: Request<Incoming>) -> Result<Response, HttpError> {
        let (head, body) = request.into_parts();
        if !is_same_origin(&head.headers) {
            let message = "Host must be localhost or an IP address, and Origin must match it";
            return Err(HttpError::new(StatusCode::FORBIDDEN, message));
        }
        // The assets contain no data, and the page cannot send the token before it has loaded.
        if head.method == Method::GET
            && let Some(asset) = find_asset(head.uri.path())
        {
            return Ok(create_response(asset.content_type, asset.contents.into()));
        }
        if !self.token.is_presented_in(&head.headers) {
            let message =
                "The token is missing or wrong. Open the URL that `r-ctl console` printed.";
            return Err(HttpError::new(StatusCode::UNAUTHORIZED, message));
        }

        let Self { client, state, .. } = self;
        match (head.method, head.uri.path()) {
            (Method::GET, "/api/state") => Ok(create_json_response(&*state.lock())),
            (Method::POST, "/api/doctor") => {
                state.request_doctor_run();
                Ok(create_json_response(&json!({})))
            }
            // A search may contain a secret, so it is not part of the URL.
            (Method::POST, "/api/caller") => {
                let details = read_details(state, client, read_selector(body).await?).await?;
                Ok(create_json_response(&details))
            }
            (Method::POST, "/api/reset") => {
                let freed_tokens = reset_usage(state, client, read_selector(body).await?).await?;
                Ok(create_json_response(&json!({"freed_tokens": freed_tokens})))
            }
            _ => Err(HttpError::new(
                StatusCode::NOT_FOUND,
                "no such method and path",
            )),
        }
    }
}

impl HttpError {
    fn new(status: StatusCode, message: impl Display) -> Self {
        Self {
            status,
            message: format!("{message:#}"),
        }
    }
}

impl From<anyhow::Error> for HttpError {
    fn from(error: anyhow::Error) -> Self {
        if error.is::<NoDecision>() {
            Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
        } else {
            Self::new(StatusCode::UNPROCESSABLE_ENTITY, error)
        }
    }
}

async fn read_selector(body: Incoming) -> Result<Selector, HttpError> {
    let body = Limited::new(body, MAX_BODY_BYTES)
        .collect()
        .await
        .map_err(|error| HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, error))?;
    serde_json::from_slice(&body.to_bytes())
        .map_err(|error| HttpError::new(StatusCode::BAD_REQUEST, error))
}

fn create_json_response(value: &impl Serialize) -> Response {
    let json = serde_json::to_vec(value).expect("every map has string keys");
    create_response("application/json", json.into())
}

fn create_response(content_type: &'static str, body: Bytes) -> Response {
    let mut response = Response::new(Full::new(body));
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
