//! The gateway's settings, from command-line flags and the TOML config file.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use r_client::{ApiKey, Builder, Client, Policy};
use r_service::config_file::ConfigFile;
use r_service::duration::DurationSetting;
use r_service::secret_file::{parse_single_key, read_secret_file};

use crate::tokens::{MIN_TOKEN_BYTES, read_secret_variable};

const DEFAULT_PORT: u16 = 7456;
const MIN_RLS_TIMEOUT: Duration = Duration::from_millis(10);
const RLS_HEADING: &str = "Envoy's rate limit service";
const KEY_VARIABLE: &str = "RATELIMITLY_AUTH_KEY";

/// HTTP gateway to a RateLimitly fleet: a JSON API, and forward auth for nginx, Caddy and Traefik.
#[derive(clap::Parser, Default, serde::Deserialize)]
#[command(name = "r-gateway", version)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// TOML config file. Its keys are these flags with _ instead of -. Flags take precedence.
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,

    /// Validate the settings and every file that they name, then exit.
    #[arg(long)]
    #[serde(skip)]
    pub check: bool,

    /// HTTP listen address. A non-loopback address requires a token [default: 127.0.0.1:7456].
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,

    /// Rules file for forward auth. Reloaded when it changes, and on SIGHUP.
    #[arg(long, value_name = "FILE")]
    pub rules: Option<PathBuf>,

    /// Header in which the proxy sends the authenticated user. The proxy must also send this
    /// header's name in X-Gateway-Identity-Header.
    #[arg(long, value_name = "NAME")]
    pub identity_header: Option<String>,

    /// Header in which the proxy sends the caller's plan. The proxy must also send this header's
    /// name in X-Gateway-Plan-Header.
    #[arg(long, value_name = "NAME")]
    pub plan_header: Option<String>,

    /// File that contains the API key [default: the variable RATELIMITLY_AUTH_KEY].
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,

    /// File of access tokens for callers, one per line. Reloaded when it changes, and on SIGHUP
    /// [default: the variable R_GATEWAY_TOKEN].
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// HOST:PORT of a server, instead of DNS discovery. Repeatable.
    #[arg(long, value_name = "ADDR")]
    server: Vec<String>,

    /// DNS domain of the fleet [default: the variable RATELIMITLY_TENANT].
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,

    /// Retransmission interval for requests to the fleet. A request times out after three intervals
    /// [default: the variable RCLIENT_UNIT_MS, or 20ms].
    #[arg(long, value_name = "TIME")]
    unit: Option<DurationSetting>,

    /// Send the fleet the names of the most refused and busiest buckets, without what may be a
    /// secret, so that `r-ctl top` can show them.
    #[arg(long)]
    report_keys: bool,

    /// Number of threads that serve requests [default: 1].
    #[arg(long, value_name = "N")]
    pub workers: Option<NonZero<u8>>,

    /// Maximum number of open connections. At the limit, a new connection closes the one that has
    /// been idle longest [default: 4096].
    #[arg(long, value_name = "N")]
    pub max_connections: Option<NonZero<u32>>,

    /// Timeout for receiving a request's head, and again for its body [default: 75s].
    #[arg(long, value_name = "TIME")]
    pub idle_timeout: Option<DurationSetting>,

    /// gRPC listen address of Envoy's rate limit service. A non-loopback address requires a token
    /// or --rls-tls-client-ca.
    #[arg(long, value_name = "ADDR", help_heading = RLS_HEADING)]
    pub rls_listen: Option<SocketAddr>,

    /// Directory of envoyproxy/ratelimit config files. Reloaded when it changes, and on SIGHUP.
    #[arg(long, value_name = "DIRECTORY", help_heading = RLS_HEADING)]
    pub rls_config: Option<PathBuf>,

    /// The timeout of Envoy's rate limit filter. Each call is answered within three quarters of it
    /// [default: 20ms].
    #[arg(long, value_name = "TIME", help_heading = RLS_HEADING)]
    pub rls_timeout: Option<DurationSetting>,

    /// Combine config files that have the same domain.
    #[arg(long, help_heading = RLS_HEADING)]
    pub rls_merge_domains: bool,

    /// Count every limit, but allow every request.
    #[arg(long, help_heading = RLS_HEADING)]
    pub rls_shadow_mode: bool,

    /// Put every descriptor in quota mode.
    #[arg(long, help_heading = RLS_HEADING)]
    pub rls_quota_mode: bool,

    /// Make Envoy add RateLimit-Limit, RateLimit-Remaining and RateLimit-Reset to responses.
    #[arg(long, help_heading = RLS_HEADING)]
    pub rls_response_headers: bool,

    /// Return the descriptors and their configured metadata as dynamic metadata.
    #[arg(long, help_heading = RLS_HEADING)]
    pub rls_dynamic_metadata: bool,

    /// PEM certificate chain, which enables TLS on --rls-listen. Reloaded like --rls-config.
    #[arg(long, value_name = "FILE", help_heading = RLS_HEADING)]
    pub rls_tls_cert: Option<PathBuf>,

    /// PEM private key of --rls-tls-cert.
    #[arg(long, value_name = "FILE", help_heading = RLS_HEADING)]
    pub rls_tls_key: Option<PathBuf>,

    /// PEM certificates of the authorities for mutual TLS. Each gRPC client then needs a
    /// certificate instead of a token.
    #[arg(long, value_name = "FILE", help_heading = RLS_HEADING)]
    pub rls_tls_client_ca: Option<PathBuf>,

    /// DNS name that each client certificate must have.
    #[arg(long, value_name = "NAME", help_heading = RLS_HEADING)]
    pub rls_tls_client_name: Option<String>,
}

