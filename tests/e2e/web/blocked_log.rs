//! A gateway or an example service whose log is a full pipe.

use std::net::TcpStream;

use r_harness::{Process, find_free_address, http_get, wait_until, wrap_command};

use super::fixture::{GatewayFixture, HttpServer};
use super::http_client::HttpRequest;
use super::requests::create_auth_request;
use crate::support::fleet::create_client_command;
use crate::support::full_pipe::FullPipe;

/// Each rule logs 20 callers' refusals of about 350 bytes, which overflow the log queue of 256 KiB.
const RULE_COUNT: usize = 60;

fn spawn_gateway(fixture: &GatewayFixture, pipe: &FullPipe, args: &str) -> Process {
    let command = fixture.create_gateway_command(args);
    Process::spawn(wrap_command(&pipe.create_launcher(), &command).current_dir(&fixture.directory))
}

fn start_gateway(fixture: &GatewayFixture, pipe: &FullPipe, args: &str) -> HttpServer {
    let address = find_free_address();
    let process = spawn_gateway(fixture, pipe, &format!("--listen {address} {args}"));
    wait_until("the gateway to listen", || {
        TcpStream::connect(address).is_ok()
    });
    HttpServer { process, address }
}

#[test]
fn refusals_and_health_checks_are_answered_and_dropped_lines_are_counted() {
    let fixture = GatewayFixture::new();
    let rules: Vec<_> = (0..RULE_COUNT)
        .map(|index| format!("name = 'rule-{index}'\npaths = ['/{index}/**']\nlimit = '0/h'"))
        .collect();
    fixture.write_rule(&rules.join("\n[[rule]]\n"));
    let mut pipe = FullPipe::new();
    let gateway = start_gateway(&fixture, &pipe, "--rules rules");

    for index in 0..RULE_COUNT {
        let request = create_auth_request(&format!("/{index}/{}", "a".repeat(200)));
        for caller in 0..20 {
            let address = format!("192.0.2.{caller}");
            let request = request.clone().header("X-Forwarded-For", &address);
            assert_eq!(request.send_to(gateway.address).status, 429);
        }
    }
    assert_eq!(http_get(gateway.address, "/healthz").0, 200);
    let dropped_count = gateway.get_gateway_metric("dropped_log_lines_total");
    assert!(dropped_count > 0);

    let log = pipe.read_until(&format!("dropped_lines={dropped_count}\n"));
    let written_count = log.lines().filter(|line| line.contains("rule-")).count();
    assert_eq!(written_count + dropped_count as usize, 20 * RULE_COUNT);
}

#[test]
fn gateway_exits_on_sigterm_and_on_a_fatal_error() {
    let fixture = GatewayFixture::new();
    let pipe = FullPipe::new();

    let mut gateway = start_gateway(&fixture, &pipe, "");
    assert!(gateway.process.terminate().success());

    let mut failing_gateway = spawn_gateway(&fixture, &pipe, "--rules missing");
    assert_eq!(failing_gateway.wait_for_exit().code(), Some(1));
}

#[test]
fn example_services_respond_while_stdout_is_blocked() {
    let fixture = GatewayFixture::new();
    let pipe = FullPipe::new();
    let mut launcher = pipe.create_launcher();
    launcher[2] += " >&2";

    for (name, request) in [("product", "GET /healthz"), ("shedding", "GET /search")] {
        let address = find_free_address();
        let mut command = create_client_command(&fixture.fleet, name);
        command.arg(address.to_string());
        let _process = Process::spawn(&mut wrap_command(&launcher, &command));
        wait_until("the example to listen", || {
            TcpStream::connect(address).is_ok()
        });

        assert_eq!(HttpRequest::new(request).send_to(address).status, 200);
    }
}
