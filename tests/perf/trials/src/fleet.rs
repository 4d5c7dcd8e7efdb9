//! Starting a fleet on loopback, filling it with buckets, and timing its snapshots and transfers.

use std::ops::Range;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use r_harness::{Batching, Fleet, HOUR, LoadGenerator, Node, WAIT_TIMEOUT, generate_key};

use crate::requests::encode_fill_requests;

/// The measurements of an empty node that joined a fleet.
pub struct Join {
    /// From the start of the node's process until it served.
    pub period: Range<Instant>,
    /// The node's live buckets when it served.
    pub bucket_count: u64,
}

/// Starts `node_count` peers, each with an HTTP listener for its metrics.
pub fn start_fleet(node_count: usize) -> Fleet {
    Fleet::start_with(&generate_key(), node_count, |builder, addresses| {
        builder.peers(addresses).flag("--http", 0)
    })
}

/// Creates `bucket_count` buckets on every node, each with one token used for an hour.
pub fn fill_fleet(fleet: &Fleet, bucket_count: u64) {
    let mut generator = LoadGenerator::new(&fleet.key, &fleet.addresses(), Batching::MODERATE);
    let replies = generator.send_all(encode_fill_requests(bucket_count, HOUR, false));
    assert_eq!(replies.refused, 0, "requests were refused during the fill");
}

/// Returns the number of live buckets of the harness's default tenant.
pub fn get_bucket_count(node: &Node) -> u64 {
    get_quota_usage(node, "test", "buckets")
}

pub fn get_quota_usage(node: &Node, tenant: &str, quota: &str) -> u64 {
    let series = format!(r#"r_server_quota_used{{tenant="{tenant}",quota="{quota}"}}"#);
    node.get_metric(&series) as u64
}

/// Returns the periods in which `node` writes its next `count` snapshots, which are those in which
/// the temporary file exists. The node needs enough traffic to make its log outgrow its limit.
pub fn time_snapshots(node: &Node, count: usize) -> Vec<Range<Instant>> {
    let temporary_file = node.path("state/snapshot.new");
    wait_for_existence(&temporary_file, false);
    (0..count)
        .map(|_| {
            let started_at = wait_for_existence(&temporary_file, true);
            started_at..wait_for_existence(&temporary_file, false)
        })
        .collect()
}

/// Waits until `path.exists()` equals `expected`, and returns that time. It polls every
/// millisecond, because the harness's interval is too coarse to time a snapshot.
fn wait_for_existence(path: &Path, expected: bool) -> Instant {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while path.exists() != expected {
        assert!(
            Instant::now() < deadline,
            "no snapshot started or completed in {WAIT_TIMEOUT:?}"
        );
        sleep(Duration::from_millis(1));
    }
    Instant::now()
}

/// Starts an empty node as a peer of `fleet`, waits until it serves, and kills it.
pub fn time_join(fleet: &Fleet) -> Join {
    let builder = Node::builder(&fleet.key)
        .peers(&fleet.addresses())
        .flag("--http", 0);

    let started_at = Instant::now();
    let joining_node = builder.start();
    Join {
        period: started_at..Instant::now(),
        bucket_count: get_bucket_count(&joining_node),
    }
}
