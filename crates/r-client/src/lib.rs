//! A client for rate limits and latency guards that a fleet of servers decides over UDP.
//!
//! ```no_run
//! # use r_client::{Bucket, Client};
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::from_env()?;
//! let decision = client.check(Bucket::per_minute("login:alice", 5)).await?;
//! if !decision.is_granted() {
//!     println!("retry after {:?}", decision.retry_after());
//! }
//! # Ok(()) }
//! ```
//!
//! A valid call has one of three results: [`Decision::Granted`], [`Decision::Refused`] or
//! [`Error::NoDecision`]. Start at [`Client`]; the crate's README is the user guide.
//!
//! # Cargo features
//!
//! | Feature | Default | Enables |
//! |---|---|---|
//! | `testing` | yes | The `testing` module: an in-process fleet for tests |
//! | `serde` | no | The `json` module: a decision in serializable form. Also serializes [`top::Top`] |

// The path of one `Client::check` call through the modules:
//
// 1. `client` passes the request to `remote`.
// 2. `remote` has `codec` encode it as a PDU (the plaintext payload of a datagram), and submits the
//    PDU to `driver::handle`, which wakes the driver task.
// 3. `driver::task` runs the `delivery` state machine, and does its I/O through `driver::udp`.
// 4. `delivery::dispatcher` sends the request to every server (`transmit`), selects one reply
//    (`receive`), and retransmits or fails the request as its rounds end (`timeouts`).
// 5. The driver task wakes the caller, and `remote` has `codec` decode the reply into a `Decision`.
//
// `fallback` (`Client::admit`) and `pacing` (`Client::acquire`) are layers on top of `remote`.
// `usage` passes the counts in the fleet's replies from `remote` to `fallback`, and `write_back`
// passes local grants the other way. `discovery` keeps the server list current. `calendar` selects
// the period of a calendar bucket, and `lease` tracks the leases that callers hold. `names`
// reports the names of the most frequent buckets.

pub mod blocking;
mod bucket;
mod builder;
mod calendar;
mod capacity;
mod client;
mod clock;
mod codec;
mod decision;
pub mod delivery;
pub mod discovery;
mod driver;
mod embedded;
mod error;
mod fallback;
#[cfg(feature = "serde")]
pub mod json;
mod lease;
pub mod names;
mod pacing;
mod remote;
mod request;
mod server;
#[cfg(feature = "testing")]
pub mod testing;
mod ticket;
mod timing;
mod token_count;
pub mod top;
mod tracker;
mod usage;
mod window;
mod write_back;

pub use bucket::{Bucket, OnOutage};
pub use builder::Builder;
pub use calendar::{Period, TimeZone, UnknownTimeZone};
pub use client::Client;
pub use decision::{BucketStatus, Decision, Grant, GuardStatus, Reason, Refusal, Source, Status};
pub use delivery::{Policy, Schedule, ServerStats, Stats};
pub use error::{ConfigError, Error, InvalidRequest, NoDecision};
pub use lease::{Lease, LeaseGuard};
pub use r_wire::{ApiKey, INSPECTION_LABEL, KeyError, ServerId};
pub use request::{AsRequest, Request, RequestRef};
pub use ticket::Ticket;
pub use token_count::TokenCount;
pub use tracker::{Guard, Tracker, TrackerSettings};

// Runs the README's examples as doctests. `CARGO_PKG_README` stays correct when `cargo package`
// moves the file into the crate.
#[cfg(all(doctest, feature = "testing"))]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct ReadmeDoctests;
