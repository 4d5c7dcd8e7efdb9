//! The gateway as a process: its settings, access tokens, resource limits and signals.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;

use r_harness::{Process, WAIT_TIMEOUT, create_command, wait_until};
use rustix::process::Signal;

use super::fixture::{GATEWAY_TOKEN, GatewayFixture, HttpServer};
use super::http_client::{HttpRequest, HttpResponse, read_until_closed};
use super::requests::{
    create_api_request, create_auth_request, create_check_request, create_job_body,
};
use crate::support::core_dumps::assert_core_dumps_disabled;
use crate::support::fleet::format_policy_unit;

#[test]
fn invalid_settings_fail_startup_with_cause() {
    let fixture = GatewayFixture::new();
    let key = fixture.fleet.key.reveal();
    let assert_startup_fails = |args: &str, expected_error: &str| {
        let mut gateway = Process::spawn(&mut fixture.create_gateway_command(args));
        assert_eq!(gateway.wait_for_exit().code(), Some(1));
        let log = gateway.read_log();
        assert!(
            log.contains(expected_error),
            "the log lacks `{expected_error}`"
        );
        assert!(!log.contains(&key[20..40]) && !log.contains(GATEWAY_TOKEN));
    };

    for (rule_settings, expected_error) in [
        ("limit = '5/1M'", "rules, line 5: the unit M is ambiguous"),
        (
            "limit = '5/h'\ncount_only = [401]",
            "line 3: rule \"a\": count_only",
        ),
        ("limit = '5/h'\nkey = 'identity'", "--identity-header"),
    ] {
        fixture.write_rule(&format!("name = 'a'\n{rule_settings}"));
        assert_startup_fails("--rules rules", expected_error);
    }

    fixture.write_file("misspelled", "\nlisen = 1");
    fixture.write_file("inline-token", &format!("token_file = '{GATEWAY_TOKEN}'"));
    fixture.write_file("short", "abc");
    fixture.write_file("empty", "\n");
    fixture.write_file("key", &key);
    fixture.write_file("truncated", &key[..key.len() - 1]);
    for (args, expected_error) in [
        ("--rules missing", "missing: No such file"),
        (
            "--config misspelled",
            "misspelled, line 2: unknown field `lisen`",
        ),
        ("--check --listen 0.0.0.0:0", "requires a token"),
        ("--token-file short", "16 or more"),
        ("--token-file key", "contains an API key"),
        ("--token-file empty", "contains no token"),
        (
            &format!("--token-file {GATEWAY_TOKEN}"),
            "cannot read the token file",
        ),
        (
            "--config inline-token",
            "in case it is a secret): No such file",
        ),
        (
            "--key-file truncated",
            "truncated: the API key is not valid",
        ),
        (&format!("--key-file {}", *key), "must not be an argument"),
    ] {
        assert_startup_fails(args, expected_error);
    }

    let output = fixture
        .create_gateway_command("--check --listen 0.0.0.0:0")
        .env("R_GATEWAY_TOKEN", GATEWAY_TOKEN)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn gateway_runs_from_config_file_and_notifies_systemd() {
    let fixture = GatewayFixture::new();
    fixture.write_file(
        "key",
        &format!("\u{feff}{}\r\n", *fixture.fleet.key.reveal()),
    );
    fixture.write_file(
        "tokens",
        &format!("# Two tokens.\r\n{GATEWAY_TOKEN}-old\r\n{GATEWAY_TOKEN}\r\n"),
    );
    let config = format!(
        "key_file = 'key'
        token_file = 'tokens'
        listen = '127.0.0.1:0'
        server = ['{}']
        unit = '{}'",
        fixture.fleet.nodes[0].address(),
        format_policy_unit()
    );
    fixture.write_file("config", &config);

    let notify_path = fixture.resolve_path("notify");
    let notify_socket = UnixDatagram::bind(&notify_path).unwrap();
    notify_socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let receive_notification = || {
        let mut buffer = [0; 64];
        let size = notify_socket.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..size]).into_owned()
    };

    let mut command = create_command("r-gateway");
    command
        .arg("--config")
        .arg(fixture.resolve_path("config"))
        .env("NOTIFY_SOCKET", notify_path);
    let mut gateway = HttpServer::start(&mut command);
    assert_eq!(receive_notification(), "READY=1\n");
    assert_core_dumps_disabled(gateway.process.id());

    for (request, expected_status) in [
        (create_check_request(), 401),
        (create_check_request().bearer(&GATEWAY_TOKEN[1..]), 401),
        (create_check_request().bearer(GATEWAY_TOKEN), 200),
        (HttpRequest::new("GET /metrics"), 401),
        (
            HttpRequest::new("GET /metrics").header("X-Gateway-Token", GATEWAY_TOKEN),
            200,
        ),
        (create_auth_request("/"), 401),
        (HttpRequest::new("GET /healthz"), 200),
    ] {
        assert_eq!(
            gateway.send_validated(&request).status,
            expected_status,
            "{request:?}"
        );
    }

    assert!(gateway.process.terminate().success());
    assert_eq!(receive_notification(), "STOPPING=1\n");
}

