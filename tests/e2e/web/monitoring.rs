//! The gateway's alerts and dashboard in Debian's Prometheus, with the documented scrape job.

use std::collections::BTreeSet;
use std::net::TcpStream;

use r_harness::wait_until;
use rustix::process::Signal;

use super::fixture::{GATEWAY_TOKEN, GatewayFixture, HttpServer};
use super::requests::create_auth_request;
use crate::support::prometheus::Prometheus;
use crate::support::repository::{read_first_code_block, resolve_repository_path};

/// Starts Prometheus with the packaged alert rules and the scrape job from the gateway guide.
fn start_prometheus(fixture: &GatewayFixture, gateway: &HttpServer) -> Prometheus {
    let token_path = fixture.resolve_path("token");
    let scrape_job = read_first_code_block("docs/guides/gateway.md", "yaml")
        .replace("127.0.0.1:7456", &gateway.address.to_string())
        .replace(
            "/etc/prometheus/r-gateway-token",
            token_path.to_str().unwrap(),
        );

    Prometheus::start(&format!(
        "global: {{ scrape_interval: 500ms, evaluation_interval: 500ms }}\n\
         rule_files: [{}]\n\
         {scrape_job}",
        resolve_repository_path("deploy/monitoring/alerts.yml").display()
    ))
}

#[test]
#[ignore = "needs Debian's prometheus"]
fn every_panel_has_data_and_every_alert_can_trigger() {
    let mut fixture = GatewayFixture::new();
    fixture.write_rule("name = 'once'\nlimit = '1/h'");
    fixture.write_file("token", GATEWAY_TOKEN);
    let mut gateway = fixture.start_gateway("--rules rules --token-file token --max-connections 8");
    let prometheus = start_prometheus(&fixture, &gateway);
    let address = gateway.address;
    let get_auth_status = |token| {
        create_auth_request("/")
            .bearer(token)
            .send_to(address)
            .status
    };

    assert_eq!(get_auth_status(GATEWAY_TOKEN), 200);
    assert_eq!(get_auth_status(GATEWAY_TOKEN), 429);
    prometheus.wait_for_dashboard_data("gateway-dashboard.json", "r-gateway");

    // Waits until the alert is inactive, then repeats `inject_fault` until it is active. The first
    // wait is needed because a busy machine can miss scrapes without any injected fault.
    let mut triggered_alerts = BTreeSet::new();
    let mut trigger_alert = |name: &str, inject_fault: &mut dyn FnMut()| {
        wait_until(&format!("{name} to be inactive"), || {
            !prometheus.get_active_alerts().contains(name)
        });
        wait_until(name, || {
            inject_fault();
            prometheus.get_active_alerts().contains(name)
        });
        triggered_alerts.insert(name.to_owned());
    };

    trigger_alert("RGatewayProxyRejected", &mut || {
        assert_eq!(get_auth_status("wrong"), 401)
    });

    fixture.write_file("rules", "invalid");
    trigger_alert("RGatewayReloadFailed", &mut || {
        gateway.process.send_signal(Signal::HUP)
    });

    fixture.fleet.nodes[0].kill();
    trigger_alert("RGatewayWithoutFleet", &mut || {
        assert_ne!(get_auth_status(GATEWAY_TOKEN), 401)
    });

    let mut idle_streams = Vec::new();
    trigger_alert("RGatewayConnectionsFull", &mut || {
        if idle_streams.len() < 16 {
            idle_streams.push(TcpStream::connect(address).unwrap());
        }
    });

    // Dropping the gateway kills it.
    let mut running_gateway = Some(gateway);
    trigger_alert("RGatewayDown", &mut || drop(running_gateway.take()));

    prometheus.assert_all_alerts_triggered("r-gateway", &triggered_alerts);
}
