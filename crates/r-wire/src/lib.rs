//! The RateLimitly wire format: datagrams, API keys, IDs and authentication. It performs no I/O.
//!
//! A datagram is a [`Header`], an auth section and one PDU (protocol data unit). A [`Credential`]
//! *seals* a PDU into an authenticated datagram, and *opens* a datagram to get the PDU back.
//!
//! | The client sends | The server replies with |
//! |---|---|
//! | [`Request`]: a rate limit check | [`Reply`] |
//! | [`Amendment`]: a refund or a reset | [`Receipt`] |
//! | [`NativeBatch`]: independent requests with 64-bit amounts | [`NativeReply`] |
//! | [`Report`]: latency samples | nothing |
//! | [`top::TopMessage`]: a query for heavy hitters, or their names | [`top::Page`], or nothing |
//!
//! Decoding borrows from the datagram and never panics. All integers are little-endian. The
//! specification is `proto-spec/` in the repository.

mod amendment;
mod amendment_action;
mod block;
mod credential;
mod dialect;
mod header;
mod id;
mod key;
mod key_format;
mod message;
mod native;
mod nonce;
mod pdu;
mod quotas;
mod random;
mod reply;
mod report;
mod request;
mod timestamp;
mod tlv;
pub mod top;
mod varint;

pub use amendment::{Amendment, AmendmentItem, Receipt};
pub use amendment_action::AmendmentAction;
pub use block::{Block, Blocks};
pub use credential::{Credential, OpenError};
pub use dialect::Dialect;
pub use header::{Header, MAX_DATAGRAM_BYTES};
pub use id::{BucketId, KeyId, RequestId, ServerId, TrackerId};
pub use key::{ApiKey, AuthMethod, KeyError};
pub use key_format::KeyFormat;
pub use message::Message;
pub use native::{
    Amend, BlockResult, BlockResults, BucketBlock, BucketBlocks, BucketKind, Check, Lockout,
    NativeBatch, NativeReply, NativeRequest, NativeResult, Operation, Record, RecordHeader,
};
pub use nonce::NonceSequence;
pub use pdu::Malformed;
pub use quotas::{QuotaError, Quotas};
pub use reply::{Details, Reason, Reply, ResourceResult};
pub use report::{Report, Sample};
pub use request::{Guard, INSPECTION_LABEL, Request, Resource, Tracker};
pub use timestamp::{COLD_REPLY_TIMESTAMP_MS, COMPLETION_BACKDATE_MS, compute_min_replay_delay_ms};
pub use tlv::Options;