#[test]
fn gateway_without_token_rejects_browser_api_requests() {
    let fixture = GatewayFixture::new();
    fixture.write_rule("name = 'a'\nlimit = '5/h'");
    let gateway = fixture.start_gateway("--rules rules");

    // Forward auth is exempt, because a proxy passes on its client's `Origin` header.
    for (request, expected_status) in [
        (create_api_request("reset", create_job_body(1)), 403),
        (create_auth_request("/"), 200),
    ] {
        let request = request.header("Origin", "https://page.test");
        assert_eq!(gateway.send_validated(&request).status, expected_status);
    }
}

#[test]
fn forwarded_target_is_matched_by_path_or_rejected() {
    let fixture = GatewayFixture::new();
    fixture.write_rule("name = 'a'\npaths = ['/login']\nlimit = '0/h'");
    let gateway = fixture.start_gateway("--rules rules");

    for (target, expected_status) in [
        ("http://shop.test/login", 429),
        ("HTTPS://a:b@[::1]:1/login?c", 429),
        ("http:///login", 429),
        ("http:/login", 429),
        ("http://login", 200),
        ("http://shop.test?/login", 200),
        ("*", 200),
        ("login", 400),
        ("a/b://c/login", 400),
        ("a:http://shop.test/login", 400),
    ] {
        let response = gateway.send_validated(&create_auth_request(target));
        assert_eq!(response.status, expected_status, "{target}");
    }
}

#[test]
fn reload_preserves_counts_and_invalid_rules_are_ignored() {
    let fixture = GatewayFixture::new();
    fixture.write_rule("name = 'a'\nlimit = '1/h'");
    let mut gateway = fixture.start_gateway("--rules rules");

    // Each step leaves one token: the first keeps the limit of 1, and the second raises it to 2.
    for (limit, expected_log) in [("none", "cannot reload"), ("2/h", "reloaded")] {
        fixture.write_rule(&format!("name = 'a'\nlimit = '{limit}'"));
        gateway.process.send_signal(Signal::HUP);
        gateway.process.wait_for_log(expected_log);

        for expected_status in [200, 429] {
            assert_eq!(
                gateway.send_validated(&create_auth_request("/")).status,
                expected_status
            );
        }
    }
}

#[test]
fn body_size_header_size_and_connection_count_are_limited() {
    let fixture = GatewayFixture::new();
    let gateway = fixture.start_gateway("--max-connections 4");
    let connect_to_gateway = || TcpStream::connect(gateway.address).unwrap();

    let oversized_body = " ".repeat(65_537);
    assert_eq!(
        gateway
            .send_validated(&create_api_request("check", &oversized_body))
            .status,
        413
    );

    let chunked_request = format!(
        "POST /v1/check HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n\
         {:x}\r\n{oversized_body}",
        oversized_body.len()
    );
    let mut stream = connect_to_gateway();
    stream.write_all(chunked_request.as_bytes()).unwrap();
    assert_eq!(HttpResponse::read_from(&mut stream).status, 413);

    let oversized_header = HttpRequest::new("GET /healthz").header("A", &"a".repeat(66_000));
    assert_eq!(oversized_header.send_to(gateway.address).status, 431);

    let mut idle_streams: Vec<_> = (0..8).map(|_| connect_to_gateway()).collect();
    assert_eq!(gateway.send_validated(&create_check_request()).status, 200);
    assert_eq!(read_until_closed(&mut idle_streams[0]), "");
    assert!(gateway.get_gateway_metric("evicted_connections_total") >= 5);
    assert_eq!(gateway.get_gateway_metric("malformed_connections_total"), 1);
    assert!((1..=4).contains(&gateway.get_gateway_metric("connections")));
}

#[test]
fn slow_client_is_disconnected() {
    let fixture = GatewayFixture::new();
    let gateway = fixture.start_gateway("--idle-timeout 200ms");

    // Sends the body one byte per poll.
    let mut slow_stream = TcpStream::connect(gateway.address).unwrap();
    let _ = slow_stream.write_all(b"POST /v1/check HTTP/1.1\r\nContent-Length: 60000\r\n\r\n");
    wait_until("the gateway to disconnect", || {
        slow_stream.write_all(b" ").is_err()
    });

    // The same short timeout applies to the scrape, so a scrape without a response is retried.
    wait_until("the timeout to be counted", || {
        let mut stream = TcpStream::connect(gateway.address).unwrap();
        let _ = stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n");
        read_until_closed(&mut stream)
            .lines()
            .filter_map(|line| line.strip_prefix("r_gateway_timed_out_connections_total "))
            .any(|count| count != "0")
    });
}

#[test]
fn shutdown_completes_request_in_flight() {
    const CONTINUE_RESPONSE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
    let fixture = GatewayFixture::new();
    let mut gateway = fixture.start_gateway("");
    let body = create_job_body(1).to_string();
    // The interim response shows that the gateway has started to handle the request.
    let mut stream = TcpStream::connect(gateway.address).unwrap();
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    write!(
        stream,
        "POST /v1/check HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n",
        body.len()
    )
    .unwrap();
    stream
        .read_exact(&mut [0; CONTINUE_RESPONSE.len()])
        .unwrap();

    gateway.process.send_signal(Signal::TERM);
    wait_until("the listener to close", || {
        TcpStream::connect(gateway.address).is_err()
    });
    stream.write_all(body.as_bytes()).unwrap();

    assert_eq!(
        HttpResponse::read_from(&mut stream).parse_json()["allowed"],
        true
    );
    assert!(gateway.process.wait_for_exit().success());
}
