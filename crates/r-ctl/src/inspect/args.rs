//! The flags that select the nodes to inspect.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use r_client::ConfigError;
use r_client::delivery::MAX_SERVERS;
use r_service::duration::parse_duration;
use tokio::net::lookup_host;

use super::endpoint::{Endpoint, EndpointList};
use super::srv::lookup_endpoints;

/// It is not the flag's clap `env`, which would conflict with explicit HTTP addresses.
const HTTP_PORTS_VARIABLE: &str = "RATELIMITLY_HTTP_PORTS";
const DEFAULT_HTTP_PORT: u16 = 7455;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Fleet")]
pub struct InspectArgs {
    /// The HOST:PORT at which clients reach a node, used instead of DNS discovery. Repeatable.
    #[arg(long = "server", value_name = "ADDR")]
    pub servers: Vec<String>,

    /// The fleet's DNS domain.
    #[arg(long, value_name = "NAME")]
    #[arg(env = "RATELIMITLY_TENANT", hide_env_values = true)]
    pub domain: Option<String>,

    /// The port of each node's `--http` listener. For several nodes on one host, list all of their
    /// ports [default: the variable RATELIMITLY_HTTP_PORTS, or else 7455].
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    http_port: Vec<u16>,

    /// The timeout for each request to a node or a name server.
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration)]
    pub timeout: Duration,
}

impl InspectArgs {
    /// Returns the ports at which a node's status may be found. The result is never empty.
    pub fn get_http_ports(&self) -> Result<Vec<u16>> {
        let variable = std::env::var_os(HTTP_PORTS_VARIABLE).unwrap_or_default();
        let variable = variable.to_string_lossy();
        let ports = match variable.trim() {
            _ if !self.http_port.is_empty() => self.http_port.clone(),
            "" => vec![DEFAULT_HTTP_PORT],
            text => text
                .split(',')
                .map(|port| port.trim().parse())
                .collect::<Result<_, _>>()
                .with_context(|| {
                    format!("{HTTP_PORTS_VARIABLE} must list ports, such as 7455,7457")
                })?,
        };
        ensure!(
            ports.len() <= MAX_SERVERS,
            "at most {MAX_SERVERS} HTTP ports can be listed"
        );
        Ok(ports)
    }

    /// Resolves the `--server` flags or, if there are none, the SRV records of `--domain`.
    pub async fn resolve_endpoints(&self) -> Result<EndpointList> {
        ensure!(!self.timeout.is_zero(), "--timeout must be greater than 0");
        ensure!(
            self.servers.len() <= MAX_SERVERS,
            ConfigError::TooManyServers
        );

        if self.servers.is_empty() {
            let domain = self.domain.as_deref().unwrap_or_default().trim();
            ensure!(!domain.is_empty(), ConfigError::NoFleet);
            return lookup_endpoints(domain, self.timeout).await;
        }

        let mut list = EndpointList::default();
        for server in &self.servers {
            let addresses = lookup_host(server.trim())
                .await
                .with_context(|| format!("cannot resolve --server {server:?}"))?;
            // IPv4 addresses sort before IPv6 addresses.
            if let Some(address) = addresses.min() {
                list.endpoints.push(Endpoint {
                    srv_target: None,
                    advertised_id: None,
                    address,
                });
            }
        }
        Ok(list)
    }
}
