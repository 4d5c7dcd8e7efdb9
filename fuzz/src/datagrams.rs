//! Fuzzes a node with raw and sealed datagrams, delays and wall clock steps.

use r_wire::top::{Names, Query, Subject, Table};
use r_wire::{Amendment, Credential, Dialect, Header};

use crate::messages::{RESOURCES, TestKey, build_request_id, encode_plain_request, seal_datagram};
use crate::node::{Node, NodeStep, START_UNIX_MS, generate_sample_steps};
use crate::script::{decode_steps, encode_steps, without_payload};

/// The dedup cache stores expiry times modulo 1.2 hours. After hours without a sweep, an expired
/// entry can therefore appear live for up to half of that period.
const HALF_EXPIRY_PERIOD_MS: u64 = 2_147_500;

/// A memory limit whose share for heavy hitters has space for rows and names.
const LARGE_MEMORY_BYTES: u64 = 4 << 20;

/// Checks every reply. Then checks that quotas hold, that the control tenant is unaffected, that
/// the state can be saved, and that all of it expires.
pub fn run_input(input: &[u8]) -> usize {
    run_steps(Node::new(1), input) + run_steps(Node::with_limit(1, true, LARGE_MEMORY_BYTES), input)
}

fn run_steps(mut node: Node, input: &[u8]) -> usize {
    node.check_control_tenant();
    let accepted_count = decode_steps(input)
        .map(|(step, payload)| node.run_step(step, payload))
        .sum();

    for tenant in node.engine.collect_stats().tenants {
        for (quota, used, limit) in tenant.quota_usage() {
            // A reset that frees tokens always succeeds, and creates a record even over the quota.
            assert!(
                used <= limit.into() || quota == "records",
                "{used} {quota} exceed the quota of {limit}"
            );
        }
    }
    node.check_control_tenant();
    node.check_snapshot();

    node.advance_time(2 * Dialect::T.max_window_ms());
    node.advance_time(HALF_EXPIRY_PERIOD_MS);
    let stats = node.engine.collect_stats();
    assert_eq!((stats.memory_bytes, stats.dedup_entries), (0, 0));
    assert_eq!(node.engine.top_memory_bytes(), 0);
    for tenant in stats.tenants {
        assert_eq!((tenant.buckets, tenant.records, tenant.trackers), (0, 0, 0));
    }
    accepted_count
}

/// Returns three seeds for each key: every message type followed by names, queries and
/// duplicates, bursts of requests to the same buckets, and a raw datagram.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for key in TestKey::ALL {
        let duplicates = [
            NodeStep::SendDuplicate(0),
            NodeStep::AdvanceTime { ms: 100 },
            NodeStep::SendDuplicate(0),
            NodeStep::StepWallClock { ms: -3000 },
            NodeStep::AdvanceTime { ms: 9000 },
            NodeStep::SendDuplicate(0),
        ];
        let steps = generate_sample_steps(key, 0)
            .chain(generate_top_steps(key))
            .chain(duplicates.map(without_payload));
        seeds.push(encode_steps(steps));

        let pdu = encode_plain_request(key.dialect(), &RESOURCES[1..]);
        let bursts = [0, 20, 40, 60].map(|first_id| {
            let burst = NodeStep::SendSealed {
                key,
                first_id,
                count: 20,
                skew_ms: 0,
            };
            [
                (burst, pdu.clone()),
                without_payload(NodeStep::AdvanceTime { ms: 200 }),
            ]
        });
        seeds.push(encode_steps(bursts.concat()));

        let api_key = key.to_api_key();
        let header = Header {
            sender: api_key.id().0,
            request_id: build_request_id(0),
            timestamp_ms: START_UNIX_MS,
            keep_port: false,
        };
        let datagram = seal_datagram(&Credential::new(&api_key), &header, &pdu);
        seeds.push(encode_steps([(NodeStep::SendRaw, datagram)]));
    }
    seeds
}

/// Names the sample buckets, and reads each table.
fn generate_top_steps(key: TestKey) -> impl Iterator<Item = (NodeStep, Vec<u8>)> {
    let names = RESOURCES.map(|resource| (Subject::Bucket(resource.id), "name"));
    let mut pdus = vec![Vec::new()];
    Names::encode(&names, Query::MIN_BYTES, &mut pdus[0]);
    for table in (0..).map_while(Table::from_repr) {
        let query = Query {
            table,
            start_id: [0; 16],
        };
        query.encode(
            Query::MIN_BYTES + Amendment::UNIT_BYTES,
            pdus.push_mut(Vec::new()),
        );
    }
    pdus.into_iter()
        .map(move |pdu| (NodeStep::for_one_datagram(key, 0), pdu))
}
