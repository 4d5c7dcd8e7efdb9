//! The `RCLIENT_DNS_SERVER` variable, which overrides the system's name servers.

use std::net::{IpAddr, SocketAddr};

use crate::error::ConfigError;

pub(crate) const DNS_SERVER_VARIABLE: &str = "RCLIENT_DNS_SERVER";

const DEFAULT_DNS_PORT: u16 = 53;

/// Returns the name server in `RCLIENT_DNS_SERVER`, or `None` if that is unset or empty.
///
/// # Errors
///
/// [`ConfigError::DnsServer`] if the value is not an IP address with an optional port.
pub fn read_dns_server_from_env() -> Result<Option<SocketAddr>, ConfigError> {
    let value = std::env::var_os(DNS_SERVER_VARIABLE);
    parse_dns_server(value.map(|value| value.to_string_lossy().into_owned()))
}

/// Parses a value of `RCLIENT_DNS_SERVER`. The port defaults to 53.
pub(crate) fn parse_dns_server(value: Option<String>) -> Result<Option<SocketAddr>, ConfigError> {
    let text = value.as_deref().unwrap_or_default().trim();
    if text.is_empty() {
        return Ok(None);
    }
    if let Ok(address) = text.parse() {
        return Ok(Some(address));
    }

    let ip: IpAddr = text
        .trim_matches(['[', ']'])
        .parse()
        .map_err(|_| ConfigError::DnsServer)?;
    Ok(Some(SocketAddr::new(ip, DEFAULT_DNS_PORT)))
}
