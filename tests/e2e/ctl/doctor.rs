//! `r-ctl doctor`: each test misconfigures real nodes and checks the reported cause.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, thread};

use r_harness::{
    DOMAIN, DnsFault, Fleet, Network, Node, WAIT_TIMEOUT, find_free_address, generate_key,
    http_get, wait_for, wait_until,
};
use r_wire::{ApiKey, ServerId};
use rustix::process::Signal;
use serde_json::Value;

use super::mock_http::respond_with_body;
use super::runner::{
    EXIT_NEGATIVE, EXIT_SUCCESS, RunCommand, add_server_flags, create_call_command,
    create_ctl_command, create_inspection_command,
};
use crate::support::fleet::{start_http_fleet, start_peer_fleet};
use crate::support::resolvers::start_dnsmasq;

/// The timeout and the policy unit are long enough for a busy machine.
const DOCTOR_ARGS: &str = "doctor --json --timeout 1s --unit 1s";

/// Returns a doctor command that discovers `fleet` through DNS.
fn create_doctor_command(fleet: &Fleet) -> Command {
    create_inspection_command(fleet, DOCTOR_ARGS)
}

/// Returns a doctor command for the nodes at `addresses`, without DNS discovery.
fn create_static_doctor_command(key: &ApiKey, addresses: &[SocketAddr], http_port: u16) -> Command {
    let mut command = create_ctl_command(&format!("{DOCTOR_ARGS} --http-port {http_port}"));
    add_server_flags(&mut command, addresses);
    command.env("RATELIMITLY_AUTH_KEY", &*key.reveal());
    command
}

/// Returns a doctor command that cannot reach the HTTP port of any node.
fn create_udp_only_doctor_command(fleet: &Fleet) -> Command {
    create_static_doctor_command(&fleet.key, &fleet.addresses(), find_free_address().port())
}

/// Reruns `doctor` until it exits with `expected_code` and its warnings and faults have exactly
/// `expected_causes`. Returns the concatenated texts of those findings.
#[track_caller]
fn wait_for_findings(doctor: &mut Command, expected_code: i32, expected_causes: &[&str]) -> String {
    let expected_causes: BTreeSet<_> = expected_causes.iter().copied().collect();

    wait_for(&format!("doctor to report {expected_causes:?}"), || {
        let output = doctor.run();
        let report: Value = output.stdout().parse().unwrap();
        println!("{report}");

        let mut causes = BTreeSet::new();
        let mut texts = String::new();
        for finding in report["findings"].as_array().unwrap() {
            if finding["level"] != "ok" {
                assert!(finding["remedy"].is_string(), "{finding}");
                causes.insert(finding["cause"].as_str().unwrap());
                texts += &finding["text"].to_string();
            }
        }
        (causes == expected_causes && output.exit_code() == Some(expected_code)).then_some(texts)
    })
}

/// Restarts `node` with new `contents` in one of its files, without waiting for it to serve.
fn respawn_with_file(node: &mut Node, file_name: &str, contents: &str) {
    node.terminate();
    fs::write(node.path(file_name), contents).unwrap();
    node.respawn();
}

/// Starts one node that publishes the returned socket's address instead of its own.
fn start_node_behind_socket() -> (Fleet, UdpSocket) {
    let published_address = find_free_address();
    let http_address = SocketAddr::new(published_address.ip(), find_free_address().port());
    let fleet = Fleet::start_with(&generate_key(), 1, |builder, _| {
        builder
            .flag("--publish", published_address)
            .flag("--http", http_address)
    });
    fleet.dns.publish(&[(ServerId(1), published_address)]);
    (fleet, UdpSocket::bind(published_address).unwrap())
}

#[test]
fn healthy_fleet_has_no_findings() {
    let fleet = start_peer_fleet();

    wait_for_findings(&mut create_doctor_command(&fleet), EXIT_SUCCESS, &[]);
    wait_for_findings(
        &mut create_udp_only_doctor_command(&fleet),
        EXIT_SUCCESS,
        &["no_status"],
    );

    let mut text_doctor = create_inspection_command(&fleet, "doctor --unit 1s");
    wait_until("a text report without findings", || {
        let output = text_doctor.run();
        let report = output.stdout();
        report.matches(" answers in ").count() == 3 && report.ends_with("faults: 0, warnings: 0\n")
    });
}

