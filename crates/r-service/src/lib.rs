//! Code that `r-server`, `r-gateway` and `r-ctl` share.
//!
//! [`duration`], [`log_throttle`] and [`toml_text`] are always available, because the rules library
//! uses them too. `file_watcher` needs the `file-watcher` feature, and the other modules need the
//! `program` feature.

pub mod duration;
pub mod log_throttle;
pub mod toml_text;

#[cfg(feature = "program")]
pub mod arguments;
#[cfg(feature = "program")]
pub mod config_file;
#[cfg(feature = "file-watcher")]
pub mod file_watcher;
#[cfg(feature = "program")]
pub mod http;
#[cfg(feature = "program")]
pub mod logging;
#[cfg(feature = "program")]
pub mod metrics;
#[cfg(feature = "program")]
pub mod secret_file;
#[cfg(feature = "program")]
pub mod signals;
#[cfg(feature = "program")]
pub mod status;
#[cfg(feature = "program")]
pub mod systemd;
