//! A node's settings, from flags and from the TOML config file.

mod file;
mod flags;
mod load;
mod memory_limit;
mod node_config;
mod validation;
mod values;

pub use file::TenantConfig;
pub use flags::Flags;
pub use load::{Config, CredentialsConfig};
pub use node_config::{MAX_PEERS, NodeConfig};
pub use values::HttpAddress;
