//! `r-ctl console` against a real fleet: its HTTP API, and its page in headless Chromium.

// Helpers.
mod browser;
mod fixture;
mod webdriver;

// Tests.
mod api;
mod page;
mod throttled_customers;
