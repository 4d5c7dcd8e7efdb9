//! The adapter for the official Python client, which runs in a child process under `driver.py`.

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use r_harness::{Fleet, HOUR, POLICY_UNIT};
use r_wire::{ApiKey, ServerId};

use super::adapter::{ClientAdapter, GUARD_THRESHOLD, MAX_SAMPLES, MIN_SAMPLES, TRACKER_NAME};
use crate::support::python::install_python_client;

pub struct PythonAdapter {
    driver: Child,
    responses: Lines<BufReader<ChildStdout>>,
}

impl PythonAdapter {
    /// Starts a client of `servers`, in the network namespace of the calling thread.
    pub fn connect_to(key: &ApiKey, servers: &[(ServerId, SocketAddr)]) -> Self {
        let server_args = servers
            .iter()
            .map(|(server_id, address)| format!("{server_id},{},{}", address.ip(), address.port()));
        let mut driver = Command::new(install_python_client())
            .args(["-c", include_str!("driver.py")])
            .arg(POLICY_UNIT.as_millis().to_string())
            .args(server_args)
            .env("RATELIMITLY_AUTH_KEY", &*key.reveal())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();

        let responses = BufReader::new(driver.stdout.take().unwrap()).lines();
        Self { driver, responses }
    }

    /// Sends one command line to the driver, and parses its boolean response.
    fn run_command(&mut self, command: &str) -> bool {
        writeln!(self.driver.stdin.as_ref().unwrap(), "{command}").unwrap();

        let response = self
            .responses
            .next()
            .expect("the Python driver exited")
            .unwrap();
        match response.as_str() {
            "True" => true,
            "False" => false,
            _ => panic!("unexpected response to `{command}`: {response}"),
        }
    }

    /// Runs `guard` with a threshold as `value`, or `report` with a latency.
    fn run_tracker_command(&mut self, command: &str, value: Duration) -> bool {
        let value_ms = value.as_millis();
        let ttl_ms = HOUR.as_millis();
        self.run_command(&format!(
            "{command} {TRACKER_NAME} {value_ms} {ttl_ms} {MAX_SAMPLES} {MIN_SAMPLES}"
        ))
    }
}

impl ClientAdapter for PythonAdapter {
    fn connect(fleet: &Fleet) -> Self {
        Self::connect_to(&fleet.key, &fleet.servers())
    }

    fn check_bucket(&mut self, name: &str, limit: u32) -> bool {
        self.run_command(&format!("check {name} {} {limit}", HOUR.as_millis()))
    }

    fn check_guard(&mut self) -> bool {
        self.run_tracker_command("guard", GUARD_THRESHOLD)
    }

    fn report_latency(&mut self, latency: Duration) {
        assert!(self.run_tracker_command("report", latency));
    }
}

impl Drop for PythonAdapter {
    fn drop(&mut self) {
        // `wait` closes the driver's stdin, which makes it exit.
        let _ = self.driver.wait();
    }
}
