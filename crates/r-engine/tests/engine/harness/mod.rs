//! The test harness: an engine with simulated clocks, and builders for its messages.

mod archive;
mod messages;
mod native;
mod node;

pub use archive::DurableNode;
pub use messages::{
    TestReply, TestRequest, encode_amendment, encode_report, make_guard, make_key, make_resource,
    make_tracker, next_request_id, seal_datagram, with_tokens,
};
pub use native::{
    ALL_EXPORTS, assert_count_survives_transfers, encode_amend, encode_checks, make_block,
};
pub use node::TestNode;

pub const SECOND_MS: u32 = 1000;
pub const MINUTE_MS: u32 = 60 * SECOND_MS;
pub const HOUR_MS: u32 = 60 * MINUTE_MS;
pub const DAY_MS: u32 = 24 * HOUR_MS;
