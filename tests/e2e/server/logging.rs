//! A node's log: with a full pipe as stderr, and for requests with stale timestamps.

use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use r_harness::{
    HOUR, Node, Probe, create_resource, find_free_address, generate_key, http_get, wait_until,
};

use crate::support::full_pipe::FullPipe;
use crate::support::log_messages::{SERVING, STALE_TIMESTAMPS};
use crate::support::probe::charge_resource;

#[test]
fn node_with_blocked_stderr_serves_through_a_stall_and_exits() {
    let key = generate_key();
    let addresses = [find_free_address(), find_free_address()];
    let http_address = find_free_address();
    let create_builder = |address| Node::builder(&key).listen(&[address]).peers(&addresses);
    let _peer = create_builder(addresses[0]).start();
    let pipe = FullPipe::new();
    let mut node = create_builder(addresses[1])
        .flag("--http", http_address)
        .launcher(pipe.create_launcher())
        .spawn();
    let wait_until_ready = || {
        wait_until("the node to be ready", || {
            TcpStream::connect(http_address).is_ok() && http_get(http_address, "/readyz").0 == 200
        });
    };
    let probe = Probe::new(&key, addresses[1]);
    let resource = create_resource("job", 5, HOUR);

    wait_until_ready();
    assert_eq!(charge_resource(&probe, resource), 1);

    node.suspend();
    thread::sleep(Duration::from_millis(600));
    node.resume();
    wait_until("the stall to be detected", || {
        let (_, metrics) = http_get(http_address, "/metrics");
        !metrics.contains("r_server_stalls_total 0\n")
    });

    wait_until_ready();
    assert_eq!(charge_resource(&probe, resource), 2);
    assert_eq!(http_get(http_address, "/healthz").0, 200);
    assert!(node.terminate().success());
}

#[test]
fn lines_queued_while_stderr_is_blocked_are_written_later() {
    let key = generate_key();
    let mut pipe = FullPipe::new();
    let node = Node::builder(&key).launcher(pipe.create_launcher()).spawn();

    let probe = Probe::new(&key, node.address());
    assert_eq!(charge_resource(&probe, create_resource("job", 5, HOUR)), 1);

    assert!(pipe.read_until(SERVING).contains("starting"));
}

#[test]
fn requests_with_stale_timestamps_are_logged_with_their_skew() {
    let key = generate_key();
    let mut node = Node::start(&key);
    let probe = Probe::new(&key, node.address());
    let pdu = probe.encode_request(&[create_resource("job", 5, HOUR)]);

    for _ in 0..50 {
        let mut header = probe.create_header();
        header.timestamp_ms -= 3_600_000;
        probe.send(&probe.seal(&header, &pdu));
    }

    let skew_ms: i64 = node.wait_for_log("last_skew_ms=").parse().unwrap();
    assert!((-3_660_000..=-3_599_000).contains(&skew_ms), "{skew_ms}");
    assert_eq!(node.read_log().matches(STALE_TIMESTAMPS).count(), 1);
}
