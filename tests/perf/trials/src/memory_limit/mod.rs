//! `r-trials ceiling`: on a node in a memory-limited cgroup, a noisy tenant uses all the memory
//! that it can, while a normal tenant makes calls.

mod spikes;

use std::thread::sleep;
use std::time::Duration;

use r_client::{Bucket, Client, Request, Tracker};
use r_harness::{
    ClientLoad, HOUR, Node, Outcome, Probe, create_resource, generate_key,
    read_peak_resident_bytes, read_resident_bytes,
};
use r_wire::{ApiKey, AuthMethod, KeyFormat, Quotas};

use crate::cgroup::Cgroup;
use crate::checks::{Check, Report, check_all_granted};
use crate::fleet::get_quota_usage;
use crate::statistics::bytes_to_mib;
use spikes::{NOISY_TENANT, Spike, wait_for_expiry};

const NORMAL_TENANT: &str = "normal";
const CGROUP_LIMIT_BYTES: u64 = 256 << 20;
/// The node's default memory limit is half of the cgroup's.
const NODE_LIMIT_BYTES: u64 = CGROUP_LIMIT_BYTES / 2;
/// Half of the node's memory limit is for the tenants' state.
const TENANT_LIMIT_BYTES: u64 = NODE_LIMIT_BYTES / 2;
const CALLS_PER_SECOND: u32 = 1000;
/// The number of distinct labels that the normal tenant uses.
const LABEL_COUNT: u64 = 20;
/// The allowed growth of the resident set after the spikes, for labels and touched buffers.
const MAX_RETAINED_BYTES: u64 = 16 << 20;
/// The dedup cache empties after 7 s, and the node returns freed memory to the system every 5 s.
const RECOVERY_TIME: Duration = Duration::from_secs(12);

pub fn run(report: &mut Report) {
    let noisy_key = generate_noisy_key();
    let normal_key = generate_key();
    let cgroup = Cgroup::with_memory_limit("r-trials", CGROUP_LIMIT_BYTES);
    let keys_file = format!(
        "{} {NOISY_TENANT}\n{} {NORMAL_TENANT}\n",
        *noisy_key.reveal(),
        *normal_key.reveal()
    );
    let node = cgroup
        .attach_node(Node::builder(&normal_key))
        .file("keys", keys_file)
        .flag("--http", 0)
        .start();
    report.record(check_default_limit(&node));

    // Each tenant exhausts a bucket, which no spike may evict.
    let probes = [&noisy_key, &normal_key].map(|key| Probe::new(key, node.address()));
    let exhausted_resource = create_resource("exhausted", 5, HOUR);
    for probe in &probes {
        assert!(probe.request_resources(&[exhausted_resource; 5]).is_grant());
    }

    let load = start_normal_load(&normal_key, &node);
    sleep(Duration::from_secs(2));
    report.record(check_all_granted(
        "the normal tenant alone",
        &load.take_calls(),
    ));
    let resident_bytes_before = read_resident_bytes(node.id());

    for spike in Spike::ALL {
        report.record(spike.run(&noisy_key, &node));
        let used_tokens = probes
            .each_ref()
            .map(|probe| probe.get_used_tokens(exhausted_resource));
        report.record(Check::new(
            used_tokens == [5, 5],
            format!("  the two tenants' exhausted buckets have {used_tokens:?} of 5 tokens used"),
        ));
        wait_for_expiry(&node);
        report.record(check_all_granted("  the normal tenant", &load.take_calls()));
    }

    report.record(check_normal_tenant_state(&node));
    report.record(check_peak_memory(&node));
    sleep(RECOVERY_TIME);
    report.record(check_memory_released(&node, resident_bytes_before));
}

/// Generates a key whose tracker and label quotas are too large to limit its memory use.
fn generate_noisy_key() -> ApiKey {
    let quotas = Quotas {
        trackers: 1 << 24,
        labels: 1 << 31,
        ..Quotas::default()
    };
    ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, quotas).unwrap()
}

/// Starts a load in which each call needs memory for a bucket, a tracker and a reservation.
fn start_normal_load(key: &ApiKey, node: &Node) -> ClientLoad {
    const TTL: Duration = Duration::from_secs(1);

    let builder = Client::builder(key.clone()).servers([node.address()]);
    ClientLoad::start_with(CALLS_PER_SECOND, async move || {
        let client = builder.build().unwrap();
        async move || {
            let id = rand::random::<u64>();
            let tracker = Tracker::new(id.to_le_bytes()).ttl(TTL);
            client.report(&tracker, Duration::from_millis(1)).unwrap();

            let request = Request::new()
                .bucket(Bucket::new(id.to_le_bytes(), 1, TTL))
                .label(format!("route {}", id % LABEL_COUNT))
                .refundable();
            let result = client.check(request).await;
            Outcome::from_result(result.map(|decision| decision.is_granted()))
        }
    })
}

fn check_default_limit(node: &Node) -> Check {
    let limit_bytes = node.get_metric("r_server_max_memory_bytes") as u64;
    Check::new(
        limit_bytes == TENANT_LIMIT_BYTES,
        format!(
            "in a cgroup of {} MiB, tenants get {} MiB by default",
            bytes_to_mib(CGROUP_LIMIT_BYTES),
            bytes_to_mib(limit_bytes)
        ),
    )
}

fn check_normal_tenant_state(node: &Node) -> Check {
    let series = format!(r#"r_server_dropped_samples_total{{tenant="{NORMAL_TENANT}"}}"#);
    let dropped_samples = node.get_metric(&series) as u64;
    let label_count = get_quota_usage(node, NORMAL_TENANT, "labels");
    Check::new(
        dropped_samples == 0 && label_count == LABEL_COUNT,
        format!(
            "the normal tenant lost {dropped_samples} samples, and has {label_count} of its \
             {LABEL_COUNT} labels"
        ),
    )
}

fn check_peak_memory(node: &Node) -> Check {
    let peak_bytes = read_peak_resident_bytes(node.id());
    Check::new(
        peak_bytes <= NODE_LIMIT_BYTES,
        format!(
            "the peak resident set was {:.0} MiB, with a memory limit of {} MiB",
            bytes_to_mib(peak_bytes),
            bytes_to_mib(NODE_LIMIT_BYTES)
        ),
    )
}

/// Reservations that were never settled stay for an hour, so their memory is still in use.
fn check_memory_released(node: &Node, resident_bytes_before: u64) -> Check {
    let resident_bytes = read_resident_bytes(node.id());
    let state_bytes: u64 = [NOISY_TENANT, NORMAL_TENANT]
        .map(|tenant| {
            node.get_metric(&format!(
                r#"r_server_tenant_memory_bytes{{tenant="{tenant}"}}"#
            )) as u64
        })
        .iter()
        .sum();
    Check::new(
        resident_bytes <= resident_bytes_before + state_bytes + MAX_RETAINED_BYTES,
        format!(
            "{:.0} MiB were resident {RECOVERY_TIME:?} after the spikes, with {:.0} MiB of \
             reservations, and {:.0} MiB before them",
            bytes_to_mib(resident_bytes),
            bytes_to_mib(state_bytes),
            bytes_to_mib(resident_bytes_before)
        ),
    )
}
