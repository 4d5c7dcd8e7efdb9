//! Random budget operations, compared with a naive model across a peer, merges and restarts.

use proptest::prelude::*;
use r_wire::{AmendmentAction, BucketBlock, RequestId};

use crate::harness::*;

#[derive(Clone, Copy, Debug)]
enum Step {
    Charge(u64),
    Reserve(u64),
    /// The index of a grant that has not been amended, and an amount.
    Settle(usize, u64),
    Refund(usize, u64),
    Credit(u64),
    /// Lets the first or the second node forget its finished records.
    Forget(bool),
    Merge,
    Snapshot,
    Restart,
}

fn arbitrary_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        (1..100_u64).prop_map(Step::Charge),
        (0..100_u64).prop_map(Step::Reserve),
        (0..100_u64).prop_map(Step::Reserve),
        (0..8_usize, 0..200_u64).prop_map(|(index, tokens)| Step::Settle(index, tokens)),
        (0..8_usize, 0..150_u64).prop_map(|(index, tokens)| Step::Refund(index, tokens)),
        (1..100_u64).prop_map(Step::Credit),
        any::<bool>().prop_map(Step::Forget),
        Just(Step::Merge),
        Just(Step::Snapshot),
        Just(Step::Restart),
    ]
}

fn make_budget(tokens: u64) -> BucketBlock {
    make_block(1, 1 << 40, 30 * DAY_MS, tokens)
}

/// The tokens that no amendment will change, and the grants that have had none.
#[derive(Default)]
struct Model {
    final_tokens: u64,
    open_grants: Vec<(RequestId, u64)>,
}

impl Model {
    /// Applies a client's step, and returns its PDU unless it is skipped.
    fn apply_step(&mut self, step: Step, request_id: RequestId) -> Option<Vec<u8>> {
        Some(match step {
            Step::Charge(tokens) => {
                self.final_tokens += tokens;
                encode_checks(false, &[&[make_budget(tokens)]])
            }
            Step::Reserve(tokens) => {
                self.open_grants.push((request_id, tokens));
                encode_checks(true, &[&[make_budget(tokens)]])
            }
            Step::Settle(index, tokens) => {
                let (id, _) = self.take_grant(index)?;
                self.final_tokens += tokens;
                encode_amend(AmendmentAction::Settle(id), make_budget(tokens))
            }
            Step::Refund(index, tokens) => {
                let (id, granted_tokens) = self.take_grant(index)?;
                self.final_tokens += granted_tokens.saturating_sub(tokens);
                encode_amend(AmendmentAction::Refund(id), make_budget(tokens))
            }
            // With an open grant, the result depends on which tokens the credit takes.
            Step::Credit(tokens) if self.open_grants.is_empty() => {
                self.final_tokens = self.final_tokens.saturating_sub(tokens);
                encode_amend(AmendmentAction::Credit, make_budget(tokens))
            }
            _ => return None,
        })
    }

    fn take_grant(&mut self, index: usize) -> Option<(RequestId, u64)> {
        let index = index.checked_rem(self.open_grants.len())?;
        Some(self.open_grants.remove(index))
    }

    fn count_used_tokens(&self) -> u64 {
        self.final_tokens
            + self
                .open_grants
                .iter()
                .map(|(_, tokens)| tokens)
                .sum::<u64>()
    }
}

proptest! {
    #[test]
    fn both_nodes_match_the_model(steps in prop::collection::vec(arbitrary_step(), 0..40)) {
        let mut durable = DurableNode::new();
        let mut peer = durable.node.create_peer(987_654);
        let mut model = Model::default();
        let mut snapshot = Vec::new();

        for step in steps {
            let request_id = next_request_id();
            if let Some(pdu) = model.apply_step(step, request_id) {
                durable.node.send_batch(request_id, &pdu);
                peer.send_batch(request_id, &pdu);
            }

            let mut delay_ms = 1;
            match step {
                Step::Forget(is_first) => {
                    delay_ms = 6 * MINUTE_MS;
                    let node = if is_first { &durable.node } else { &peer };
                    let horizon = node.now().monotonic + u64::from(delay_ms) * 1000;
                    node.engine.set_repair_horizon(horizon);
                }
                Step::Merge => {
                    durable.node.import_from(&peer, TestNode::export_state);
                    peer.import_from(&durable.node, TestNode::export_state);
                }
                Step::Snapshot => snapshot = durable.node.export_snapshot(),
                Step::Restart => {
                    durable.commit_log();
                    durable = durable.restart(&snapshot);
                }
                _ => {}
            }
            durable.advance_ms(delay_ms);
            peer.advance_ms(delay_ms);

            prop_assert_eq!(durable.node.read_block(make_budget(0)), model.count_used_tokens());
            prop_assert_eq!(peer.read_block(make_budget(0)), model.count_used_tokens());
        }
    }
}
