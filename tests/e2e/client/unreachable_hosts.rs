//! Servers on the client's own link whose hosts are powered off, so that ARP gets no response.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fs, thread};

use r_client::{Bucket, Tracker};
use r_harness::{Network, create_relaxed_policy, generate_key};

/// Three times the number of datagrams that fill the largest send buffer, 8 MiB.
const MAX_REPORT_COUNT: u32 = 30_000;

/// Datagrams that wait for ARP resolution count against their socket's send buffer. Three
/// unreachable hosts fill a buffer of 416 KiB, the most that a `net.core.wmem_max` of 208 KiB
/// allows.
#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn datagrams_queued_for_unreachable_hosts_do_not_block_reachable_host() {
    let network = Network::start(&generate_key(), 1, 1);
    let port = network.nodes[0].address().port();
    // On the test network's subnet, where no host has these addresses.
    let unreachable_servers =
        [201, 202, 203].map(|host| SocketAddr::from(([10, 77, 0, host], port)));
    let builder = network
        .client_builder()
        .servers(unreachable_servers)
        .policy(create_relaxed_policy());
    let client = network.client_hosts[0].run(|| {
        // With these settings the ARP queues fill a send buffer of any size, at any call rate.
        for (name, value) in [
            ("unres_qlen_bytes", "16777216"),
            ("retrans_time_ms", "60000"),
        ] {
            fs::write(format!("/proc/sys/net/ipv4/neigh/eth0/{name}"), value).unwrap();
        }
        builder.build_blocking().unwrap()
    });

    // Requests would miss their rounds, and the client would replace the sockets, possibly before
    // they are full. Reports have no replies, so they replace none. The node does not receive them,
    // so that it has no backlog afterwards.
    let tracker = Tracker::new("database");
    network.server_hosts[0].drop_packets_from(&network.client_hosts[0]);
    let has_filled_send_buffer = (0..MAX_REPORT_COUNT).any(|_| {
        client.report(&tracker, Duration::from_millis(1)).unwrap();
        client.flush().unwrap();
        client.stats().send_errors > 0
    });
    assert!(has_filled_send_buffer);
    network.heal();

    let bucket = Bucket::per_hour("api", 10);
    let previous_error_count = client.stats().send_errors;
    assert_eq!(client.check(&bucket).unwrap().remaining(), 9);
    assert!(client.stats().send_errors > previous_error_count);

    // The queued datagrams must not block the reachable server after it was marked unresponsive.
    network.server_hosts[0].drop_packets_from(&network.client_hosts[0]);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| client.check(&bucket).unwrap_err());
        }
    });
    assert!(
        client
            .stats()
            .servers
            .iter()
            .all(|server| !server.is_responsive)
    );
    network.heal();
    assert_eq!(client.check(&bucket).unwrap().remaining(), 8);
}
