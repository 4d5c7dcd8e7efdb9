//! Starts `r-ctl console`, and calls its API.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use r_harness::{Fleet, Process, wait_for};
use serde_json::Value;

use crate::ctl::runner::create_inspection_command;
use crate::support::fleet::format_policy_unit;
use crate::web::http_client::{HttpRequest, HttpResponse};

/// A running `r-ctl console`.
pub struct Console {
    pub process: Process,
    pub address: SocketAddr,
    pub token: String,
}

impl Console {
    pub fn start(fleet: &Fleet, rules_path: Option<&Path>) -> Self {
        Self::start_command(create_inspection_command(fleet, "console").args(rules_path))
    }

    pub fn start_command(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.args(["--unit", &format_policy_unit()]));
        let url = process.wait_for_log("http://");
        let (address, token) = url.split_once("/#token=").unwrap();
        Self {
            address: address.parse().unwrap(),
            token: token.to_owned(),
            process,
        }
    }

    /// Returns the URL that the console printed.
    pub fn format_url(&self) -> String {
        format!("http://{}/#token={}", self.address, self.token)
    }

    /// Sends `request` with the token.
    pub fn send_request(&self, request: HttpRequest) -> HttpResponse {
        request.bearer(&self.token).send_to(self.address)
    }

    pub fn post_json(&self, endpoint: &str, body: Value) -> HttpResponse {
        self.send_request(HttpRequest::new(&format!("POST /api/{endpoint}")).body(body))
    }

    pub fn get_state(&self) -> Value {
        self.send_request(HttpRequest::new("GET /api/state"))
            .parse_json()
    }

    /// Returns the first state that satisfies `condition`.
    #[track_caller]
    pub fn wait_for_state(&self, description: &str, condition: impl Fn(&Value) -> bool) -> Value {
        wait_for(description, || Some(self.get_state()).filter(&condition))
    }
}
