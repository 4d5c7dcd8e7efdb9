//! `--dns-listen`: an authoritative DNS server whose SRV records list the live nodes.

mod amplification;
mod response;
mod server;
#[cfg(test)]
mod tests;
mod zone;

pub use server::DnsServer;
pub use zone::Zone;
