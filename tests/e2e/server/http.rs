//! The admin HTTP listener (`--http`): metrics, health checks and status.

use std::collections::HashSet;
use std::fs;
use std::net::TcpStream;
use std::process::Command;

use r_harness::{Fleet, HOUR, Node, Probe, create_resource, generate_key, http_get, wait_until};
use r_wire::{ApiKey, Quotas};
use serde_json::Value;

use crate::support::keys::generate_key_with_quotas;
use crate::support::log_messages;
use crate::support::probe::encode_labelled_request;

/// Labels that would corrupt the metrics format if unescaped, or collide under a lossy encoding.
const UNSAFE_LABELS: [&[u8]; 8] = [
    b"a\"} 1\nr_server_forged 1",
    b"\xff",
    b"\xfe",
    "\u{fffd}".as_bytes(),
    b"\\xff",
    b"a\0b",
    b"\x1b[2J",
    "caf\u{e9}".as_bytes(),
];

fn start_http_node(key: &ApiKey) -> Node {
    Node::builder(key).flag("--http", 0).start()
}

#[test]
fn decisions_and_drops_appear_in_metrics_and_status() {
    let key = generate_key();
    let node = start_http_node(&key);
    let http_address = node.wait_for_http_address();
    assert!(http_address.ip().is_loopback());

    let probe = Probe::new(&key, node.address());
    probe.send(b"garbage");
    for _ in 0..5 {
        probe.request_resources(&[create_resource("job", 3, HOUR)]);
    }

    let bucket_quota = key.quotas().buckets;
    let expected_metrics = [
        (
            r#"decisions_total{tenant="test",dialect="B",verdict="granted"}"#,
            3,
        ),
        (
            r#"decisions_total{tenant="test",dialect="B",verdict="over_limit"}"#,
            2,
        ),
        (r#"datagrams_total{outcome="malformed"}"#, 1),
        (r#"quota_used{tenant="test",quota="buckets"}"#, 1),
        (
            r#"quota_limit{tenant="test",quota="buckets"}"#,
            bucket_quota,
        ),
        (r#"state{state="serving"}"#, 1),
    ];
    for (series, expected_value) in expected_metrics {
        let value = node.get_metric(&format!("r_server_{series}"));
        assert_eq!(value, f64::from(expected_value), "{series}");
    }

    let status: Value = http_get(http_address, "/status").1.parse().unwrap();
    assert_eq!(status["server_id"], node.server_id().0);
    assert_eq!(status["tenants"][0]["refused"], 2);
    assert_eq!(http_get(http_address, "/other").0, 404);
}

#[test]
fn arbitrary_labels_produce_distinct_series_within_quota() {
    const LABEL_QUOTA: usize = 16;
    const NUMERIC_LABEL_COUNT: usize = 10_000;
    let key = generate_key_with_quotas(Quotas {
        labels: LABEL_QUOTA as u32,
        ..Quotas::default()
    });
    let node = start_http_node(&key);
    let probe = Probe::new(&key, node.address());
    let send_labelled_request = |label: &[u8]| {
        let pdu = encode_labelled_request(&key, create_resource("labelled", 1, HOUR), label);
        probe.exchange(&probe.seal(&probe.create_header(), &pdu));
    };

    for label in UNSAFE_LABELS {
        send_labelled_request(label);
    }
    for number in 0..NUMERIC_LABEL_COUNT {
        send_labelled_request(number.to_string().as_bytes());
    }

    let (_, body) = http_get(node.wait_for_http_address(), "/metrics");
    let label_series: Vec<_> = body
        .lines()
        .filter(|line| line.starts_with("r_server_label_"))
        .map(|line| line.rsplit_once(' ').unwrap().0)
        .collect();
    // Each label, and the overflow label, has one series for grants and one for refusals.
    assert_eq!(label_series.len(), 2 * (LABEL_QUOTA + 1));
    assert_eq!(
        label_series.iter().collect::<HashSet<_>>().len(),
        label_series.len()
    );
    assert!(!body.contains("\nr_server_forged") && body.contains("caf\u{e9}"));
    assert!(!body.contains(|character: char| character.is_control() && character != '\n'));

    let overflow_count =
        node.get_metric(r#"r_server_label_decisions_total{tenant="test",label="overflow""#);
    assert_eq!(
        overflow_count,
        (UNSAFE_LABELS.len() + NUMERIC_LABEL_COUNT - LABEL_QUOTA) as f64
    );
    let used_labels = node.get_metric(r#"r_server_quota_used{tenant="test",quota="labels"}"#);
    assert_eq!(used_labels, LABEL_QUOTA as f64);
}

#[test]
fn node_loading_snapshot_is_healthy_but_not_ready() {
    let mut node = start_http_node(&generate_key());
    node.terminate();
    // Opening a FIFO blocks until it has a writer, which simulates a very slow disk.
    let snapshot_path = node.path("state/snapshot");
    let _ = fs::remove_file(&snapshot_path);
    let mkfifo_status = Command::new("mkfifo").arg(&snapshot_path).status().unwrap();
    assert!(mkfifo_status.success());

    node.respawn();
    let http_address = node.wait_for_http_address();
    assert_eq!(http_get(http_address, "/healthz").0, 200);
    assert_eq!(http_get(http_address, "/readyz"), (503, "loading\n".into()));
    assert_eq!(node.get_metric(r#"r_server_state{state="loading"}"#), 1.0);

    fs::write(&snapshot_path, "").unwrap();
    wait_until("/readyz to return 200", || {
        http_get(http_address, "/readyz").0 == 200
    });
}

#[test]
fn stall_kernel_drops_and_repair_appear_in_metrics() {
    let mut fleet = Fleet::start_with(&generate_key(), 2, |builder, peers| {
        builder.peers(peers).flag("--http", 0)
    });
    let [stalled_node, peer] = fleet.nodes.as_mut_array().unwrap();

    stalled_node.suspend();
    // Overflows the socket's receive buffer.
    let probe = Probe::new(&fleet.key, stalled_node.address());
    for _ in 0..20_000 {
        probe.send(&[0; 1200]);
    }
    Probe::new(&fleet.key, peer.address()).request_resources(&[create_resource("job", 3, HOUR)]);
    wait_until("the peer to detect the stall", || {
        peer.get_metric(r#"r_server_peers{state="unreachable"}"#) == 1.0
    });
    stalled_node.resume();

    wait_until("the repair", || {
        stalled_node.get_metric("r_server_repaired_") > 0.0
    });
    assert!(stalled_node.get_metric("r_server_stalls_total") >= 1.0);
    assert!(stalled_node.get_metric("r_server_kernel_drops_total") > 0.0);
    stalled_node.wait_for_log(log_messages::NOT_SERVING);
}

#[test]
fn idle_connections_do_not_block_health_check() {
    let node = Node::builder(&generate_key())
        .file("node.toml", "http = 0")
        .flag("--config", "node.toml")
        .start();
    let http_address = node.wait_for_http_address();

    let _idle_streams: Vec<_> = (0..100)
        .map(|_| TcpStream::connect(http_address).unwrap())
        .collect();

    assert_eq!(http_get(http_address, "/healthz").0, 200);
    let evicted_series = r#"r_server_closed_connections_total{service="http",cause="evicted"}"#;
    assert!(node.get_metric(evicted_series) > 0.0);
}
