//! A service with plans, a monthly quota, a login lockout, concurrent exports and a budget of model
//! tokens. All of its limits are in `saas.toml`, which it reloads after each change.
//!
//! Start `r-server dev`, set the variables that it prints, and run
//! `RULES=crates/r-tower/examples/saas.toml cargo run -p r-tower --example saas`. Then:
//! `curl -i -H 'Authorization: Bearer token-2' -d 'one two' localhost:3000/api/completions`.

mod common;

use std::convert::Infallible;
use std::env;
use std::fmt::Write;
use std::ops::Range;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Router, middleware};
use futures_util::{StreamExt, stream};
use r_tower::rules::bearer_token;
use r_tower::{CostReporter, CustomLimits, Identity, Plan, RateLimitLayer};

/// The time that the simulated database takes for each exported row.
const ROW_LATENCY: Duration = Duration::from_millis(50);
/// The number of tokens that the simulated model uses for each word of a prompt.
const TOKENS_PER_WORD: u64 = 100;

/// A real service keeps these records in a database, with hashes in place of the secrets.
struct User {
    id: &'static str,
    email: &'static str,
    /// Both the password and the API token.
    secret: &'static str,
    plan: &'static str,
    /// A negotiated limit for the rule `api`.
    api_limit: Option<&'static str>,
}

#[rustfmt::skip]
const USERS: [User; 4] = [
    User { id: "1", email: "free@example.com", secret: "token-1", plan: "free", api_limit: None },
    User { id: "2", email: "pro@example.com", secret: "token-2", plan: "pro", api_limit: None },
    User { id: "3", email: "corp@example.com", secret: "token-3", plan: "enterprise", api_limit: None },
    User { id: "4", email: "deal@example.com", secret: "token-4", plan: "free", api_limit: Some("90/h") },
];

/// Many more users on the free plan, to try `r-ctl top` with. User N has the token `token-N`.
const TRIAL_USER_IDS: Range<u32> = 1000..10_000;

#[tokio::main]
async fn main() -> common::Result {
    let _log_guard = common::init_logging();
    let rules_path = env::var_os("RULES").ok_or("set RULES to the path of saas.toml")?;
    let limits = RateLimitLayer::watch_file(common::build_client()?, rules_path)?;

    let app = Router::new()
        .route("/login/{email}", post(log_in))
        .route("/api/items", get(async || "items\n"))
        .route("/api/reports", post(async || "report\n"))
        .route("/api/exports/{rows}", get(export_rows))
        .route("/api/completions", post(complete_prompt))
        .route("/metrics", get(format_metrics).with_state(limits.clone()))
        .layer(limits)
        // The last layer runs first, so authentication precedes rate limiting.
        .layer(middleware::map_request(authenticate_request));
    common::serve_app(app).await
}

/// Adds the identity, the plan and any custom limit of the user whose token the request has.
async fn authenticate_request(mut request: Request) -> Request {
    let token = bearer_token(request.headers());
    let Some(user) = USERS
        .iter()
        .find(|user| token == Some(user.secret.as_bytes()))
    else {
        if let Some(id) = token.and_then(find_trial_user) {
            request.extensions_mut().insert(Identity(id.to_string()));
            request.extensions_mut().insert(Plan("free".into()));
        }
        return request;
    };

    let extensions = request.extensions_mut();
    extensions.insert(Identity(user.id.into()));
    extensions.insert(Plan(user.plan.into()));
    if let Some(limit) = user.api_limit {
        let limits = limit.parse().expect("USERS has valid limits");
        extensions.insert(CustomLimits::new().with("api", limits));
    }
    request
}

fn find_trial_user(token: &[u8]) -> Option<u32> {
    let id = str::from_utf8(token)
        .ok()?
        .strip_prefix("token-")?
        .parse()
        .ok()?;
    TRIAL_USER_IDS.contains(&id).then_some(id)
}

async fn log_in(Path(email): Path<String>, password: String) -> StatusCode {
    let is_valid = USERS
        .iter()
        .any(|user| user.email.eq_ignore_ascii_case(&email) && user.secret == password);
    if is_valid {
        StatusCode::OK
    } else {
        StatusCode::UNAUTHORIZED
    }
}

async fn export_rows(Path(row_count): Path<u32>) -> Body {
    Body::from_stream(stream::iter(0..row_count).then(async |index| {
        tokio::time::sleep(ROW_LATENCY).await;
        Ok::<_, Infallible>(format!("row {index}\n"))
    }))
}

/// Streams a completion. As with a real model, the usage is known only at the end.
async fn complete_prompt(cost: CostReporter, prompt: String) -> Body {
    let words: Vec<_> = prompt
        .split_whitespace()
        .map(|word| format!("{word}\n"))
        .collect();
    let used_tokens = words.len() as u64 * TOKENS_PER_WORD;
    let usage = stream::once(async move {
        cost.report(used_tokens);
        format!("used {used_tokens} tokens\n")
    });
    Body::from_stream(stream::iter(words).chain(usage).map(Ok::<_, Infallible>))
}

/// Returns the layer's counters in the Prometheus text format.
async fn format_metrics(State(limits): State<RateLimitLayer>) -> String {
    let stats = limits.stats();
    let mut text = format!(
        "rules_last_reload_ok {}\n",
        u8::from(stats.is_last_reload_ok)
    );
    for entry in stats.requests {
        let labels = format!(
            "rule=\"{}\",outcome=\"{}\"",
            entry.rule,
            entry.outcome.as_str()
        );
        let _ = writeln!(text, "rule_requests_total{{{labels}}} {}", entry.count);
    }
    text
}