impl Settings {
    /// Takes each setting that no flag has set from the `--config` file, if there is one. The
    /// unit comes from the environment if neither sets it.
    pub fn merge_config_file(mut self) -> Result<Self> {
        if let Some(path) = &self.config {
            let file = ConfigFile::read(path, "key_file")?;
            let from_file: Settings = file.parse()?;
            let resolve_path = |path: Option<PathBuf>| path.map(|path| file.resolve_path(path));

            self.rules = self.rules.or(resolve_path(from_file.rules));
            self.key_file = self.key_file.or(resolve_path(from_file.key_file));
            self.token_file = self.token_file.or(resolve_path(from_file.token_file));
            self.listen = self.listen.or(from_file.listen);
            self.identity_header = self.identity_header.or(from_file.identity_header);
            self.plan_header = self.plan_header.or(from_file.plan_header);
            self.unit = self.unit.or(from_file.unit);
            self.report_keys |= from_file.report_keys;
            self.workers = self.workers.or(from_file.workers);
            self.max_connections = self.max_connections.or(from_file.max_connections);
            self.idle_timeout = self.idle_timeout.or(from_file.idle_timeout);

            self.rls_listen = self.rls_listen.or(from_file.rls_listen);
            self.rls_config = self.rls_config.or(resolve_path(from_file.rls_config));
            self.rls_timeout = self.rls_timeout.or(from_file.rls_timeout);
            self.rls_merge_domains |= from_file.rls_merge_domains;
            self.rls_shadow_mode |= from_file.rls_shadow_mode;
            self.rls_quota_mode |= from_file.rls_quota_mode;
            self.rls_response_headers |= from_file.rls_response_headers;
            self.rls_dynamic_metadata |= from_file.rls_dynamic_metadata;
            self.rls_tls_cert = self.rls_tls_cert.or(resolve_path(from_file.rls_tls_cert));
            self.rls_tls_key = self.rls_tls_key.or(resolve_path(from_file.rls_tls_key));
            self.rls_tls_client_ca = self
                .rls_tls_client_ca
                .or(resolve_path(from_file.rls_tls_client_ca));
            self.rls_tls_client_name = self.rls_tls_client_name.or(from_file.rls_tls_client_name);

            // `server` takes precedence over `domain`. If they were merged separately, `server` in
            // the file would override `--domain`.
            if self.server.is_empty() && self.domain.is_none() {
                self.server = from_file.server;
                self.domain = from_file.domain;
            }
        }

        if self.unit.is_none() {
            self.unit = Builder::read_env_unit()?.map(DurationSetting);
        }

        ensure!(
            self.idle_timeout != Some(DurationSetting(Duration::ZERO)),
            "idle_timeout must not be zero"
        );
        self.validate_rls_settings()?;
        Ok(self)
    }

    fn validate_rls_settings(&self) -> Result<()> {
        let listen = ("rls_listen", self.rls_listen.is_some());
        let config = ("rls_config", self.rls_config.is_some());
        let certificate = ("rls_tls_cert", self.rls_tls_cert.is_some());
        let key = ("rls_tls_key", self.rls_tls_key.is_some());
        let client_ca = ("rls_tls_client_ca", self.rls_tls_client_ca.is_some());
        let client_name = ("rls_tls_client_name", self.rls_tls_client_name.is_some());
        for ((name, is_set), (required_name, is_required_set)) in [
            (listen, config),
            (certificate, listen),
            (certificate, key),
            (key, certificate),
            (client_ca, certificate),
            (client_name, client_ca),
        ] {
            ensure!(
                !is_set || is_required_set,
                "{name} requires {required_name}"
            );
        }
        ensure!(
            self.rls_timeout
                .is_none_or(|timeout| timeout.0 >= MIN_RLS_TIMEOUT),
            "rls_timeout must be at least {MIN_RLS_TIMEOUT:?}"
        );
        Ok(())
    }

    pub fn listen_address(&self) -> SocketAddr {
        self.listen
            .unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into())
    }

    pub fn build_client(&self) -> Result<Client> {
        self.build_client_with(self.build_policy())
    }

    pub fn build_client_with(&self, policy: Policy) -> Result<Client> {
        let mut builder = Builder::from_env_with_key(self.load_api_key()?)?.servers(&self.server);
        if let Some(domain) = &self.domain {
            builder = builder.domain(domain);
        }
        if self.report_keys {
            builder = builder.report_keys();
        }
        Ok(builder.policy(policy).build()?)
    }

    pub fn build_policy(&self) -> Policy {
        let mut policy = Policy::default();
        if let Some(unit) = self.unit {
            policy.unit = unit.into();
        }
        policy
    }

    fn load_api_key(&self) -> Result<ApiKey> {
        if let Some(path) = &self.key_file {
            let text = read_secret_file(path, "key", MIN_TOKEN_BYTES)?;
            return parse_single_key(&text, &path.display().to_string());
        }

        let text = read_secret_variable(KEY_VARIABLE);
        ensure!(
            !text.trim().is_empty(),
            "no API key: set {KEY_VARIABLE} or pass --key-file FILE"
        );
        parse_single_key(&text, KEY_VARIABLE)
    }
}
