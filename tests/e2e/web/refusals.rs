//! The gateway's refusal log, and the names that it reports.

use r_harness::wait_until;
use serde_json::json;

use super::fixture::{GatewayFixture, HttpServer};
use super::http_client::HttpRequest;
use super::requests::create_auth_request;
use crate::support::fleet::connect_to_nodes;

const RLS_CONFIG: &str = "
domain: edge
descriptors:
  - key: user
    descriptors:
      - { key: api_key, rate_limit: { unit: hour, requests_per_unit: 0 } }
";

/// Starts a gateway with `args`, and causes refusals through the JSON API and through `/json`.
fn start_refusing_gateway(fixture: &GatewayFixture, args: &str) -> HttpServer {
    std::fs::create_dir(fixture.resolve_path("limits")).unwrap();
    fixture.write_file("limits/edge.yaml", RLS_CONFIG);
    let gateway = fixture.start_gateway(&format!("--rls-config limits --rls-timeout 20s {args}"));

    for name in ["noisy"; 30]
        .into_iter()
        .chain(["token:letmein", "login:42"])
    {
        let body = json!({"buckets": [{"name": name, "limit": 0, "window_ms": 60_000}]});
        assert_eq!(gateway.post_json("check", &body, 200)["allowed"], false);
    }
    let entries = json!([{"key": "user", "value": "7"}, {"key": "api_key", "value": "letmein"}]);
    let body = json!({"domain": "edge", "descriptors": [{"entries": entries}]});
    let request = HttpRequest::new("POST /json").body(body);
    assert_eq!(request.send_to(gateway.address).status, 429);
    gateway
}

#[test]
fn refusals_of_each_interface_are_logged_fairly_and_without_secrets() {
    let fixture = GatewayFixture::new();
    let mut gateway = start_refusing_gateway(&fixture, "");
    gateway.process.terminate();

    let log = gateway.process.read_log();
    for expected in [
        r#"refused bucket="login:42" label="gateway" window=1m limit=0 reason=NeverFits"#,
        r#"refused bucket="token:<redacted>""#,
        r#"refused bucket="envoy:edge|user=7|api_key=<redacted>" window=1h limit=0"#,
    ] {
        assert!(log.contains(expected), "{log}");
    }
    assert!((1..5).contains(&log.matches("noisy").count()), "{log}");
    assert!(!log.contains("letmein"), "{log}");
}

#[test]
fn report_keys_names_the_buckets_of_each_interface_and_again_after_a_restart() {
    let mut fixture = GatewayFixture::new();
    fixture.write_file("config.toml", "report_keys = true");
    fixture.write_rule("name = 'api'\nkey = 'bearer'\nlimit = '0/h'\naddress_limit = 'none'");
    let gateway = start_refusing_gateway(&fixture, "--config config.toml --rules rules");
    let client = connect_to_nodes(&fixture.fleet.key, &fixture.fleet.addresses());
    let request = create_auth_request("/").bearer("letmein");
    assert_eq!(request.send_to(gateway.address).status, 429);

    let read_rows = || {
        let rows = client.top().map(|top| top.refused).unwrap_or_default();
        let mut rows: Vec<_> = rows
            .into_iter()
            .filter_map(|row| Some(format!("{}: {}", row.label?, row.name?)))
            .collect();
        rows.sort();
        rows
    };
    let expected_rows = [
        "edge: envoy:edge|user=7|api_key=<redacted>",
        "gateway: login:42",
        "gateway: noisy",
        "gateway: token:<redacted>",
        "shop: api bearer=<redacted>",
    ];
    wait_until("every name", || read_rows() == expected_rows);

    fixture.fleet.nodes[0].kill();
    fixture.fleet.nodes[0].restart();
    wait_until("the name after the restart", || {
        request.send_to(gateway.address);
        read_rows().iter().any(|row| row == expected_rows[4])
    });
}
