//! The snapshot format. Its modules are private in `r-server`, so they are compiled here too.

#![expect(dead_code, reason = "only `r-server` uses some of the items")]

#[path = "../../crates/r-server/src/storage/clock_reading.rs"]
pub mod clock_reading;
#[path = "../../crates/r-server/src/storage/frame.rs"]
pub mod frame;
#[path = "../../crates/r-server/src/storage/snapshot/format.rs"]
pub mod snapshot_format;
