//! An HTTP gateway to a RateLimitly fleet: a JSON API, and forward auth for reverse proxies.
//!
//! `run.rs` starts the server. `routes.rs` authorizes each request and dispatches it to `api.rs` or
//! `forward_auth.rs`. `rls.rs` runs Envoy's rate limit service.
//! `docs/guides/gateway.md` in the repository is the guide.

// These modules are public only for the fuzz targets.
#[doc(hidden)]
pub mod api;
#[doc(hidden)]
pub mod forward_auth;
#[doc(hidden)]
pub mod nginx;

mod body;
mod cli;
mod client_error;
mod config;
mod endpoint;
mod json_numbers;
mod metrics;
mod refusal_log;
mod response;
mod rls;
mod routes;
mod run;
mod schema;
mod tokens;
mod trusted_header;

pub use cli::{command, main};
