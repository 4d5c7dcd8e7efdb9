//! Deciding a request. It is granted only if all of its guards and buckets allow it.
//!
//! `published` and `check` adapt the two encodings of a request to one `transaction`. `native` runs
//! the requests of a native PDU, and `past` applies what an operation log holds.

mod charge;
mod check;
mod context;
mod lockout;
mod lookahead;
mod native;
mod past;
mod published;
mod record;
mod resource_ref;
mod sample;
mod transaction;
mod workspace;

pub use context::ClientContext;
pub use lookahead::Lookahead;
pub use native::NativeBuffer;
pub use past::{apply_past_batch, apply_past_request, charge_past_grants, list_past_grant_keys};
pub use published::decide_request;
pub use resource_ref::{ResourceRef, resolve_message};
pub use workspace::Workspace;
