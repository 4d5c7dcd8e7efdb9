//! The flags and client setup of the commands that call a fleet through `r-client`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use r_client::{Builder, Client, ConfigError, Error, Policy};
use r_service::duration::parse_duration;
use r_wire::ApiKey;

use crate::inspect::InspectArgs;

/// Longer than the library's default, because an operator's host usually has a longer round trip to
/// the fleet than a service does.
const DEFAULT_UNIT: Duration = Duration::from_millis(100);

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Fleet")]
pub struct ConnectionArgs {
    /// A server's HOST:PORT, used instead of DNS discovery. Repeatable.
    #[arg(long = "server", value_name = "ADDR")]
    pub servers: Vec<String>,

    /// The fleet's DNS domain.
    #[arg(long, value_name = "NAME")]
    #[arg(env = "RATELIMITLY_TENANT", hide_env_values = true)]
    pub domain: Option<String>,

    /// The retransmission interval. A call times out after three intervals
    /// [default: the variable RCLIENT_UNIT_MS, or else 100ms, or less if the key's
    /// dedup TTL requires it].
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    unit: Option<Duration>,

    /// Disable this project's protocol extensions, for other server implementations.
    #[arg(long)]
    published_protocol_only: bool,
}

impl ConnectionArgs {
    /// Returns the flags for calling the fleet that `inspect` selects.
    pub fn from_inspect_args(inspect: &InspectArgs, unit: Option<Duration>) -> Self {
        Self {
            servers: inspect.servers.clone(),
            domain: inspect.domain.clone(),
            unit,
            published_protocol_only: false,
        }
    }

    /// Builds a client from the environment and these flags.
    pub fn build_client(&self) -> Result<Client> {
        let mut builder = Builder::from_env()?.servers(&self.servers);
        if let Some(domain) = &self.domain
            && !domain.trim().is_empty()
        {
            builder = builder.domain(domain);
        }
        if self.published_protocol_only {
            builder = builder.published_protocol_only();
        }

        let unit = self.unit.or(Builder::read_env_unit()?);
        let client = match build_with_unit(builder.clone(), unit.unwrap_or(DEFAULT_UNIT)) {
            // With the default unit, a call would outlast the key's dedup TTL. Shorten it to fit.
            Err(ConfigError::Horizon { horizon, allowed }) if unit.is_none() => {
                let units_per_call = horizon.as_millis() / DEFAULT_UNIT.as_millis();
                build_with_unit(builder, allowed / units_per_call as u32)?
            }
            result => result?,
        };
        Ok(client)
    }
}

/// Reads the API key from the environment.
pub fn read_api_key() -> Result<ApiKey, ConfigError> {
    let key_text = std::env::var("RATELIMITLY_AUTH_KEY").map_err(|_| ConfigError::NoKey)?;
    key_text.parse().map_err(ConfigError::Key)
}

fn build_with_unit(builder: Builder, unit: Duration) -> Result<Client, ConfigError> {
    let policy = Policy {
        unit,
        ..Policy::default()
    };
    builder.policy(policy).build()
}

/// Completes a call that returned `result`.
///
/// On success, flushes `client`, so that servers that missed the request receive a retransmission
/// before the process exits. If there is no decision, adds the client's last DNS error, if any, as
/// the cause.
pub async fn finish_call<T>(client: &Client, result: Result<T, Error>) -> Result<T> {
    let flushed = match result {
        Ok(value) => client.flush().await.map(|()| value),
        Err(Error::NoDecision(no_decision)) => Err(no_decision),
        Err(error) => return Err(error.into()),
    };

    flushed.map_err(|no_decision| match client.stats().discovery_error {
        Some(discovery_error) => anyhow!(discovery_error).context(no_decision),
        None => no_decision.into(),
    })
}
