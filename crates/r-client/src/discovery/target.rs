//! The DNS names that discovery queries: a fleet's SRV name, and the hosts of its servers.

use std::fmt;

use hickory_resolver::proto::rr::Name;
use hickory_resolver::proto::rr::rdata::SRV;
use r_wire::ServerId;

use crate::error::ConfigError;

/// The service and protocol labels that precede a fleet's domain in its SRV name.
pub const SRV_PREFIX: &str = "_ratelimitly._udp";

/// The name of a fleet's SRV records: `_ratelimitly._udp.<domain>`.
#[derive(Clone, Debug)]
pub struct SrvName(pub(super) Name);

impl SrvName {
    /// Builds the SRV name for `domain`, ignoring surrounding whitespace.
    ///
    /// # Errors
    ///
    /// [`ConfigError::Domain`] if `domain` is not an ASCII DNS name.
    pub fn from_domain(domain: &str) -> Result<Self, ConfigError> {
        let domain = domain.trim();
        parse_host_name(domain)
            .and_then(|_| Name::from_ascii(format!("{SRV_PREFIX}.{domain}")).ok())
            .map(Self)
            .ok_or(ConfigError::Domain)
    }
}

impl fmt::Display for SrvName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.to_ascii())
    }
}

/// A host name and port to resolve, from an SRV record or from a configured server list.
///
/// The derived order is by ID first, so sorting puts the oldest server before the younger ones.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target {
    /// The server ID in an SRV target's first label. With an ID, all of the host's addresses belong
    /// to one server. Without one, each address is a separate server.
    pub id: Option<ServerId>,
    pub host: Name,
    pub port: u16,
}

impl Target {
    pub fn from_srv_record(record: &SRV) -> Self {
        let first_label = record.target.iter().next();
        Self {
            id: first_label.and_then(ServerId::from_dns_label),
            host: record.target.clone(),
            port: record.port,
        }
    }

    /// Parses `host:port`.
    pub fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.trim().rsplit_once(':')?;
        Some(Self {
            id: None,
            host: parse_host_name(host)?,
            port: port.parse().ok()?,
        })
    }
}

/// Parses an ASCII DNS name that has at least one label.
fn parse_host_name(text: &str) -> Option<Name> {
    Name::from_ascii(text)
        .ok()
        .filter(|name| name.num_labels() > 0)
}
