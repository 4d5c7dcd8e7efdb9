//! The HTTP front ends: the Tower layer's examples, the gateway, and reverse proxies that use it.

// Helpers.
pub mod fixture;
pub mod http_client;
pub mod openapi;
mod proxy_fixture;
mod requests;

// Tests.
mod api;
mod blocked_log;
mod budgets;
mod documentation;
mod examples;
mod fallback;
mod gateway;
mod grpc;
mod local_access;
mod memory;
mod monitoring;
mod old_server;
mod plans;
mod proxies;
mod proxy_access;
mod proxy_plans;
mod proxy_requests;
mod refusals;
mod saas;
