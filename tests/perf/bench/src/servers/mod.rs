//! The measured servers. Each benchmark starts its own, so that none inherits another's state.

pub mod competitor;
pub mod echo;
pub mod http;
pub mod nodes;
mod server;
mod subject;

pub use server::{LOOPBACK, Server};
pub use subject::Subject;
