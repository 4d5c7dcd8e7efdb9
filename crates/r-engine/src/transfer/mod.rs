//! State transfer to and from snapshots and peers, as a stream of chunks.
//!
//! A chunk is a sequence of records. `docs/internals/formats.md` specifies their encoding.

mod declarations;
mod export;
mod grant_index;
mod import;
mod local_grants;
mod peer_operation;
mod record;
mod recovery;

pub use export::Export;
pub use import::{Import, ImportStats};
pub use recovery::Recovery;
