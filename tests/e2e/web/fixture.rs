//! Starts gateways and example services as child processes.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use r_harness::{Fleet, Process, generate_key, http_get};
use r_wire::ApiKey;
use serde_json::Value;
use tempfile::TempDir;

use super::http_client::{HttpRequest, HttpResponse};
use super::openapi::assert_exchange_conforms;
use super::requests::create_api_request;
use crate::support::fleet::{create_client_command, format_policy_unit, start_single_node_fleet};

/// The access token of a gateway that requires one.
pub const GATEWAY_TOKEN: &str = "a-token-for-the-tests";

/// A running program that serves HTTP.
pub struct HttpServer {
    pub process: Process,
    pub address: SocketAddr,
}

impl HttpServer {
    /// Spawns `command`, and waits until it logs its listening address.
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::spawn(command);
        let address = process.wait_for_log("listening address=").parse().unwrap();
        Self { process, address }
    }

    /// Starts a replica of the `saas` example on a free loopback port.
    pub fn start_saas(fleet: &Fleet, rules_path: &Path) -> Self {
        let mut command = create_client_command(fleet, "saas");
        command
            .env("RULES", rules_path)
            .env("UNIT", format_policy_unit());
        Self::start(command.arg("127.0.0.1:0"))
    }

    /// Sends `request` to a gateway, and validates the exchange against the OpenAPI document.
    #[track_caller]
    pub fn send_validated(&self, request: &HttpRequest) -> HttpResponse {
        let response = request.send_to(self.address);
        assert_exchange_conforms(request, &response);
        response
    }

    /// Posts `body` to `/v1/{endpoint}`, asserts the status, and returns the response's body.
    #[track_caller]
    pub fn post_json(&self, endpoint: &str, body: &Value, expected_status: u16) -> Value {
        let response = self.send_validated(&create_api_request(endpoint, body));
        assert_eq!(response.status, expected_status, "{response:?}");
        response.parse_json()
    }

    /// Returns the value of the gateway metric `r_gateway_{name}`, which must have no labels.
    pub fn get_gateway_metric(&self, name: &str) -> u64 {
        let (_, metrics) = http_get(self.address, "/metrics");
        let prefix = format!("r_gateway_{name} ");
        let value = metrics.lines().find_map(|line| line.strip_prefix(&prefix));
        value.expect(name).parse().unwrap()
    }
}

/// A fleet of one node, and a working directory for gateways that use it.
pub struct GatewayFixture {
    pub fleet: Fleet,
    pub directory: TempDir,
}

impl GatewayFixture {
    pub fn new() -> Self {
        Self::with_key(&generate_key())
    }

    pub fn with_key(key: &ApiKey) -> Self {
        Self {
            fleet: start_single_node_fleet(key),
            directory: TempDir::new().unwrap(),
        }
    }

    /// Returns the path of `file_name` in the working directory.
    pub fn resolve_path(&self, file_name: &str) -> PathBuf {
        self.directory.path().join(file_name)
    }

    pub fn write_file(&self, file_name: &str, contents: &str) {
        fs::write(self.resolve_path(file_name), contents).unwrap();
    }

    /// Writes the file `rules` with one rule in the namespace `shop`. `rule` is the body of its
    /// `[[rule]]` table, and starts on line 4.
    pub fn write_rule(&self, rule: &str) {
        self.write_file("rules", &format!("namespace = 'shop'\n\n[[rule]]\n{rule}"));
    }

    /// Returns an `r-gateway` command with the whitespace-separated `args`.
    pub fn create_gateway_command(&self, args: &str) -> Command {
        let mut command = create_client_command(&self.fleet, "r-gateway");
        command
            .current_dir(&self.directory)
            .args(["--unit", &format_policy_unit()])
            .args(args.split_whitespace());
        command
    }

    /// Starts a gateway on a free loopback port, with the whitespace-separated `args`.
    pub fn start_gateway(&self, args: &str) -> HttpServer {
        HttpServer::start(
            self.create_gateway_command(args)
                .args(["--listen", "127.0.0.1:0"]),
        )
    }
}
