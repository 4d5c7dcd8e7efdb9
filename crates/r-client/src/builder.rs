//! Client configuration, and the construction of a client's components.

use std::env;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use r_wire::ApiKey;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::client::{Client, ClientInner};
use crate::clock::Clock;
use crate::codec::Codec;
use crate::delivery::{Dispatcher, Policy};
use crate::discovery::{self, DNS_SERVER_VARIABLE, Discovery};
use crate::driver::{DriverHandle, DriverTask, Transport, UdpTransport};
use crate::error::ConfigError;
use crate::fallback::{FallbackLimiter, run_renewer, run_writer};
use crate::pacing::WaitQueues;
use crate::remote::RemoteLimiter;

const KEY_VARIABLE: &str = "RATELIMITLY_AUTH_KEY";
const DOMAIN_VARIABLE: &str = "RATELIMITLY_TENANT";
const UNIT_VARIABLE: &str = "RCLIENT_UNIT_MS";

/// Configures a [`Client`]. It requires an API key, and either a domain or a list of servers.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    key: ApiKey,
    domain: Option<String>,
    servers: Vec<String>,
    dns_server: Option<SocketAddr>,
    policy: Policy,
    uses_extensions: bool,
    reports_keys: bool,
}

impl Client {
    /// Builds a client from environment variables.
    ///
    /// # Errors
    ///
    /// See [`Builder::from_env`] and [`Builder::build`].
    pub fn from_env() -> Result<Self, ConfigError> {
        Builder::from_env()?.build()
    }

    /// Creates a builder for a client that uses `key`. The key's format selects the wire dialect.
    pub fn builder(key: ApiKey) -> Builder {
        Builder::new(key)
    }
}

impl Builder {
    fn new(key: ApiKey) -> Self {
        Self {
            key,
            domain: None,
            servers: Vec::new(),
            dns_server: None,
            policy: Policy::default(),
            uses_extensions: true,
            reports_keys: false,
        }
    }

    /// Creates a builder from environment variables. An empty variable counts as unset.
    ///
    /// | Variable | Sets |
    /// |---|---|
    /// | `RATELIMITLY_AUTH_KEY` | The API key (required) |
    /// | `RATELIMITLY_TENANT` | [`domain`](Self::domain) |
    /// | `RCLIENT_DNS_SERVER` | [`dns_server`](Self::dns_server) |
    /// | `RCLIENT_UNIT_MS` | [`unit`](Self::unit), in milliseconds |
    ///
    /// # Errors
    ///
    /// Fails if the key is missing or invalid, or if another variable is invalid.
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::from_variables(None, read_env_variable)
    }

    /// Like [`from_env`](Self::from_env), but uses `key` and ignores `RATELIMITLY_AUTH_KEY`.
    ///
    /// # Errors
    ///
    /// Fails if `RCLIENT_DNS_SERVER` or `RCLIENT_UNIT_MS` is invalid.
    pub fn from_env_with_key(key: ApiKey) -> Result<Self, ConfigError> {
        Self::from_variables(Some(key), read_env_variable)
    }

    /// Returns the unit that `RCLIENT_UNIT_MS` sets, for a program that has its own default or
    /// builds its own [`Policy`].
    ///
    /// # Errors
    ///
    /// [`ConfigError::Unit`] if the variable is invalid.
    pub fn read_env_unit() -> Result<Option<Duration>, ConfigError> {
        parse_unit(read_env_variable(UNIT_VARIABLE))
    }

    fn from_variables(
        key: Option<ApiKey>,
        read_variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        let read_non_empty = |name| read_variable(name).filter(|value| !value.trim().is_empty());

        let key = match key {
            Some(key) => key,
            None => read_non_empty(KEY_VARIABLE)
                .ok_or(ConfigError::NoKey)?
                .parse()?,
        };
        let mut policy = Policy::default();
        if let Some(unit) = parse_unit(read_variable(UNIT_VARIABLE))? {
            policy.unit = unit;
        }
        Ok(Self {
            policy,
            domain: read_non_empty(DOMAIN_VARIABLE),
            dns_server: discovery::parse_dns_server(read_non_empty(DNS_SERVER_VARIABLE))?,
            ..Self::new(key)
        })
    }

    /// Discovers the servers from the SRV records of `_ratelimitly._udp.<domain>`.
    pub fn domain(mut self, domain: impl Into<String>) -> Self {
        self.domain = Some(domain.into());
        self
    }

    /// Adds servers, each as `host:port` or a socket address. If any are added, the domain is
    /// ignored.
    pub fn servers(mut self, servers: impl IntoIterator<Item = impl ToString>) -> Self {
        self.servers
            .extend(servers.into_iter().map(|server| server.to_string()));
        self
    }

    /// Queries the name server at `address` instead of the system's name servers.
    pub fn dns_server(mut self, address: SocketAddr) -> Self {
        self.dns_server = Some(address);
        self
    }

    /// Sets only [`Policy::unit`]. For a distant fleet, use about twice the round-trip time.
    pub fn unit(mut self, unit: Duration) -> Self {
        self.policy.unit = unit;
        self
    }

    /// Replaces the whole delivery policy, including a unit from the environment.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// Disables this project's protocol extensions, for use with other server implementations.
    ///
    /// A refused bucket's `retry_after` is then its whole window. Every call or bucket that the
    /// published protocol lacks fails with
    /// [`InvalidRequest::NeedsExtensions`](crate::InvalidRequest::NeedsExtensions). The local
    /// fallback's grants are not written back.
    pub fn published_protocol_only(mut self) -> Self {
        self.uses_extensions = false;
        self
    }

    /// Sends the fleet the names of the buckets and trackers that it lists in
    /// [`top`](Client::top), which otherwise shows only their IDs. No other name is sent.
    ///
    /// What [looks like a secret](crate::names::redact_name) is redacted first. For a name that
    /// must never be sent, use [`Bucket::hide_name`](crate::Bucket::hide_name). This has no effect
    /// with [`published_protocol_only`](Self::published_protocol_only).
    pub fn report_keys(mut self) -> Self {
        self.reports_keys = true;
        self
    }

    /// Starts the client on the current tokio runtime, which must have I/O and time enabled.
    ///
    /// This does not wait for the network. The first calls wait for DNS discovery instead.
    ///
    /// # Errors
    ///
    /// Fails if neither a domain nor a server is configured, if the domain, a server or the policy
    /// is invalid, or if there is no current tokio runtime.
    pub fn build(self) -> Result<Client, ConfigError> {
        let discovery = match (&self.servers[..], &self.domain) {
            ([], None) => return Err(ConfigError::NoFleet),
            ([], Some(domain)) => Discovery::from_domain(domain, self.dns_server)?,
            (servers, _) => Discovery::from_server_list(servers, self.dns_server)?,
        };
        self.build_with_transport(UdpTransport::new(), discovery, Clock::new())
    }

    /// Creates the client's components and spawns its tasks.
    pub(crate) fn build_with_transport(
        self,
        transport: impl Transport,
        discovery: Discovery,
        clock: Clock,
    ) -> Result<Client, ConfigError> {
        let dispatcher = Dispatcher::new(&self.key, self.policy, rand::random())?;
        let runtime = Handle::try_current().map_err(|_| ConfigError::NoRuntime)?;

        let codec = Codec::new(&self.key, dispatcher.dedup_ttl_ms(), self.uses_extensions);
        let driver = Arc::new(DriverHandle::new(dispatcher));
        let remote = RemoteLimiter::new(codec, driver.clone(), clock, self.reports_keys);
        let fallback = Arc::new(FallbackLimiter::new(remote.clone(), self.key.format()));

        // The driver task is not in `background_tasks`: it exits by itself once it is closed.
        runtime.spawn(DriverTask::new(driver.clone(), transport));

        let mut background_tasks = JoinSet::new();
        background_tasks.spawn(fallback.clone().monitor_outages());
        background_tasks.spawn(run_writer(remote.clone()));
        background_tasks.spawn(run_renewer(fallback.clone()));
        background_tasks.spawn(remote.clone().run_name_reporter());
        match discovery.get_static_servers() {
            Some(servers) => driver.set_servers(&servers),
            None => {
                background_tasks.spawn(discovery.run_refresh_loop(driver));
            }
        }

        let inner = Arc::new(ClientInner {
            remote,
            fallback,
            wait_queues: WaitQueues::new(self.policy.max_waiters),
            policy: self.policy,
            runtime,
            releases_in_progress: Arc::default(),
            _background_tasks: background_tasks,
        });
        let owner = Arc::downgrade(&inner);
        inner.remote.leases.owner.get_or_init(|| owner);
        Ok(Client { inner })
    }
}

