//! Compatibility with the vendor's published Python and Rust clients, which run unmodified.

pub mod adapter;
pub mod python_adapter;
mod r_client_adapter;
pub mod rust_adapter;

mod scenarios;
