//! What `r-ctl doctor` and `r-ctl status` report about an overloaded node.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::thread;

use r_harness::{Node, find_free_address, generate_key, http_get, wait_for};
use r_wire::ApiKey;
use serde_json::Value;

use super::mock_http::respond_with_body;
use super::runner::{RunCommand, add_server_flags, create_ctl_command};

/// Starts a node behind a proxy for its `/status`, and returns it with the proxy's address. The
/// proxy passes each response to `modify_status`, with the number of earlier responses.
fn start_proxied_node(key: &ApiKey, modify_status: fn(&mut Value, u64)) -> (Node, SocketAddr) {
    let node = Node::builder(key)
        .flag("--http", find_free_address())
        .start();
    let upstream_address = node.wait_for_http_address();
    let proxy = TcpListener::bind((node.address().ip(), 0)).unwrap();
    let proxy_address = proxy.local_addr().unwrap();

    thread::spawn(move || {
        for (stream, index) in proxy.incoming().flatten().zip(0..100) {
            let mut status: Value = http_get(upstream_address, "/status").1.parse().unwrap();
            // With no addresses, the status is accepted for any UDP port.
            status["addresses"] = Value::Array(Vec::new());
            modify_status(&mut status, index);
            respond_with_body(stream, &status.to_string());
        }
    });
    (node, proxy_address)
}

/// Runs `doctor` on `node` until it reports overload, and returns the text of that finding.
fn wait_for_overload_finding(key: &ApiKey, node: &Node, http_address: SocketAddr) -> String {
    let args = format!(
        "doctor --json --unit 1s --http-port {}",
        http_address.port()
    );
    let mut doctor = create_ctl_command(&args);
    add_server_flags(&mut doctor, &[node.address()]);
    doctor.env("RATELIMITLY_AUTH_KEY", &*key.reveal());

    wait_for("doctor to report overload", || {
        let report: Value = doctor.run().stdout().parse().unwrap();
        let findings = report["findings"].as_array().unwrap();
        let finding = findings
            .iter()
            .find(|finding| finding["cause"] == "overloaded")?;
        assert_eq!(finding["level"], "fault");
        Some(finding["text"].as_str().unwrap().to_owned())
    })
}

#[test]
fn doctor_names_the_tenant_that_is_being_shed() {
    let key = generate_key();
    let (node, http_address) = start_proxied_node(&key, |status, _| {
        assert_eq!(status["tenants"][0]["admit_fraction"], 1.0);
        assert!(status["queue_delay_us"].is_u64());
        status["tenants"][0]["admit_fraction"] = 0.25.into();
        status["queue_delay_us"] = 7500.into();
    });

    let text = wait_for_overload_finding(&key, &node, http_address);

    let expected = r#"queue delay is 7.5 ms; it admits 25% of the requests of tenant "test""#;
    assert!(text.ends_with(expected), "{text}");
}

#[test]
fn doctor_reports_datagrams_that_expire_during_its_check() {
    let key = generate_key();
    let (node, http_address) = start_proxied_node(&key, |status, index| {
        status["datagrams"]["expired"] = (1000 + 7 * index).into();
    });

    let text = wait_for_overload_finding(&key, &node, http_address);

    assert!(
        text.contains("0 datagrams were shed and 7 expired"),
        "{text}"
    );
}

/// Runs `doctor` on a socket that never replies, with the node's status after `modify_status`.
/// Asserts that it finds overload, and returns whether it also finds blocked UDP.
fn is_udp_reported_as_blocked(modify_status: fn(&mut Value, u64)) -> bool {
    let key = generate_key();
    let (_node, http_address) = start_proxied_node(&key, modify_status);
    let unread_socket = UdpSocket::bind((http_address.ip(), 0)).unwrap();
    let args = format!(
        "doctor --json --timeout 1s --http-port {}",
        http_address.port()
    );
    let mut doctor = create_ctl_command(&args);
    add_server_flags(&mut doctor, &[unread_socket.local_addr().unwrap()]);
    doctor.env("RATELIMITLY_AUTH_KEY", &*key.reveal());

    wait_for("doctor to report overload", || {
        let report: Value = doctor.run().stdout().parse().unwrap();
        let findings = report["findings"].as_array().unwrap();
        let has_cause = |cause: &str| findings.iter().any(|finding| finding["cause"] == cause);
        (has_cause("overloaded") && !has_cause("not_serving")).then(|| has_cause("udp_blocked"))
    })
}

#[test]
fn doctor_reports_blocked_udp_while_only_another_tenant_is_shed() {
    assert!(is_udp_reported_as_blocked(|status, index| {
        let mut other_tenant = status["tenants"][0].clone();
        other_tenant["name"] = "other".into();
        other_tenant["key_ids"] = ["1"].into();
        other_tenant["admit_fraction"] = 0.25.into();
        status["tenants"].as_array_mut().unwrap().push(other_tenant);
        status["datagrams"]["shed"] = (1000 * index).into();
    }));
}

#[test]
fn doctor_attributes_a_timeout_to_shedding_of_its_tenant_or_to_expiry() {
    assert!(!is_udp_reported_as_blocked(|status, _| {
        status["tenants"][0]["admit_fraction"] = 0.25.into();
    }));
    assert!(!is_udp_reported_as_blocked(|status, index| {
        status["datagrams"]["expired"] = index.into();
    }));
}

/// Runs `status` on a node's status after `modify_status`, and returns the rate of drops.
fn measure_drop_rate(modify_status: fn(&mut Value, u64)) -> f64 {
    let (_node, http_address) = start_proxied_node(&generate_key(), modify_status);
    let mut command = create_ctl_command(&format!("status {http_address} --json --interval 50ms"));

    wait_for("a drop rate", || {
        let report: Value = command.run().stdout().parse().ok()?;
        report["nodes"][0]["per_second"]["dropped"].as_f64()
    })
}

#[test]
fn status_scales_kernel_drops_by_the_datagrams_in_a_packet() {
    // In each millisecond, one packet of 16 datagrams is received and two packets are dropped.
    let drop_rate = measure_drop_rate(|status, _| {
        let uptime_ms = status["uptime_ms"].as_u64().unwrap();
        status["received_packets"] = uptime_ms.into();
        status["datagrams"]["granted"] = (16 * uptime_ms).into();
        status["kernel_drops"] = (2 * uptime_ms).into();
    });

    assert_eq!(drop_rate, 32_000.0);
}

#[test]
fn status_counts_shed_and_expired_datagrams_as_dropped() {
    // One datagram is shed and two expire in each millisecond.
    let drop_rate = measure_drop_rate(|status, _| {
        let uptime_ms = status["uptime_ms"].as_u64().unwrap();
        status["datagrams"]["shed"] = uptime_ms.into();
        status["datagrams"]["expired"] = (2 * uptime_ms).into();
    });

    assert_eq!(drop_rate, 3000.0);
}
