//! Envoy's rate limit service, with the config files of envoyproxy/ratelimit.
//!
//! One call passes through these modules in order: [`server`] or [`json`] decodes it, `plan` matches
//! its descriptors against the [`config`], [`fleet`] counts them, and `response` encodes the result.
//! [`Service`] connects the last three. Only [`server`], [`fleet`] and [`config::Config::load`] do
//! I/O.
//!
//! This crate is part of `r-gateway`, and has no stable API.

pub mod charges;
pub mod config;
pub mod fleet;
pub mod json;
pub mod proto;
pub mod server;

mod bucket_name;
mod counters;
mod metrics;
mod plan;
mod rate;
mod refusal_log;
mod response;
mod service;

pub use plan::{MAX_DESCRIPTORS, MAX_ENTRIES};
pub use response::Options;
pub use service::Service;
