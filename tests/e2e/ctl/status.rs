//! `r-ctl status`: the table of nodes and its JSON form.

use std::net::TcpListener;
use std::{fs, thread};

use r_client::{Bucket, Client};
use r_harness::{
    ClientLoad, Fleet, HOUR, Probe, create_resource, find_free_address, generate_key, wait_for,
    wait_until,
};
use r_wire::{ApiKey, Quotas};
use serde_json::Value;

use super::mock_http::respond_with_body;
use super::runner::{
    EXIT_NEGATIVE, EXIT_NO_DECISION, EXIT_USAGE, RunCommand, create_ctl_command,
    create_inspection_command,
};
use crate::support::fleet::start_peer_fleet;
use crate::support::keys::generate_key_with_quotas;

const STATE_COLUMN: usize = 2;
const QUOTA_COLUMN: usize = 9;

/// Returns the cells of a row of `table`. Row 0 is the header, so row N is the node with ID N.
fn parse_row(table: &str, row_index: usize) -> Vec<&str> {
    let line = table.lines().nth(row_index).unwrap();
    line.split("  ")
        .map(str::trim)
        .filter(|cell| !cell.is_empty())
        .collect()
}

#[test]
fn table_shows_oldest_unreachable_and_synchronizing_nodes() {
    let mut fleet = start_peer_fleet();
    let mut command = create_inspection_command(&fleet, "status --interval 10ms");
    let table = wait_for("every node to reach both peers", || {
        let output = command.run();
        let is_healthy = output.is_success() && output.stdout().matches("2/2").count() == 3;
        is_healthy.then(|| output.stdout().to_owned())
    });
    let oldest_address = fleet.nodes[0].address().to_string();
    assert_eq!(
        parse_row(&table, 1)[..3],
        ["1", &oldest_address, "serving, oldest"]
    );
    assert_eq!(parse_row(&table, 2)[STATE_COLUMN], "serving");

    // An empty node whose peers reject its secret never becomes ready.
    fleet.nodes[0].kill();
    fleet.nodes[0].wipe_state();
    fs::write(fleet.nodes[0].path("secret"), "x".repeat(32)).unwrap();
    fleet.nodes[0].respawn();
    fleet.nodes[2].kill();
    wait_until("a different state on each node", || {
        let output = command.run();
        let states = [1, 2, 3].map(|row_index| parse_row(output.stdout(), row_index)[STATE_COLUMN]);
        states == ["catching up", "serving, oldest", "unreachable"]
    });
    command.run().expect_exit(EXIT_NEGATIVE);

    // The built-in name server omits a node that is down, but the table must still list it.
    fleet.dns.publish(&fleet.servers()[..2]);
    let table = command.run().expect_exit(EXIT_NEGATIVE);
    let killed_address = fleet.nodes[2].address().to_string();
    assert_eq!(
        parse_row(&table, 3)[..3],
        ["3", &killed_address, "unreachable"]
    );
}

#[test]
fn output_shows_request_rates_and_most_used_quota() {
    let key = generate_key_with_quotas(Quotas {
        buckets: 8,
        ..Quotas::default()
    });
    let fleet = Fleet::start_with(&key, 1, |builder, _| {
        builder.flag("--http", find_free_address())
    });
    let node = &fleet.nodes[0];
    Probe::new(&key, node.address())
        .request_resources(&[create_resource("a", 1, HOUR), create_resource("b", 1, HOUR)]);
    let start_load = |key: ApiKey, calls_per_second| {
        let builder = Client::builder(key).servers([node.address()]);
        ClientLoad::start(builder, Bucket::per_hour("a", 1), calls_per_second)
    };
    let _refused_load = start_load(key, 100);
    let _unknown_key_load = start_load(generate_key(), 10);

    let mut command = create_ctl_command(&format!("status {}", node.wait_for_http_address()));
    let output = wait_for("a table", || {
        Some(command.run()).filter(|output| output.is_success())
    });
    assert_eq!(
        parse_row(output.stdout(), 1)[QUOTA_COLUMN],
        "25% test buckets (2 of 8)"
    );

    command.arg("--json");
    wait_for("rates that match the load", || {
        let status: Value = command.run().stdout().parse().unwrap();
        let get_rate = |name: &str| status["nodes"][0]["per_second"][name].as_f64();
        let matches_load = get_rate("granted")? == 0.0
            && (80.0..120.0).contains(&get_rate("refused")?)
            && get_rate("dropped")? > 0.0;
        matches_load.then_some(())
    });
}

#[test]
fn missing_or_invalid_fleet_is_reported() {
    let fleet = start_peer_fleet();
    fleet.dns.publish(&[]);

    create_inspection_command(&fleet, "status")
        .run()
        .assert_error(EXIT_NO_DECISION, "no SRV records");
    create_ctl_command("status")
        .run()
        .assert_error(EXIT_USAGE, "RATELIMITLY_TENANT");
    create_ctl_command("status --server nowhere")
        .run()
        .assert_error(EXIT_USAGE, "--server");
}

#[test]
fn control_characters_in_status_response_are_sanitized() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (stream, _) = listener.accept().unwrap();
        respond_with_body(stream, r#"{"state": "\u001b[2J\nforged"}"#);
    });

    let output = create_ctl_command(&format!("status {address} --timeout 30s")).run();

    assert!(output.stderr().contains("` [2J forged`"), "{output:?}");
}
