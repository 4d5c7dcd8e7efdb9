//! Converts between the public types and PDUs, within the limits of one API key.
//!
//! A PDU (protocol data unit) is the plaintext payload of a datagram. A call is one section of a
//! native PDU if every server accepts those, and otherwise uses the published form if it can.
//!
//! - `key_limits` has the [`Codec`], and validates a bucket or guard.
//! - `ids` derives the IDs of buckets that the published form cannot express.
//! - `published` and `native` are the two forms.
//! - `amendment` is an amendment in either form.

mod amendment;
mod ids;
mod key_limits;
mod native;
mod published;

pub(crate) use amendment::AmendRequest;
pub(crate) use ids::to_lockout_bucket;
pub(crate) use key_limits::{Codec, DEFAULT_RETRY_AFTER};
pub(crate) use native::{build_status, decode_single_result};
