//! The PDUs that read a tenant's heavy hitters and report their names. `proto-spec/top.md` is their
//! specification.
//!
//! They change no count, so they are not a [`Message`](crate::Message): a server neither
//! deduplicates, logs nor replicates them.

mod message;
mod page;
mod row;
mod text;

pub use message::{Names, Query, TopMessage};
pub use page::{Page, Summary};
pub use row::{BucketRow, GuardRow, Row, Subject, Table};
pub use text::{MAX_LABEL_BYTES, MAX_NAME_BYTES, truncate_name};
