//! Random sequences of operations on three buckets and one tracker, for the property tests.

use proptest::prelude::*;
use proptest::sample::Index;
use r_wire::{RequestId, Resource, Tracker};

use crate::harness::*;

const BUCKET_COUNT: usize = 3;
/// A refund refers to one of this many most recent requests.
const REFUNDABLE_REQUEST_COUNT: usize = 6;

/// A generated operation. Amounts are relative to a bucket's limit or window, so that they are
/// meaningful for any scenario. A `cost_32nds` is in 32nds of the limit.
#[derive(Clone, Debug)]
enum Step {
    Advance {
        bucket_index: usize,
        window_256ths: u64,
        jitter_us: i64,
    },
    Request {
        /// The `bucket_index` and the `cost_32nds` of each resource block.
        blocks: Vec<(usize, u32)>,
        guard_threshold_ms: Option<u32>,
        refundable: bool,
    },
    Report {
        observed_ms: u32,
    },
    Refund {
        request_index: Index,
        cost_32nds: u32,
    },
    Reset {
        bucket_index: usize,
    },
}

/// A [`Step`] with concrete amounts and IDs, so that several nodes can execute the same one.
pub enum Command {
    Advance {
        duration_us: u64,
    },
    Request(TestRequest),
    Report {
        tracker: Tracker,
        observed_ms: u32,
    },
    Refund {
        grant_id: RequestId,
        resource: Resource,
        tokens: u32,
    },
    Reset(Resource),
}

#[derive(Debug, PartialEq)]
pub enum CommandOutput {
    None,
    Reply(TestReply),
    FreedTokens(u32),
}

impl Command {
    pub fn execute_on(&self, node: &mut TestNode) -> CommandOutput {
        match *self {
            Self::Advance { duration_us } => {
                node.advance_us(duration_us);
                CommandOutput::None
            }
            Self::Request(ref request) => CommandOutput::Reply(node.send_request(request)),
            Self::Report {
                tracker,
                observed_ms,
            } => {
                node.send_report(tracker, observed_ms);
                CommandOutput::None
            }
            Self::Refund {
                grant_id,
                resource,
                tokens,
            } => CommandOutput::FreedTokens(node.send_refund(grant_id, resource, tokens)),
            Self::Reset(resource) => CommandOutput::FreedTokens(node.send_reset(resource)),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub resources: Vec<Resource>,
    pub tracker: Tracker,
    steps: Vec<Step>,
}

impl Scenario {
    /// Converts the steps to commands, with new request IDs.
    pub fn to_commands(&self) -> Vec<Command> {
        // The ID and first resource of each request. The initial ID belongs to no request.
        let mut requests = vec![(next_request_id(), self.resources[0])];
        self.steps
            .iter()
            .map(|step| self.resolve_step(step, &mut requests))
            .collect()
    }

    /// Executes the scenario on a new node, and returns that node.
    pub fn run_on_new_node(&self) -> TestNode {
        let mut node = TestNode::new();
        for command in self.to_commands() {
            command.execute_on(&mut node);
        }
        node
    }

    /// Reads each bucket's used tokens and last expiry time, and the tracker's latency.
    pub fn read_state(&self, node: &mut TestNode) -> TestReply {
        let resources: Vec<_> = self
            .resources
            .iter()
            .map(|&resource| with_tokens(0, resource))
            .collect();
        let guard = make_guard(self.tracker, 1);
        node.send_request(&TestRequest::with_guard(guard, &resources))
    }

    fn resolve_step(&self, step: &Step, requests: &mut Vec<(RequestId, Resource)>) -> Command {
        match *step {
            Step::Advance {
                bucket_index,
                window_256ths,
                jitter_us,
            } => {
                let window_us = u64::from(self.resources[bucket_index].window) * 1000;
                let duration_us =
                    (window_us * window_256ths / 256).saturating_add_signed(jitter_us);
                Command::Advance { duration_us }
            }
            Step::Request {
                ref blocks,
                guard_threshold_ms,
                refundable,
            } => {
                let mut request = TestRequest::new(&[]);
                request.refundable = refundable;
                if let Some(threshold_ms) = guard_threshold_ms {
                    request.guards.push(make_guard(self.tracker, threshold_ms));
                }
                for &(bucket_index, cost_32nds) in blocks {
                    let resource = self.resources[bucket_index];
                    let tokens = scale_cost(resource, cost_32nds).min(65_535) as u16;
                    request.resources.push(with_tokens(tokens, resource));
                }

                requests.push((request.id, request.resources[0]));
                Command::Request(request)
            }
            Step::Report { observed_ms } => Command::Report {
                tracker: self.tracker,
                observed_ms,
            },
            Step::Refund {
                request_index,
                cost_32nds,
            } => {
                let first_recent = requests.len().saturating_sub(REFUNDABLE_REQUEST_COUNT);
                let &(grant_id, resource) = request_index.get(&requests[first_recent..]);
                Command::Refund {
                    grant_id,
                    resource,
                    tokens: scale_cost(resource, cost_32nds),
                }
            }
            Step::Reset { bucket_index } => Command::Reset(self.resources[bucket_index]),
        }
    }
}

/// Converts a relative cost to tokens. The limit is capped so that most costs fit in one block.
fn scale_cost(resource: Resource, cost_32nds: u32) -> u32 {
    (resource.limit.min(60_000) * cost_32nds).div_ceil(32)
}

fn arbitrary_step() -> impl Strategy<Value = Step> {
    let window_256ths = prop_oneof![0..8_u64, 0..64_u64, Just(128), 250..262_u64];
    let advance = (0..BUCKET_COUNT, window_256ths, -1..=1_i64).prop_map(
        |(bucket_index, window_256ths, jitter_us)| Step::Advance {
            bucket_index,
            window_256ths,
            jitter_us,
        },
    );

    let block = (0..BUCKET_COUNT, prop_oneof![0..4_u32, 0..36_u32]);
    let request = (
        prop::collection::vec(block, 1..4),
        prop::option::weighted(0.3, 0..50_u32),
        prop::bool::weighted(0.3),
    )
        .prop_map(|(blocks, guard_threshold_ms, refundable)| Step::Request {
            blocks,
            guard_threshold_ms,
            refundable,
        });

    let refund = (any::<Index>(), 0..40_u32).prop_map(|(request_index, cost_32nds)| Step::Refund {
        request_index,
        cost_32nds,
    });

    prop_oneof![
        8 => advance,
        20 => request,
        4 => (0..60_u32).prop_map(|observed_ms| Step::Report { observed_ms }),
        4 => refund,
        1 => (0..BUCKET_COUNT).prop_map(|bucket_index| Step::Reset { bucket_index }),
    ]
}

prop_compose! {
    /// Generates a scenario whose buckets have the IDs 1 to 3, and windows of 1 to 3 times a base
    /// length.
    pub fn arbitrary_scenario()(
        limits in prop::array::uniform3(prop_oneof![1..=64_u32, 60..300_u32, 300..=10_000_000_u32]),
        base_window_ms in prop_oneof![1..10_u32, 10..5000_u32, 5000..=u32::MAX / 16],
        max_samples in 0..6_u32,
        min_samples in 0..8_u32,
        steps in prop::collection::vec(arbitrary_step(), 1..150),
    ) -> Scenario {
        let resources = (1..)
            .zip(limits)
            .map(|(bucket_id, limit)| make_resource(bucket_id, limit, base_window_ms * bucket_id))
            .collect();
        let tracker = make_tracker(1, base_window_ms, max_samples, min_samples);
        Scenario { resources, tracker, steps }
    }
}
