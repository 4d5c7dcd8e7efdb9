//! `r-trials keys`: a node with many keys, each with its own tenant.

use std::fs;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use r_harness::{
    HOUR, Node, NodeBuilder, Probe, create_resource, generate_key, http_get,
    read_peak_resident_bytes, read_resident_bytes,
};
use r_wire::ApiKey;
use rustix::process::Signal;

use super::measurement::{Measurement, compare_sizes, measure_cpu_usage, measure_duration};
use crate::checks::{Check, Report};

/// The server's limit on the number of tenants.
const MAX_TENANTS: u64 = 1 << 16;
/// The time in which a node with too many tenants must exit.
const MAX_REJECTION_TIME: Duration = Duration::from_secs(2);

pub fn run(base_count: u64, report: &mut Report) {
    let sizes = [base_count, 10 * base_count];
    compare_sizes("keys", sizes, 10.0, report, measure_node);
    report.record(check_tenant_limit());
}

fn measure_node(key_count: u64, report: &mut Report) -> Vec<Measurement> {
    let mut keys = generate_keys(key_count);
    let builder = configure_node(&keys);
    let started_at = Instant::now();
    let mut node = builder.start();
    let start_time = Measurement::from_duration("start", started_at.elapsed());

    let grants_before = count_grants(&keys, node.address());
    keys.push(generate_key());
    fs::write(node.path("keys"), format_keys_file(&keys)).unwrap();
    let reload_time = measure_duration("reload", || {
        node.send_signal(Signal::HUP);
        node.wait_for_log("reloaded keys=");
    });
    let grants_after = count_grants(&keys, node.address());
    report.record(Check::new(
        grants_before == key_count && grants_after == 1,
        format!(
            "{grants_before} of {key_count} tenants were granted their one token, and \
             {grants_after} after a reload that added one tenant"
        ),
    ));

    let idle_cpu = measure_cpu_usage("idle CPU", &[node.id()]);
    let memory = Measurement::from_bytes("memory", read_resident_bytes(node.id()));
    let http_address = node.wait_for_http_address();
    let mut metrics_body = String::new();
    let scrape_time = measure_duration("scrape of /metrics", || {
        metrics_body = http_get(http_address, "/metrics").1;
    });
    vec![
        start_time,
        reload_time,
        scrape_time,
        Measurement::from_bytes("size of /metrics", metrics_body.len() as u64),
        idle_cpu,
        memory,
        Measurement::from_bytes("peak memory", read_peak_resident_bytes(node.id())),
    ]
}

/// Checks that a node with one tenant too many exits promptly, with the limit in its error message.
fn check_tenant_limit() -> Check {
    let builder = configure_node(&generate_keys(MAX_TENANTS + 1));
    let started_at = Instant::now();
    let mut node = builder.spawn();
    let exit_status = node.wait_for_exit();
    let elapsed = started_at.elapsed();

    let log = node.read_log();
    let last_line = log.lines().last().unwrap_or_default();
    Check::new(
        !exit_status.success()
            && elapsed < MAX_REJECTION_TIME
            && last_line.contains(&MAX_TENANTS.to_string()),
        format!("with one tenant too many, the node exits after {elapsed:.0?}: {last_line}"),
    )
}

/// Requests the only token of a bucket with each of `keys`, and returns the number of grants.
fn count_grants(keys: &[ApiKey], node_address: SocketAddr) -> u64 {
    let resource = create_resource("single-token", 1, HOUR);
    keys.iter()
        .map(|key| Probe::new(key, node_address).request_resources(&[resource]))
        .filter(|reply| reply.is_grant())
        .count() as u64
}

fn generate_keys(count: u64) -> Vec<ApiKey> {
    (0..count).map(|_| generate_key()).collect()
}

fn configure_node(keys: &[ApiKey]) -> NodeBuilder {
    Node::builder(&keys[0])
        .file("keys", format_keys_file(keys))
        .flag("--http", 0)
}

fn format_keys_file(keys: &[ApiKey]) -> String {
    keys.iter()
        .enumerate()
        .map(|(index, key)| format!("{} tenant-{index}\n", *key.reveal()))
        .collect()
}
