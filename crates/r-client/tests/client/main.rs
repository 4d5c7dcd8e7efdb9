//! Tests of the public API: the dispatcher on virtual time, and the client against the test fleet
//! or a mock server.

mod backlog;
mod backoff;
mod budgets;
mod calendar;
mod calls;
mod cold_servers;
mod config;
mod delay_limit;
mod delivery_policy;
mod distance;
mod engine_model;
mod fallback;
mod fallback_usage;
mod fixture;
mod fleet_model;
mod grant_hold;
mod high_load;
mod leases;
mod lockouts;
mod names;
mod native_support;
mod overload;
mod pacing;
mod packing;
mod queueing;
mod reply_validation;
mod sizes;
mod socket_replacement;
mod support;
mod timing;
mod top;
mod udp;
mod write_back;