/// Parses the value of `RCLIENT_UNIT_MS`. An empty value counts as unset.
fn parse_unit(text: Option<String>) -> Result<Option<Duration>, ConfigError> {
    let Some(text) = text.filter(|text| !text.trim().is_empty()) else {
        return Ok(None);
    };
    let unit_ms: NonZeroU32 = text.trim().parse().or(Err(ConfigError::Unit))?;
    Ok(Some(Duration::from_millis(unit_ms.get().into())))
}

fn read_env_variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use r_wire::{AuthMethod, KeyFormat, Quotas};

    use super::*;

    fn parse_variables(key: &str, dns_server: &str) -> Result<Builder, ConfigError> {
        Builder::from_variables(None, |name| match name {
            "RATELIMITLY_AUTH_KEY" => Some(key.into()),
            "RATELIMITLY_TENANT" => Some("fleet.test".into()),
            "RCLIENT_DNS_SERVER" => Some(dns_server.into()),
            _ => None,
        })
    }

    #[test]
    fn unit_variable_sets_the_policy_unit() {
        let key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, Quotas::default()).unwrap();
        let parse_unit = |text: &str| {
            let read_variable = |name: &str| (name == "RCLIENT_UNIT_MS").then(|| text.to_owned());
            Builder::from_variables(Some(key.clone()), read_variable)
                .map(|builder| builder.policy.unit.as_millis())
        };

        assert_matches!(parse_unit(""), Ok(20));
        assert_matches!(parse_unit(" 150\r\n"), Ok(150));
        for text in ["0", "-5", "1.5", "150ms"] {
            assert_matches!(parse_unit(text), Err(ConfigError::Unit));
        }
    }

    #[test]
    fn environment_variables_are_parsed_and_validated() {
        let key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, Quotas::default()).unwrap();
        let key_text = format!("{}\r\n", *key.reveal());

        for (dns_server, expected) in [
            ("", ""),
            ("::1", "[::1]:53"),
            ("[::1]", "[::1]:53"),
            (" 127.0.0.1:5353", "127.0.0.1:5353"),
        ] {
            let builder = parse_variables(&key_text, dns_server).unwrap();
            assert_eq!(builder.dns_server, expected.parse().ok());
            assert_eq!(builder.domain.as_deref(), Some("fleet.test"));
            assert!(!format!("{builder:?}").contains(&key_text[10..40]));
        }

        assert_matches!(
            parse_variables(&key_text, "dns"),
            Err(ConfigError::DnsServer)
        );
        assert_matches!(parse_variables(" ", ""), Err(ConfigError::NoKey));
        assert_matches!(
            parse_variables(&key_text[..50], ""),
            Err(ConfigError::Key(_))
        );
    }
}