#[test]
fn detects_missing_and_wrong_dns_records() {
    let fleet = start_peer_fleet();
    let mut doctor = create_doctor_command(&fleet);
    let mut servers = fleet.servers();

    fleet.dns.publish(&servers[..2]);
    let text = wait_for_findings(&mut doctor, EXIT_SUCCESS, &["not_in_dns"]);
    assert!(
        text.contains(&fleet.nodes[2].address().to_string()),
        "{text}"
    );

    servers[1].0 = ServerId(7);
    fleet.dns.publish(&servers);
    let text = wait_for_findings(&mut doctor, EXIT_NEGATIVE, &["wrong_id_in_dns"]);
    assert!(text.contains("has the ID 2, but DNS says 7"), "{text}");

    fleet.dns.publish(&[]);
    wait_for_findings(&mut doctor, EXIT_NEGATIVE, &["no_srv_records"]);

    fleet.dns.set_fault(Some(DnsFault::ServFail));
    wait_for_findings(&mut doctor, EXIT_NEGATIVE, &["dns_failure"]);
}

#[test]
#[ignore = "needs Debian's dnsmasq-base"]
fn detects_misnamed_and_unresolvable_srv_targets() {
    let fleet = start_peer_fleet();
    // The target `s-4` has no address record.
    let mut config =
        format!("local=/{DOMAIN}/\nsrv-host=_ratelimitly._udp.{DOMAIN},s-4.{DOMAIN},1");
    for (label, address) in ["s-1", "s-02", "node3"].iter().zip(fleet.addresses()) {
        let target = format!("{label}.{DOMAIN}");
        config += &format!(
            "\nsrv-host=_ratelimitly._udp.{DOMAIN},{target},{}",
            address.port()
        );
        config += &format!("\nhost-record={target},{}", address.ip());
    }
    let dns_server = find_free_address();
    let _dnsmasq = start_dnsmasq(dns_server, &config);

    let mut doctor = create_doctor_command(&fleet);
    doctor.env("RCLIENT_DNS_SERVER", dns_server.to_string());
    let text = wait_for_findings(
        &mut doctor,
        EXIT_NEGATIVE,
        &["misnamed_target", "target_without_address"],
    );

    for target in ["s-02.", "node3.", "s-4."] {
        assert!(text.contains(target), "{text}");
    }
}

#[test]
fn detects_suspended_and_killed_node() {
    let mut fleet = start_peer_fleet();
    let mut doctor = create_doctor_command(&fleet);

    fleet.nodes[1].suspend();
    let text = wait_for_findings(&mut doctor, EXIT_NEGATIVE, &["node_hung"]);
    assert!(text.contains("s-2 "), "{text}");

    fleet.nodes[1].kill();
    let text = wait_for_findings(&mut doctor, EXIT_NEGATIVE, &["node_down"]);
    assert!(text.contains("s-2 "), "{text}");

    // A node that DNS no longer lists is only a warning.
    let servers = fleet.servers();
    fleet.dns.publish(&[servers[0], servers[2]]);
    let text = wait_for_findings(&mut doctor, EXIT_SUCCESS, &["node_down"]);
    assert!(
        text.contains(&fleet.nodes[1].address().to_string()),
        "{text}"
    );
}

#[test]
fn detects_key_missing_or_different_on_one_node() {
    let mut fleet = start_peer_fleet();
    let mut doctor = create_doctor_command(&fleet);

    respawn_with_file(&mut fleet.nodes[2], "keys", &generate_key().reveal());
    let causes = ["key_unknown_to_node", "key_sets_differ"];
    let text = wait_for_findings(&mut doctor, EXIT_NEGATIVE, &causes);
    assert!(text.contains("s-3 "), "{text}");
    assert_eq!(text.matches("does not know key").count(), 1, "{text}");

    let key = &fleet.key;
    let key_with_other_secret =
        ApiKey::new(key.auth(), key.format(), key.id(), [7; 32], key.quotas()).unwrap();
    let keys_file = format!("{} test", *key_with_other_secret.reveal());
    respawn_with_file(&mut fleet.nodes[2], "keys", &keys_file);
    wait_for_findings(&mut doctor, EXIT_NEGATIVE, &["key_differs"]);
}

