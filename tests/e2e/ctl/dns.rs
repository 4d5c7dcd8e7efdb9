//! `r-ctl dns`: the static records that it prints, as text and loaded into real resolvers.

use std::fs;
use std::net::SocketAddr;

use r_harness::{DOMAIN, Fleet, find_free_address, generate_key};
use tempfile::TempDir;

use super::runner::{
    EXIT_NO_DECISION, EXIT_SUCCESS, EXIT_USAGE, RunCommand, add_server_flags, create_call_command,
    create_ctl_command,
};
use crate::support::fleet::start_single_node_fleet;
use crate::support::keys::generate_subsecond_window_key;
use crate::support::resolvers::{start_dnsmasq, start_unbound};

/// Returns the records of `fleet` in `format`. `r-ctl` queries each node for its server ID.
fn generate_records(fleet: &Fleet, format: &str) -> String {
    let mut command = create_call_command(fleet, &format!("dns --format {format}"));
    add_server_flags(&mut command, &fleet.addresses());
    command.run().expect_exit(EXIT_SUCCESS)
}

/// Asserts that querying the nodes produces the same zone as passing their IDs as arguments.
fn assert_server_ids_are_discovered(fleet: &Fleet) {
    let mut command = create_ctl_command(&format!("dns --domain {DOMAIN}"));
    for (server_id, address) in fleet.servers() {
        command.arg(format!("{server_id}={address}"));
    }

    assert_eq!(
        generate_records(fleet, "zone"),
        command.run().expect_exit(EXIT_SUCCESS)
    );
}

#[test]
fn zone_has_aaaa_records_only_with_ipv6_flag() {
    let zone = "_ratelimitly._udp.a.test. 60 IN SRV 0 0 7454 s-7.a.test.\n\
                _ratelimitly._udp.a.test. 60 IN SRV 0 0 7000 s-9.a.test.\n\
                s-7.a.test. 60 IN A 192.0.2.7\n\
                s-7.a.test. 60 IN AAAA 2001:db8::7\n\
                s-9.a.test. 60 IN A 192.0.2.9\n";
    let ipv4_only_zone = zone.replace("s-7.a.test. 60 IN AAAA 2001:db8::7\n", "");
    let mut command = create_ctl_command("dns --domain a.test. --ttl 1m");
    command.args([
        "9=192.0.2.9:7000",
        "7=192.0.2.7:7454",
        "7=[2001:db8::7]:7454",
    ]);

    assert_eq!(command.run().expect_exit(EXIT_SUCCESS), ipv4_only_zone);
    assert_eq!(command.arg("--ipv6").run().expect_exit(EXIT_SUCCESS), zone);
}

#[test]
fn server_flag_queries_nodes_for_their_ids() {
    assert_server_ids_are_discovered(&Fleet::start(&generate_key()));
}

#[test]
fn server_flag_works_with_subsecond_window_quota() {
    assert_server_ids_are_discovered(&Fleet::start(&generate_subsecond_window_key()));
}

#[test]
fn unresponsive_node_is_reported_and_no_partial_zone_is_printed() {
    let fleet = start_single_node_fleet(&generate_key());
    let unused_address = find_free_address();
    let mut command = create_call_command(&fleet, "dns");
    add_server_flags(&mut command, &[fleet.nodes[0].address(), unused_address]);

    command
        .run()
        .assert_error(EXIT_NO_DECISION, &unused_address.to_string());
}

#[test]
fn invalid_records_are_usage_errors() {
    let cases = [
        ("1=192.0.2.1:1", "--domain"),
        ("--domain a\"b 1=192.0.2.1:1", "DNS name"),
        ("--domain a 192.0.2.1:1", "ID=IP:PORT"),
        ("--domain a 1=0.0.0.0:1", "wildcard"),
        ("--domain a 9007199254740992=192.0.2.1:1", "server ID"),
        ("--domain a 1=[2001:db8::1]:1", "--ipv6"),
        ("--domain a 1=192.0.2.1:1 1=192.0.2.1:2", "two ports"),
        ("--domain a 1=192.0.2.1:1 2=192.0.2.1:1", "both"),
    ];

    for (args, expected_error) in cases {
        create_ctl_command(&format!("dns {args}"))
            .run()
            .assert_error(EXIT_USAGE, expected_error);
    }
}

/// Asserts that a client which queries the resolver at `dns_server` reaches the oldest node.
fn assert_fleet_is_discoverable(fleet: &Fleet, dns_server: SocketAddr) {
    let mut command = create_call_command(fleet, "check --json job=1/1h");
    command.env("RCLIENT_DNS_SERVER", dns_server.to_string());

    assert_eq!(command.run().expect_json(EXIT_SUCCESS)["server_id"], 1);
}

/// Writes a fleet's records in `format` to the file `records`, which `unbound_config` must load.
fn assert_unbound_serves_records(format: &str, unbound_config: &str) {
    let fleet = Fleet::start(&generate_key());
    let directory = TempDir::new().unwrap();
    fs::write(
        directory.path().join("records"),
        generate_records(&fleet, format),
    )
    .unwrap();

    let address = find_free_address();
    let _unbound = start_unbound(directory.path(), address, unbound_config);

    assert_fleet_is_discoverable(&fleet, address);
}

#[test]
#[ignore = "needs Debian's unbound"]
fn unbound_serves_unbound_format() {
    assert_unbound_serves_records("unbound", r#"include: "records""#);
}

#[test]
#[ignore = "needs Debian's unbound"]
fn unbound_serves_zone_format() {
    let config = format!(
        r#"
        server:
            local-zone: "test." nodefault
        auth-zone:
            name: "{DOMAIN}."
            zonefile: "records"
        "#
    );
    assert_unbound_serves_records("zone", &config);
}

#[test]
#[ignore = "needs Debian's dnsmasq-base"]
fn dnsmasq_serves_dnsmasq_format() {
    let fleet = Fleet::start(&generate_key());
    let address = find_free_address();

    let _dnsmasq = start_dnsmasq(address, &generate_records(&fleet, "dnsmasq"));

    assert_fleet_is_discoverable(&fleet, address);
}
