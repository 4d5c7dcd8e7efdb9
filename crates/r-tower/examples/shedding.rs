//! Sheds load while a backend is slow, and recovers when it is fast again.
//! The guard is in `shedding.toml`.
//!
//! Start `r-server dev`, set the variables that it prints, and run
//! `cargo run -p r-tower --example shedding`. Slow the backend with
//! `curl -X PUT localhost:3000/delay/400`, and request `localhost:3000/search` a few times.

mod common;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use axum::routing::{get, put};
use r_tower::RateLimitLayer;

static BACKEND_DELAY_MS: AtomicU64 = AtomicU64::new(0);

#[tokio::main]
async fn main() -> common::Result {
    let _log_guard = common::init_logging();
    let rules = common::parse_rules(include_str!("shedding.toml"), "shedding.toml")?;

    let set_delay =
        async |Path(delay_ms): Path<u64>| BACKEND_DELAY_MS.store(delay_ms, Ordering::Relaxed);
    let app = Router::new()
        .route("/search", get(handle_search))
        .route("/delay/{ms}", put(set_delay))
        .layer(RateLimitLayer::new(common::build_client()?, rules)?);
    common::serve_app(app).await
}

async fn handle_search() -> &'static str {
    let delay_ms = BACKEND_DELAY_MS.load(Ordering::Relaxed);
    tokio::time::sleep(Duration::from_millis(delay_ms)).await;
    "results\n"
}
