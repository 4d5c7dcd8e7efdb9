//! Parses setting values, with the same syntax in a flag and in the config file.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use r_wire::ServerId;
use serde::{Deserialize, Deserializer, de};
use toml::Value;

/// The value of `--http`: `IP:PORT`, or a bare port on loopback.
#[derive(Clone, Copy, PartialEq)]
pub struct HttpAddress(pub SocketAddr);

impl FromStr for HttpAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(port) = text.parse::<u16>() {
            return Ok(Self((Ipv4Addr::LOCALHOST, port).into()));
        }
        text.parse()
            .map(Self)
            .map_err(|_| "expected a port, for loopback only, or IP:PORT")
    }
}

/// A value of `--publish`: `IP` or `IP:PORT`.
#[derive(Clone, Copy, PartialEq)]
pub struct PublishedAddress {
    pub ip: IpAddr,
    /// `None` means the port of the first `--listen` address.
    pub port: Option<u16>,
}

impl FromStr for PublishedAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = match text.parse::<SocketAddr>() {
            Ok(address) => Ok(Self {
                ip: address.ip(),
                port: Some(address.port()),
            }),
            Err(_) => text.parse().map(|ip| Self { ip, port: None }),
        };
        address
            .ok()
            .filter(|address| !address.ip.is_unspecified() && address.port != Some(0))
            .ok_or("expected the IP or IP:PORT at which others reach this node")
    }
}

/// The value of `--server-id`.
#[derive(Clone, Copy)]
pub enum ServerIdSetting {
    Explicit(ServerId),
    FromHostName,
}

impl FromStr for ServerIdSetting {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.eq_ignore_ascii_case("hostname") {
            return Ok(Self::FromHostName);
        }
        text.parse()
            .map(|id| Self::Explicit(ServerId(id)))
            .map_err(|_| "expected an integer or `hostname`")
    }
}

impl ServerIdSetting {
    /// Returns the ID that this setting denotes on this host.
    ///
    /// # Errors
    ///
    /// The host name is needed and contains no ID, or the ID is above [`ServerId::MAX`].
    pub fn resolve(self) -> Result<ServerId> {
        let server_id = match self {
            Self::Explicit(server_id) => server_id,
            Self::FromHostName => {
                parse_host_name_id(&sysinfo::System::host_name().unwrap_or_default())?
            }
        };
        ensure!(
            server_id <= ServerId::MAX,
            "--server-id must be at most {}, the largest that JavaScript clients can read, \
             not {server_id}",
            ServerId::MAX
        );
        Ok(server_id)
    }
}

/// Parses the first label of `host_name` as `s-N`. No other form is accepted, because clients read
/// a node's ID from that label of its SRV target.
fn parse_host_name_id(host_name: &str) -> Result<ServerId> {
    let first_label = host_name.split('.').next().unwrap_or_default();
    ServerId::from_dns_label(first_label.as_bytes()).with_context(|| {
        format!("--server-id hostname needs a host name of the form s-N, not {host_name:?}")
    })
}

/// Deserializes a TOML string or integer with the `FromStr` parser that its flag uses.
pub fn deserialize_scalar<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    parse_scalar(Value::deserialize(deserializer)?).map(Some)
}

/// Like [`deserialize_scalar`], for a repeatable flag. It accepts an array or a single value.
pub fn deserialize_list<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Array(values) => values.into_iter().map(parse_scalar).collect(),
        value => Ok(vec![parse_scalar(value)?]),
    }
}

fn parse_scalar<T: FromStr<Err: Display>, E: de::Error>(value: Value) -> Result<T, E> {
    match value {
        Value::String(text) => text.trim().parse().map_err(E::custom),
        Value::Integer(number) => number.to_string().parse().map_err(E::custom),
        other => Err(E::custom(format!(
            "expected a string or an integer, found {}",
            other.type_str()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_id_is_parsed_only_from_a_host_name_in_srv_target_form() {
        assert_eq!(parse_host_name_id("s-0").unwrap(), ServerId(0));
        assert_eq!(parse_host_name_id("s-12.fleet.svc").unwrap(), ServerId(12));
        for host_name in ["", "s-", "web-2", "limits-2", "s-2b", "a.s-2"] {
            assert!(parse_host_name_id(host_name).is_err(), "{host_name}");
        }
    }
}
