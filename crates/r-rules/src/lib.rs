//! Rate-limit rules for HTTP requests, independent of any web framework.
//!
//! [`Rules`] holds a validated rules file. A [`Limiter`] evaluates it for each request:
//!
//! 1. Find the rules that match the [`RequestInfo`] (`matching.rs`).
//! 2. Compute the buckets and guards of those rules (`planner.rs`, `plan.rs`).
//! 3. Send them to the fleet in one request, so that all are charged or none is (`limiter.rs`).
//! 4. Return an [`Admission`], or log and return a [`Refusal`].
//!
//! ```
//! use http::{HeaderMap, Method};
//! use r_rules::{Limiter, RequestInfo, Rules};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), r_rules::RulesError> {
//! # let fleet = r_client::testing::TestFleet::new();
//! # let client = fleet.client();
//! let text = "namespace = 'shop'\nrule = [{ name = 'login', paths = ['/login'], limit = '1/h' }]";
//! let limiter = Limiter::new(client, Rules::parse(text, "rules.toml", [])?)?;
//! let request = RequestInfo {
//!     method: &Method::POST,
//!     target: b"/login",
//!     authority: None,
//!     headers: &HeaderMap::new(),
//!     peer: Some([192, 0, 2, 1].into()),
//!     is_unix_socket: false,
//!     identity: None,
//!     verified_token: None,
//!     plan: None,
//!     custom_limits: None,
//! };
//! assert!(limiter.admit(&request).await.is_ok());
//! assert!(limiter.admit(&request).await.is_err_and(|refusal| refusal.status == 429));
//! # Ok(()) }
//! ```
//!
//! `r-tower` and `r-gateway` are built on this crate. `docs/reference/rules.md` in the repository
//! describes the file format.

mod compiled;
mod completion;
mod config;
mod cost_ledger;
mod custom_limits;
mod deferred;
mod error;
pub mod explain;
mod key_names;
mod key_overrides;
mod key_value;
mod limiter;
mod limiter_state;
mod lockout;
mod log;
mod lookup;
mod matching;
mod old_server;
mod plan;
mod planner;
mod preflight_tier;
mod quota;
mod refusal;
mod reloadable;
mod request;
mod response_headers;
mod rules;
mod sample_filter;
mod startup_check;
mod stats;
mod tier;

pub use completion::Completion;
pub use config::address_set::AddressSet;
pub use config::host_pattern::HostPattern;
pub use config::key::Key;
pub use config::limits::Limits;
pub use config::pattern::Pattern;
pub use config::proxies::{Network, Proxies};
pub use config::reset::Reset;
pub use config::table::{GuardSettings, Rule, Table};
pub use config::values::{AddressLimit, Callers, Rate, StatusRange, parse_time};
pub use cost_ledger::CostLedger;
pub use custom_limits::CustomLimits;
pub use deferred::DeferredWork;
pub use error::RulesError;
pub use limiter::{Admission, Limiter};
pub use refusal::Refusal;
pub use reloadable::ReloadableLimiter;
pub use request::address::{Hop, get_last_forwarded_for};
pub use request::headers::{bearer_token, get_single_header};
pub use request::info::RequestInfo;
pub use request::path::to_origin_form;
pub use rules::Rules;
pub use stats::{LimiterStats, RequestCount, RuleOutcome};
