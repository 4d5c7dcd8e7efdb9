//! The admission logic of one node: buckets, latency trackers, the dedup cache and tenants.
//!
//! This crate does no I/O and reads no clock: the caller passes datagrams and the current time, and
//! receives replies. An [`Engine`] holds the state, and each UDP worker accesses it through its
//! own [`Worker`]. [`Export`] and [`Import`] transfer state between peers, and [`Recovery`]
//! restores it from a snapshot and the operation log.
//!
//! To follow a datagram through the code, start at [`Worker::handle_datagrams`].
//!
//! ```
//! # use std::{sync::Arc, time::Duration};
//! # use r_engine::{Engine, Now, Settings, TenantKey, Worker};
//! # use r_wire::*;
//! # let key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, Quotas::default())?;
//! # let bucket = Resource { id: BucketId([1; 16]), window: 1000, limit: 5, tokens: 1 };
//! # let mut pdu = Vec::new();
//! # Request::encode(Dialect::B, 60, &[], &[bucket], None, Options::default(), &mut pdu);
//! # let request_id = RequestId([1; 16]);
//! # let header = Header { sender: key.id().0, request_id, timestamp_ms: 0, keep_port: false };
//! # let mut datagram = Vec::new();
//! # Credential::new(&key).seal(&header, &pdu, &mut NonceSequence::random(), &mut datagram);
//! let engine = Arc::new(Engine::new(Settings::small(ServerId(1), 7)));
//! engine.set_keys(&[TenantKey::new(key, Some("shop"))])?;
//! let mut worker = Worker::new(engine.clone(), 0, NonceSequence::random());
//!
//! let now = Now::new(Duration::ZERO, 0);
//! let mut replies = Vec::new();
//! worker.handle_datagrams(now, [("client", &mut datagram[..])], |address, reply| {
//!     replies.push((address, reply.to_vec()));
//! });
//! assert_eq!(replies.len(), 1);
//!
//! engine.sweep(now);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod admit_fraction;
mod allowance;
mod amendment;
mod bucket;
mod comparison;
mod corrupt_chunk;
mod decide;
mod dedup;
mod deferred;
mod divergence;
mod engine;
mod freshness;
mod hash;
mod keyring;
mod lifetime;
mod memory;
mod operation_log;
mod origin;
mod outcome;
mod overload;
mod persistence;
mod prefetch;
mod report;
mod retention;
mod settings;
mod shard_lock;
mod sizing;
mod stats;
mod store;
mod tenant;
mod time;
mod top;
mod tracker;
mod transfer;
mod transfer_memory;
mod usage;
mod worker;

pub use corrupt_chunk::CorruptChunk;
pub use divergence::{DivergenceQuery, DivergenceReport};
pub use engine::Engine;
pub use keyring::{KeyringError, Overrides, TenantKey};
pub use operation_log::{Archive, Block, BlockHeader, Digest, Digests, Span};
pub use outcome::{Outcome, Verdict};
pub use overload::{AdmitLimit, QueueSample};
pub use settings::Settings;
pub use stats::{EngineStats, LabelStats, TenantStats};
pub use tenant::MAX_NAME_BYTES as MAX_TENANT_NAME_BYTES;
pub use time::{ClockOffset, LocalTime, Now, PeerTime};
pub use transfer::{Export, Import, ImportStats, Recovery};
pub use transfer_memory::TransferStats;
pub use worker::Worker;
