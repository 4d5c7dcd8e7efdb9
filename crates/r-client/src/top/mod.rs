//! A tenant's most refused and busiest buckets, and its guards, as [`Client::top`] returns them.
//!
//! With the `serde` feature, [`Top`] serializes as `r-ctl top --json` prints it: IDs are
//! hexadecimal, and durations are whole milliseconds in fields that end in `_ms`.
//!
//! Names and labels come from requests. Escape them before they reach a terminal or a page.
//!
//! [`Client::top`]: crate::Client::top

mod id;
mod tables;

pub use id::{Id, InvalidId};
pub use tables::{BucketRow, GuardRow, Kind, Lockout, Top, Totals};
