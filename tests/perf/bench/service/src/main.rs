//! An axum service with one route, rate-limited by the address in `X-Forwarded-For`. r-bench runs
//! it with the arguments in [`USAGE`].

use std::env;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::routing::get;
use r_tower::{RateLimitLayer, Rules};
use tokio::net::TcpListener;
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::SmartIpKeyExtractor;

const USAGE: &str = "usage: r-bench-service ADDRESS LIMIT WINDOW_SECONDS \
    (none | governor | redis SERVER | r-tower HEADERS_ON_GRANTS NODE...)";
const RESPONSE_BODY: &str = "done";

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let [address, limit, window_seconds, ref limiter @ ..] = arguments[..] else {
        bail!(USAGE);
    };
    let limit = limit.parse()?;
    let window = Duration::from_secs(window_seconds.parse()?);

    let unlimited_router = Router::new().route("/items", get(async || RESPONSE_BODY));
    let router = match *limiter {
        ["none"] => unlimited_router,
        ["r-tower", headers_on_grants, ref nodes @ ..] => unlimited_router.layer(
            build_r_tower_layer(limit, window, headers_on_grants, nodes)?,
        ),
        ["governor"] => {
            let config = GovernorConfigBuilder::default()
                .key_extractor(SmartIpKeyExtractor)
                .period(window)
                .burst_size(limit)
                .finish()
                .context("LIMIT and WINDOW_SECONDS must not be zero")?;
            unlimited_router.layer(GovernorLayer::new(config))
        }
        ["redis", server] => build_redis_router(limit, window, server).await?,
        _ => bail!(USAGE),
    };

    let listener = TcpListener::bind(address).await?;
    println!("listening");
    let service = router.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(listener, service).await?)
}

/// The rule refuses in an outage, so that no local fallback decision is measured as the fleet's.
fn build_r_tower_layer(
    limit: u32,
    window: Duration,
    headers_on_grants: &str,
    nodes: &[&str],
) -> Result<RateLimitLayer> {
    let rules_text = format!(
        "namespace = 'bench'
        headers_on_grants = {headers_on_grants}
        proxies = {{ trusted = ['127.0.0.1'], header = 'X-Forwarded-For' }}
        [[rule]]
        name = 'items'
        paths = ['/items']
        limit = '{limit}/{window:?}'
        on_outage = 'refuse'"
    );
    let client = r_client::Builder::from_env()?.servers(nodes).build()?;
    let rules = Rules::parse(&rules_text, "rules", [])?;
    Ok(RateLimitLayer::new(client, rules)?)
}

/// Calls Redis in the cheapest way: from the handler, with no middleware, over one connection that
/// pipelines the calls of all requests.
async fn build_redis_router(limit: u32, window: Duration, server: &str) -> Result<Router> {
    let client = redis::Client::open(format!("redis://{server}"))?;
    let mut connection = client.get_multiplexed_async_connection().await?;
    let script_hash: String = redis::cmd("SCRIPT")
        .arg("LOAD")
        .arg(include_str!("../../src/servers/gcra.lua"))
        .query_async(&mut connection)
        .await?;
    // axum clones the handler for each request, which would also clone a `String`.
    let script_hash: &str = script_hash.leak();
    let interval_ms = window.as_millis() as u64;

    let handler = async move |request: Request| {
        let mut command = redis::cmd("EVALSHA");
        command
            .arg(script_hash)
            .arg(1)
            .arg(request.headers()["x-forwarded-for"].as_bytes())
            .arg(interval_ms)
            .arg(interval_ms * u64::from(limit));
        match command.query_async(&mut connection).await {
            Ok(0u64) => Ok(RESPONSE_BODY),
            _ => Err(StatusCode::TOO_MANY_REQUESTS),
        }
    };
    Ok(Router::new().route("/items", get(handler)))
}
