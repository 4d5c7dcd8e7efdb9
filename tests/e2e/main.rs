//! End-to-end tests that run the real programs as child processes, with one module per topic.
//!
//! Tests marked `#[ignore]` need root or extra system packages. `.ci/run` runs them too.

mod client;
mod console;
mod ctl;
mod deploy;
mod envoy;
mod faults;
mod official_clients;
mod server;
mod support;
mod web;
mod xdp;
