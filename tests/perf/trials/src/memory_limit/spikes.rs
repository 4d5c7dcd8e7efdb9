//! The load spikes of the noisy tenant. Each fills one kind of state.

use std::iter;
use std::thread::sleep;
use std::time::{Duration, Instant};

use r_harness::{Batching, LoadGenerator, Node, ReplyCounts, read_resident_bytes, wait_until};
use r_wire::{ApiKey, Dialect, Report, Sample, Tracker, TrackerId};

use crate::checks::Check;
use crate::fleet::get_quota_usage;
use crate::requests::{BUCKETS_PER_REQUEST, encode_fill_requests, encode_request};
use crate::statistics::bytes_to_mib;

pub const NOISY_TENANT: &str = "noisy";
const BATCHING: Batching = Batching::MODERATE;
const SPIKE_DURATION: Duration = Duration::from_secs(4);
/// Longer than [`SPIKE_DURATION`], so that all of a spike's state is live when it is checked.
const STATE_TTL: Duration = Duration::from_secs(5);
const SAMPLES_PER_REPORT: u64 = 34;
/// The server's limit on the labels of one tenant, whatever its quota.
const MAX_LABELS: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub enum Spike {
    Labels,
    /// Requests with no resources, which use memory only in the dedup cache.
    DedupEntries,
    Trackers,
    Reservations,
    Buckets,
}

impl Spike {
    pub const ALL: [Self; 5] = [
        Self::Labels,
        Self::DedupEntries,
        Self::Trackers,
        Self::Reservations,
        Self::Buckets,
    ];

    /// Sends the spike with the noisy tenant's `key`. Checks that the tenant reached its limit, and
    /// that the node evicted no bucket that it had granted.
    pub fn run(self, key: &ApiKey, node: &Node) -> Check {
        let mut generator = LoadGenerator::new(key, &[node.address()], BATCHING);
        let started_at = Instant::now();
        let pdus = self
            .generate_pdus()
            .take_while(|_| started_at.elapsed() < SPIKE_DURATION);
        let replies = generator.send_all(pdus);

        let (passed, details) = self.inspect_node(node, replies);
        let resident_mib = bytes_to_mib(read_resident_bytes(node.id()));
        Check::new(
            passed,
            format!("{self:?}: {details}; {resident_mib:.0} MiB resident"),
        )
    }

    /// Returns whether the node's state after the spike is as expected, and a description of it.
    fn inspect_node(self, node: &Node, replies: ReplyCounts) -> (bool, String) {
        let ReplyCounts {
            expected: request_count,
            granted,
            refused,
        } = replies;
        let used_mib = bytes_to_mib(get_tenant_metric(node, "r_server_tenant_memory_bytes"));

        match self {
            Self::Labels => {
                let label_count = get_quota_usage(node, NOISY_TENANT, "labels");
                (
                    request_count > label_count && label_count == MAX_LABELS,
                    format!("{label_count} stored of {request_count} sent"),
                )
            }
            Self::DedupEntries => {
                let entry_count = node.get_metric("r_server_remembered_requests") as u64;
                let dropped_count = request_count - granted;
                (
                    entry_count < granted,
                    format!("{entry_count} for {granted} grants, {dropped_count} requests dropped"),
                )
            }
            Self::Trackers => {
                let tracker_count = get_quota_usage(node, NOISY_TENANT, "trackers");
                let dropped_count = get_tenant_metric(node, "r_server_dropped_samples_total");
                (
                    dropped_count > 0,
                    format!(
                        "{tracker_count} in {used_mib:.0} MiB, {dropped_count} samples dropped"
                    ),
                )
            }
            Self::Reservations | Self::Buckets => {
                // Excludes the bucket that was exhausted before the spikes.
                let live_count = get_quota_usage(node, NOISY_TENANT, "buckets") - 1;
                let created_count = granted * BUCKETS_PER_REQUEST;
                (
                    refused > 0 && live_count == created_count,
                    format!(
                        "{live_count} buckets live of {created_count} granted, in {used_mib:.0} \
                         MiB, {refused} requests refused"
                    ),
                )
            }
        }
    }

    /// Returns an unbounded sequence of PDUs.
    fn generate_pdus(self) -> Box<dyn Iterator<Item = Vec<u8>>> {
        match self {
            Self::Labels => Box::new((0..).map(encode_labelled_request)),
            Self::DedupEntries => Box::new(iter::repeat(encode_request(&[], None, false))),
            Self::Trackers => Box::new((0..).map(encode_tracker_pdu)),
            Self::Reservations => Box::new(encode_fill_requests(u64::MAX, STATE_TTL, true)),
            Self::Buckets => Box::new(encode_fill_requests(u64::MAX, STATE_TTL, false)),
        }
    }
}

/// Waits until the last spike's buckets and trackers have expired, which frees the noisy tenant's
/// memory for the next. Its labels and its one exhausted bucket remain.
pub fn wait_for_expiry(node: &Node) {
    wait_until("the spike's state to expire", || {
        sleep(Duration::from_millis(250));
        let bucket_count = get_quota_usage(node, NOISY_TENANT, "buckets");
        let tracker_count = get_quota_usage(node, NOISY_TENANT, "trackers");
        bucket_count + tracker_count <= 1
    });
}

fn get_tenant_metric(node: &Node, name: &str) -> u64 {
    node.get_metric(&format!(r#"{name}{{tenant="{NOISY_TENANT}"}}"#)) as u64
}

/// Returns a request with a distinct label of the maximum length.
fn encode_labelled_request(index: u64) -> Vec<u8> {
    encode_request(&[], Some(format!("{index:0255}").as_bytes()), false)
}

/// Returns a report with samples for new trackers. Reports get no reply, so the last PDU of each
/// batch is a request instead, whose reply paces the load.
fn encode_tracker_pdu(pdu_index: u64) -> Vec<u8> {
    if (pdu_index + 1).is_multiple_of(BATCHING.batch_size as u64) {
        return encode_request(&[], None, false);
    }

    let first_id = pdu_index * SAMPLES_PER_REPORT;
    let samples: Vec<_> = (first_id..first_id + SAMPLES_PER_REPORT)
        .map(|id| Sample {
            tracker: Tracker {
                id: TrackerId(u128::from(id).to_le_bytes()),
                ttl_ms: STATE_TTL.as_millis() as u32,
                max_samples: 32,
                buffer_size: 0,
                min_samples: 1,
            },
            observed_ms: 1,
        })
        .collect();
    let mut pdu = Vec::new();
    Report::encode(Dialect::B, &samples, &mut pdu);
    pdu
}
