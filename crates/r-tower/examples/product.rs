//! Applies all the rate limits of a product, which are defined in `product.toml`.
//!
//! Start `r-server dev`, set the variables that it prints, and run
//! `cargo run -p r-tower --example product`. Then: `curl -i -X POST localhost:3000/api/feedback`.

mod common;

use axum::extract::Request;
use axum::routing::{any, get, post};
use axum::{Router, middleware};
use r_tower::rules::bearer_token;
use r_tower::{Identity, RateLimitLayer, VerifiedToken};

/// Session secrets and their user IDs. A real service keeps these and the API tokens in a database.
const SESSIONS: [(&str, &str); 2] = [("session-1", "user-1"), ("session-2", "user-2")];
const API_TOKENS: [&str; 2] = ["token-1", "token-2"];

#[tokio::main]
async fn main() -> common::Result {
    let _log_guard = common::init_logging();
    let rules = common::parse_rules(include_str!("product.toml"), "product.toml")?;
    let limits = RateLimitLayer::new(common::build_client()?, rules)?;

    let handler = async || "done\n";
    let app = Router::new()
        .route("/api/public/{*page}", get(handler).post(handler))
        .route("/api/auth/{*step}", any(handler))
        .route("/api/v1/{*resource}", any(handler))
        .route("/api/projects", get(handler).post(handler))
        .route("/api/uploads", post(handler))
        .route("/api/feedback", post(handler))
        .route("/api/integrations/{provider}/connect", post(handler))
        .route("/api/integrations/{provider}/token", post(handler))
        .route("/api/webhooks/{provider}", post(handler))
        .route("/mcp", post(handler))
        .route("/mcp/{token}", post(handler))
        .route("/healthz", get(handler))
        .layer(limits)
        // The last layer runs first, so authentication precedes rate limiting.
        .layer(middleware::map_request(authenticate_request));
    common::serve_app(app).await
}

/// Adds `Identity` for a valid session and `VerifiedToken` for a valid API token.
///
/// A request with an invalid session stays anonymous, and one with an invalid token is also charged
/// to its address. So inventing credentials gains a client no additional requests.
async fn authenticate_request(mut request: Request) -> Request {
    let bearer = bearer_token(request.headers());
    let session = SESSIONS
        .iter()
        .find(|(secret, _)| bearer == Some(secret.as_bytes()));

    let path_token = request.uri().path().strip_prefix("/mcp/");
    let presented_token = bearer.or(path_token.map(str::as_bytes));
    let api_token = API_TOKENS
        .iter()
        .find(|token| presented_token == Some(token.as_bytes()));

    let extensions = request.extensions_mut();
    if let Some((_, user_id)) = session {
        extensions.insert(Identity(user_id.to_string()));
    }
    if let Some(token) = api_token {
        extensions.insert(VerifiedToken(token.to_string()));
    }
    request
}