#[test]
fn detects_nodes_with_different_keys_or_tenants() {
    let mut fleet = start_peer_fleet();
    let mut doctor = create_doctor_command(&fleet);
    let new_key = generate_key();
    let [old_key_text, new_key_text] = [&fleet.key, &new_key].map(ApiKey::reveal);
    let mut reload_new_key = |node_index: usize, words: &str| {
        let node = &mut fleet.nodes[node_index];
        let keys_file = format!("{} test\n{} {words}", *old_key_text, *new_key_text);
        fs::write(node.path("keys"), keys_file).unwrap();
        node.send_signal(Signal::HUP);
    };

    reload_new_key(0, "test");
    reload_new_key(1, "test");
    wait_until("doctor to name only the third node", || {
        let text = wait_for_findings(&mut doctor, EXIT_SUCCESS, &["key_sets_differ"]);
        assert!(text.contains(&new_key.id().to_string()), "{text}");
        text.contains("s-3 ") && !text.contains("s-1 ") && !text.contains("s-2 ")
    });

    // No node can tell that the tenant of a new key is mistyped.
    reload_new_key(2, "tset");
    let text = wait_for_findings(&mut doctor, EXIT_NEGATIVE, &["tenants_differ"]);
    assert!(text.contains(r#"but tenant \"tset\" on s-3 "#), "{text}");

    // This is the finding's remedy.
    for node_index in 0..3 {
        reload_new_key(node_index, "test from=tset");
    }
    wait_for_findings(&mut doctor, EXIT_SUCCESS, &[]);

    reload_new_key(0, "tset");
    let text = wait_for_findings(&mut doctor, EXIT_SUCCESS, &["reload_failed"]);
    assert!(text.contains("s-1 ") && text.contains("tset"), "{text}");
}

#[test]
fn detects_key_unknown_to_all_nodes() {
    let fleet = start_peer_fleet();
    let unknown_key = generate_key();

    // Without a status, an unknown key cannot be told from blocked UDP.
    for (mut doctor, expected_cause) in [
        (create_doctor_command(&fleet), "key_unknown_to_fleet"),
        (create_udp_only_doctor_command(&fleet), "no_reply"),
    ] {
        doctor.env("RATELIMITLY_AUTH_KEY", &*unknown_key.reveal());
        let text = wait_for_findings(&mut doctor, EXIT_NEGATIVE, &[expected_cause]);
        assert!(text.contains(&unknown_key.id().to_string()), "{text}");
    }
}

#[test]
fn warns_about_grant_all_full_quota_and_failed_reload() {
    let config = "[tenant.test]\nbuckets = 1\ngrant_all = true";
    let mut fleet = start_http_fleet(3, |builder, peers| {
        builder
            .peers(peers)
            .file("node.toml", config)
            .flag("--config", "node.toml")
    });
    create_call_command(&fleet, "check job=1/1h")
        .run()
        .expect_exit(EXIT_SUCCESS);
    fs::write(fleet.nodes[1].path("keys"), "invalid").unwrap();
    fleet.nodes[1].send_signal(Signal::HUP);

    let causes = ["grants_all", "quota_full", "reload_failed"];
    let text = wait_for_findings(&mut create_doctor_command(&fleet), EXIT_SUCCESS, &causes);

    assert!(text.contains("keys, line 1"), "{text}");
}

#[test]
fn detects_different_fleet_secrets() {
    let mut fleet = start_peer_fleet();
    let mut doctor = create_doctor_command(&fleet);

    respawn_with_file(&mut fleet.nodes[2], "secret", &"x".repeat(32));

    let text = wait_for_findings(
        &mut doctor,
        EXIT_NEGATIVE,
        &["secrets_differ", "not_serving"],
    );
    assert_eq!(text.matches("s-3 ").count(), 3, "{text}");
}

/// Only one release is available to the test. A newer one is simulated by a node that its peer
/// rejects for its secret, behind a proxy that rewrites the versions in `/status`.
#[test]
fn detects_different_peer_protocol_versions() {
    let key = generate_key();
    let http_port = find_free_address().port();
    let addresses = [find_free_address(), find_free_address()];
    let http_addresses = addresses.map(|address| SocketAddr::new(address.ip(), http_port));
    let create_builder = |address| Node::builder(&key).listen(&[address]).peers(&addresses);
    let _current_node = create_builder(addresses[0])
        .flag("--http", http_addresses[0])
        .start();
    let newer_node = create_builder(addresses[1])
        .file("secret", "x".repeat(32))
        .flag("--http", find_free_address())
        .spawn();

    let proxy = TcpListener::bind(http_addresses[1]).unwrap();
    let upstream_address = newer_node.wait_for_http_address();
    thread::spawn(move || {
        for stream in proxy.incoming().flatten().take(100) {
            let (_, body) = http_get(upstream_address, "/status");
            let mut status: Value = body.parse().unwrap();
            status["peer_protocol"] = 999.into();
            status["version"] = "9.0.0".into();
            respond_with_body(stream, &status.to_string());
        }
    });

    let mut doctor = create_static_doctor_command(&key, &addresses, http_port);
    let causes = ["protocols_differ", "releases_differ", "not_serving"];
    let text = wait_for_findings(&mut doctor, EXIT_NEGATIVE, &causes);
    assert!(text.contains("runs 9.0.0"), "{text}");
}

#[test]
fn detects_nodes_without_peers() {
    let fleet = start_http_fleet(2, |builder, _| builder);

    wait_for_findings(
        &mut create_doctor_command(&fleet),
        EXIT_NEGATIVE,
        &["no_peers"],
    );
}

#[test]
fn detects_duplicate_server_id() {
    let key = generate_key();
    let http_port = find_free_address().port();
    let addresses = [find_free_address(), find_free_address()];
    let _nodes = addresses.map(|address| {
        Node::builder(&key)
            .listen(&[address])
            .peers(&addresses)
            .flag("--server-id", 7)
            .flag("--http", SocketAddr::new(address.ip(), http_port))
            .spawn()
    });

    let mut doctor = create_static_doctor_command(&key, &addresses, http_port);
    let text = wait_for_findings(&mut doctor, EXIT_NEGATIVE, &["duplicate_id"]);

    let [first, second] = addresses;
    let expected_text = format!("{first} and {second} are different nodes with the same ID 7");
    assert!(text.contains(&expected_text), "{text}");
}

#[test]
fn node_with_two_addresses_is_not_reported_as_duplicate() {
    let key = generate_key();
    let http_address = find_free_address();
    let addresses =
        [(); 2].map(|()| SocketAddr::new(http_address.ip(), find_free_address().port()));
    let _node = Node::builder(&key)
        .listen(&addresses)
        .flag("--http", http_address)
        .start();

    let mut doctor = create_static_doctor_command(&key, &addresses, http_address.port());

    wait_for_findings(&mut doctor, EXIT_SUCCESS, &[]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn detects_host_that_drops_all_packets() {
    let key = generate_key();
    let network = Network::start(&key, 2, 1);
    network.partition(&[&network.server_hosts[0]]);
    let addresses: Vec<_> = network.nodes.iter().map(Node::address).collect();
    let mut doctor = create_ctl_command(DOCTOR_ARGS);
    add_server_flags(&mut doctor, &addresses);
    doctor.env("RATELIMITLY_AUTH_KEY", &*key.reveal());

    let text = network.client_hosts[0]
        .run(|| wait_for_findings(&mut doctor, EXIT_NEGATIVE, &["node_down", "no_status"]));

    assert!(text.contains("no response on either UDP or TCP"), "{text}");
}

#[test]
#[ignore = "needs Debian's libfaketime"]
fn detects_clock_skew() {
    let fleet = start_peer_fleet();
    let cases = [
        (
            create_doctor_command(&fleet),
            "-2h",
            EXIT_NEGATIVE,
            "s ahead of this host's",
        ),
        (
            create_doctor_command(&fleet),
            "+4",
            EXIT_SUCCESS,
            "s behind this host's",
        ),
        (
            create_udp_only_doctor_command(&fleet),
            "+3m",
            EXIT_NEGATIVE,
            "s behind this host's",
        ),
    ];

    for (mut doctor, clock_offset, expected_code, expected_text) in cases {
        doctor
            .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketime.so.1")
            .env("FAKETIME", clock_offset)
            .env("DONT_FAKE_MONOTONIC", "1");
        let text = wait_for_findings(&mut doctor, expected_code, &["clock_skew"]);
        assert!(text.contains(expected_text), "{text}");
    }
}

#[test]
fn detects_round_trip_longer_than_policy_unit() {
    let (fleet, relay) = start_node_behind_socket();
    let node_address = fleet.nodes[0].address();
    relay.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    // Delays each request by more than the default unit of 20 ms.
    thread::spawn(move || {
        let mut buffer = [0; 1500];
        let mut client_address = node_address;
        while let Ok((size, source)) = relay.recv_from(&mut buffer) {
            let destination = if source == node_address {
                client_address
            } else {
                client_address = source;
                thread::sleep(Duration::from_millis(25));
                node_address
            };
            let _ = relay.send_to(&buffer[..size], destination);
        }
    });

    let mut default_unit_doctor = create_inspection_command(&fleet, "doctor --json");
    let text = wait_for_findings(
        &mut default_unit_doctor,
        EXIT_NEGATIVE,
        &["slow_round_trip"],
    );
    assert!(text.contains("only 20ms"), "{text}");

    wait_for_findings(&mut create_doctor_command(&fleet), EXIT_SUCCESS, &[]);
}

#[test]
fn detects_blocked_udp() {
    let (fleet, _unread_socket) = start_node_behind_socket();

    wait_for_findings(
        &mut create_doctor_command(&fleet),
        EXIT_NEGATIVE,
        &["udp_blocked"],
    );
}

#[test]
fn blocked_udp_is_diagnosed_only_from_two_comparable_statuses() {
    const FAIL: &str = "fail";
    const LOADING: &str = "loading";
    let (fleet, unread_socket) = start_node_behind_socket();
    let address = unread_socket.local_addr().unwrap();
    let (_, body) = http_get(fleet.nodes[0].wait_for_http_address(), "/status");
    let mut status: Value = body.parse().unwrap();
    // Another client had a wrong secret before the check.
    status["datagrams"]["not_authentic"] = 5.into();

    // Each response is a failure, a node that is loading, or a serving process with that name.
    let cases = [
        (&[FAIL, "a", "a"][..], "udp_blocked"),
        (&[LOADING, "a", "a"], "udp_blocked"),
        (&["a", "b", "b"], "udp_blocked"),
        (&["a", "b", "c"], "no_reply"),
        (&["a", FAIL], "no_reply"),
    ];
    let check_case = |responses: &'static [&str], expected_cause: &str| {
        let listener = TcpListener::bind((address.ip(), 0)).unwrap();
        let http_port = listener.local_addr().unwrap().port();
        let mut status = status.clone();
        thread::spawn(move || {
            for (&response, stream) in responses.iter().zip(listener.incoming().flatten()) {
                let is_loading = response == LOADING;
                status["state"] = if is_loading { LOADING } else { "serving" }.into();
                status["incarnation"] = if is_loading { "a" } else { response }.into();
                status["unix_ms"] = (UNIX_EPOCH.elapsed().unwrap().as_millis() as u64).into();
                if response != FAIL {
                    respond_with_body(stream, &status.to_string());
                }
            }
        });

        let mut doctor = create_static_doctor_command(&fleet.key, &[address], http_port);
        let report = doctor.run().expect_json(EXIT_NEGATIVE);
        let causes: Vec<_> = report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|finding| &finding["cause"])
            .collect();
        assert_eq!(causes, [expected_cause], "{responses:?}: {report}");
    };
    thread::scope(|scope| {
        for (responses, expected_cause) in cases {
            scope.spawn(move || check_case(responses, expected_cause));
        }
    });
}
