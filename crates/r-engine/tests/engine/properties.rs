//! Property tests that compare the engine with the reference models, and engines with each other.

use proptest::prelude::*;
use proptest::sample::Index;
use r_wire::{Reason, Resource};

use crate::harness::*;
use crate::model::{BucketModel, TrackerModel};
use crate::scenario::{Command, CommandOutput, arbitrary_scenario};

/// Asserts that the results in `reply` for the bucket of `model` are ones that the model allows,
/// and adds the request to the model if it was granted.
fn check_decision(request: &TestRequest, reply: &TestReply, model: &mut BucketModel, now_us: u64) {
    let Resource { id, limit, .. } = model.resource;
    let blocks = request
        .resources
        .iter()
        .zip(&reply.results)
        .filter(|(resource, _)| resource.id == id);
    let cost: u32 = blocks
        .clone()
        .map(|(resource, _)| u32::from(resource.tokens))
        .sum();

    for (_, result) in blocks {
        let used_before = result.used - if reply.is_grant { cost } else { 0 };
        let allowed = model.allowed_used_tokens(now_us);
        assert!(
            allowed.contains(&used_before),
            "{used_before} tokens were used; expected {allowed:?}"
        );

        let deficit = (used_before + cost).saturating_sub(limit);
        assert_eq!(u32::from(result.deficit), deficit.min(65_535));
        let expected_reason = match deficit {
            0 => None,
            _ if cost > limit => Some(Reason::NeverFits),
            _ => Some(Reason::OverLimit),
        };
        assert_eq!(result.details.unwrap().reason, expected_reason);
    }

    if reply.is_grant {
        model.add_grant(now_us, cost, request.refundable.then_some(request.id));
    }
    let exact_used = *model.allowed_used_tokens(now_us).start();
    assert!(
        exact_used <= limit,
        "{exact_used} tokens were granted with a limit of {limit}"
    );
}

fn find_model<'a>(models: &'a mut [BucketModel], resource: &Resource) -> &'a mut BucketModel {
    models
        .iter_mut()
        .find(|model| model.resource.id == resource.id)
        .unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn results_match_the_reference_models(scenario in arbitrary_scenario()) {
        let mut node = TestNode::new();
        let mut buckets: Vec<_> =
            scenario.resources.iter().copied().map(BucketModel::new).collect();
        let mut tracker = TrackerModel::new(scenario.tracker);

        for command in scenario.to_commands() {
            let now_us = node.uptime_us;
            match (&command, command.execute_on(&mut node)) {
                (Command::Request(request), CommandOutput::Reply(reply)) => {
                    for guard in &reply.guards {
                        prop_assert_eq!(guard.latency_ms, tracker.latency_ms(now_us));
                    }
                    for model in &mut buckets {
                        check_decision(request, &reply, model, now_us);
                    }
                }
                (Command::Report { observed_ms, .. }, _) => {
                    tracker.add_sample(now_us, *observed_ms);
                }
                (
                    Command::Refund { grant_id, resource, tokens },
                    CommandOutput::FreedTokens(freed),
                ) => {
                    let model = find_model(&mut buckets, resource);
                    prop_assert_eq!(freed, model.apply_refund(*grant_id, *tokens, now_us));
                }
                (Command::Reset(resource), CommandOutput::FreedTokens(freed)) => {
                    let model = find_model(&mut buckets, resource);
                    prop_assert!(model.allowed_used_tokens(now_us).contains(&freed));
                    model.apply_reset();
                }
                _ => {}
            }
        }

        node.advance_ms(u32::MAX);
        let stats = node.get_tenant_stats();
        prop_assert_eq!((stats.buckets, stats.records, stats.trackers), (0, 0, 0));
    }

    #[test]
    fn refusal_does_not_change_state(scenario in arbitrary_scenario()) {
        let mut node = TestNode::new();
        let mut node_without_refusals = TestNode::new();

        for command in scenario.to_commands() {
            let output = command.execute_on(&mut node);
            if !matches!(&output, CommandOutput::Reply(reply) if !reply.is_grant) {
                prop_assert_eq!(output, command.execute_on(&mut node_without_refusals));
            }
        }

        prop_assert_eq!(
            scenario.read_state(&mut node),
            scenario.read_state(&mut node_without_refusals)
        );
    }

    #[test]
    fn advertised_wait_is_sufficient_and_minimal(scenario in arbitrary_scenario()) {
        let mut node = TestNode::new();
        for command in scenario.to_commands() {
            let output = command.execute_on(&mut node);
            let (Command::Request(request), CommandOutput::Reply(reply)) = (&command, output) else {
                continue;
            };

            let all_details = reply.results.iter().map(|result| result.details.unwrap());
            let wait_ms = all_details.clone().map(|details| details.wait).max().unwrap();
            let reasons: Vec<_> = all_details.filter_map(|details| details.reason).collect();
            if !reasons.is_empty() && !reasons.contains(&Reason::NeverFits) {
                node.advance_ms(wait_ms - 1);
                prop_assert!(!node.try_acquire(&request.resources));
                node.advance_ms(1);
                prop_assert!(node.try_acquire(&request.resources));
            }
        }
    }

    #[test]
    fn restored_snapshot_makes_the_same_decisions(
        scenario in arbitrary_scenario(),
        snapshot_index in any::<Index>(),
    ) {
        let commands = scenario.to_commands();
        let (before, after) = commands.split_at(snapshot_index.index(commands.len()));
        let mut node = TestNode::new();
        for command in before {
            command.execute_on(&mut node);
        }

        let mut restored = node.restore_snapshot(node.uptime_us);
        for command in after {
            prop_assert_eq!(command.execute_on(&mut node), command.execute_on(&mut restored));
        }
    }

    #[test]
    fn repeated_bidirectional_merges_do_not_change_expiry_times(
        scenario in arbitrary_scenario(),
        uptime_us in 0..1_u64 << 40,
    ) {
        let mut original = scenario.run_on_new_node();
        let mut first = original.restore_snapshot(original.uptime_us);
        let mut second = original.restore_snapshot(uptime_us);
        // 20 steps of 17% of the shortest window cover the longest window.
        let step_us = u64::from(scenario.resources[0].window) * 170;

        for _ in 0..20 {
            first.import_from(&second, TestNode::export_state);
            second.import_from(&first, TestNode::export_state);

            let expected = scenario.read_state(&mut original);
            prop_assert_eq!(&scenario.read_state(&mut first), &expected);
            prop_assert_eq!(&scenario.read_state(&mut second), &expected);
            for node in [&mut original, &mut first, &mut second] {
                node.advance_us(step_us);
            }
        }
    }

    #[test]
    fn empty_peer_has_the_same_state_after_an_import(scenario in arbitrary_scenario()) {
        let mut node = scenario.run_on_new_node();
        let mut peer = node.create_peer(node.uptime_us);

        peer.import_from(&node, TestNode::export_state);

        prop_assert_eq!(scenario.read_state(&mut peer), scenario.read_state(&mut node));
    }
}
