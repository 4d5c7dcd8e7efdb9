//! The native PDU, which carries several independent requests, and its reply.
//!
//! - `section` is the framing of one request or result.
//! - `check`, `record` and `amend` are the operations. All use `bucket_block` and `block_result`.
//! - `request` and `reply` are the two PDUs.

mod amend;
mod block_result;
mod bucket_block;
mod check;
mod record;
mod reply;
mod request;
mod section;

pub use amend::Amend;
pub use block_result::{BlockResult, BlockResults};
pub use bucket_block::{BucketBlock, BucketBlocks, BucketKind, Lockout};
pub use check::Check;
pub use record::{Record, RecordHeader};
pub use reply::{NativeReply, NativeResult};
pub use request::{NativeBatch, NativeRequest};
pub use section::Operation;
