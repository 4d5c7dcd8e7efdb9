//! Rounds, reply selection and retransmissions.
//!
//! An outcome is `(time in ms, deciding server)`, and a transmission is `(time in ms, server)`.

use std::time::Duration;

use r_client::delivery::Server;
use r_client::{NoDecision, Policy, Schedule, ServerId};
use r_wire::{Amendment, AmendmentAction, AmendmentItem, Credential, Message, Receipt, RequestId};

use crate::fixture::{BUCKET_ID, Fixture, build_servers, get_server_address};
use crate::support::{generate_default_key, seal_reply};

#[test]
fn reply_from_oldest_server_decides_immediately() {
    let mut fixture = Fixture::new();
    let id = fixture.send_request();

    fixture.deliver_grant(3, id);
    fixture.advance_ms(5);
    fixture.deliver_grant(1, id);
    fixture.deliver_grant(2, id);

    assert_eq!(fixture.outcomes, [(5, Ok(1))]);
    assert_eq!(fixture.dispatcher.poll_timeout(), None);
    assert_eq!(fixture.get_transmissions(id), [(0, 1), (0, 2), (0, 3)]);
}

#[test]
fn oldest_replying_server_decides_when_first_round_ends() {
    assert_eq!(Fixture::new().run_request(&[3, 2]), (20, 2));
    assert_eq!(Fixture::new().run_request(&[2, 3]), (20, 2));
}

#[test]
fn first_reply_decides_after_a_round_with_no_reply() {
    for reply_at_ms in [25, 45] {
        let mut fixture = Fixture::new();
        let id = fixture.send_request();

        fixture.advance_ms(reply_at_ms);
        fixture.deliver_grant(3, id);
        fixture.deliver_grant(1, id);

        assert_eq!(fixture.outcomes, [(reply_at_ms, Ok(3))]);
    }
}

#[test]
fn each_schedule_retransmits_on_time_and_times_out_at_its_horizon() {
    let linear = Schedule::Linear {
        first: 1,
        step: 2,
        cap: 4,
    };
    let exponential = Schedule::Exponential {
        first: 1,
        factor: 2,
        cap: 5,
    };

    for (schedule, replays, final_units, send_times_ms, horizon_ms) in [
        (Schedule::Fixed(1), 1, 1, &[0, 20][..], 60),
        (Schedule::Fixed(2), 0, 0, &[0], 40),
        (linear, 3, 2, &[0, 20, 80, 160], 280),
        (exponential, 4, 1, &[0, 20, 60, 140, 240], 360),
    ] {
        let mut fixture = Fixture::with_policy(Policy {
            schedule,
            replays,
            final_units,
            ..Policy::default()
        });
        let id = fixture.send_request();
        fixture.advance_ms(1000);

        let expected: Vec<_> = send_times_ms
            .iter()
            .flat_map(|&time_ms| [(time_ms, 1), (time_ms, 2), (time_ms, 3)])
            .collect();
        assert_eq!(fixture.get_transmissions(id), expected);
        assert_eq!(fixture.outcomes, [(horizon_ms, Err(NoDecision::Timeout))]);

        let stats = fixture.dispatcher.stats();
        assert_eq!(stats.requests, 1);
        assert_eq!(stats.replays, u64::from(replays));
        assert_eq!(stats.timeouts, 1);

        let pdu = Credential::new(&fixture.key)
            .open(&mut fixture.sent[0].bytes)
            .unwrap();
        let Ok(Message::Request(request)) = Message::decode(pdu) else {
            panic!("expected a request PDU");
        };
        assert_eq!(u64::from(request.dedup_ttl_ms), horizon_ms);
    }
}

#[test]
fn round_that_starts_late_has_its_full_duration() {
    let mut fixture = Fixture::new();
    let id = fixture.send_request();

    fixture.now = Duration::from_millis(500);
    fixture.advance_ms(39);
    fixture.deliver_grant(2, id);

    assert_eq!(fixture.outcomes, [(539, Ok(2))]);
}

#[test]
fn completion_is_sent_at_end_of_round_only_to_servers_that_have_not_replied() {
    for (completion_delivery, expected) in [(true, &[(20, 3)][..]), (false, &[])] {
        let mut fixture = Fixture::with_policy(Policy {
            completion_delivery,
            ..Policy::default()
        });
        let id = fixture.send_request();

        fixture.deliver_grant(1, id);
        fixture.advance_ms(10);
        fixture.deliver_grant(2, id);
        fixture.advance_ms(100);

        assert_eq!(&fixture.get_transmissions(id)[3..], expected);
    }
}

#[test]
fn completion_of_late_decision_is_sent_within_the_horizon() {
    for (reply_at_ms, completion_at_ms) in [(25, 40), (55, 55)] {
        let mut fixture = Fixture::new();
        let id = fixture.send_request();

        fixture.advance_ms(reply_at_ms);
        fixture.deliver_grant(2, id);
        fixture.advance_ms(100);

        let expected = [(completion_at_ms, 1), (completion_at_ms, 3)];
        assert_eq!(fixture.get_transmissions(id)[6..], expected);
    }
}

#[test]
fn flush_sends_each_completion_immediately_and_only_once() {
    let mut fixture = Fixture::new();
    let id = fixture.send_request();
    fixture.deliver_grant(1, id);

    fixture.dispatcher.flush_completions();
    fixture.collect_outputs();
    fixture.advance_ms(100);

    assert_eq!(fixture.get_transmissions(id)[3..], [(0, 2), (0, 3)]);
}

#[test]
fn amendment_is_sent_after_pending_completions_and_gets_its_own_completion() {
    let mut fixture = Fixture::new();
    let grant_id = fixture.send_request();
    fixture.deliver_grant(1, grant_id);
    fixture.deliver_grant(2, grant_id);
    fixture.sent.clear();

    let items = [AmendmentItem {
        id: BUCKET_ID,
        window_ms: 1000,
        tokens: 0,
    }];
    let mut reset_pdu = Vec::new();
    Amendment::encode(60, AmendmentAction::Reset, &items, &mut reset_pdu);
    let reset_id = fixture
        .dispatcher
        .submit_request(fixture.now, 0, &reset_pdu)
        .unwrap();
    fixture.collect_outputs();

    fixture.deliver_grant(1, reset_id);
    assert_eq!(
        fixture.outcomes.len(),
        1,
        "only a receipt may decide an amendment"
    );

    let mut receipt_pdu = Vec::new();
    Receipt::encode(&items, &mut receipt_pdu);
    let receipt = seal_reply(&fixture.key, 1, reset_id, true, &receipt_pdu);
    fixture.deliver_datagram(get_server_address(1), receipt);
    fixture.advance_ms(100);

    let ids_sent_to_server_3: Vec<RequestId> = fixture
        .sent
        .iter()
        .filter(|datagram| datagram.destination == get_server_address(3))
        .map(|datagram| datagram.request_id)
        .collect();
    assert_eq!(ids_sent_to_server_3, [grant_id, reset_id, reset_id]);
    assert_eq!(fixture.outcomes.len(), 2);
}

#[test]
fn server_that_missed_three_rounds_is_not_awaited_until_it_replies() {
    let mut fixture = Fixture::new();

    let results = [(); 4].map(|()| fixture.run_request(&[3, 2]));
    assert_eq!(results, [(20, 2), (20, 2), (20, 2), (0, 2)]);
    assert_eq!(fixture.run_request(&[2, 1]), (0, 2));
    assert_eq!(fixture.run_request(&[2, 1]), (0, 1));

    let servers = fixture.dispatcher.stats().servers;
    let counts: Vec<_> = servers
        .iter()
        .map(|server| (server.replies, server.decisions))
        .collect();
    assert_eq!(counts, [(2, 1), (6, 5), (4, 0)]);
}

#[test]
fn always_wait_for_oldest_awaits_an_unresponsive_server() {
    let mut fixture = Fixture::with_policy(Policy {
        always_wait_for_oldest: true,
        ..Policy::default()
    });

    let results = [(); 6].map(|()| fixture.run_request(&[2, 3]));
    assert_eq!(results, [(20, 2); 6]);
}

#[test]
fn lost_replies_are_not_misses_if_server_replied_to_a_later_request() {
    let mut fixture = Fixture::new();
    let ids = [(); 5].map(|()| fixture.send_request());

    for id in ids {
        fixture.deliver_grant(2, id);
    }
    fixture.deliver_grant(1, ids[4]);
    fixture.advance_ms(100);

    assert_eq!(fixture.run_request(&[2]), (20, 2));
}

#[test]
fn ids_of_servers_configured_by_address_are_learned_from_replies() {
    let [address_1, address_2] = [1, 2].map(get_server_address);
    let mut fixture = Fixture::with_servers(&[address_1.into(), address_2.into()]);

    let first_id = fixture.send_request();
    fixture.deliver_datagram(address_1, fixture.seal_grant(90, first_id, true));
    assert_eq!(
        fixture.outcomes,
        [],
        "the server with an unknown ID may be older"
    );
    fixture.deliver_datagram(address_2, fixture.seal_grant(80, first_id, true));

    let second_id = fixture.send_request();
    fixture.deliver_datagram(address_2, fixture.seal_grant(80, second_id, true));

    assert_eq!(fixture.outcomes, [(0, Ok(80)), (0, Ok(80))]);
    assert_eq!(fixture.get_transmissions(second_id), [(0, 2), (0, 1)]);
}

#[test]
fn request_uses_only_servers_that_were_known_when_it_was_sent() {
    let mut fixture = Fixture::with_servers(&build_servers(&[2, 3, 4]));
    let id = fixture.send_request();

    fixture.dispatcher.set_servers(&build_servers(&[1, 3, 4]));
    for server_id in [1, 2, 3] {
        fixture.deliver_grant(server_id, id);
    }
    fixture.advance_ms(100);

    assert_eq!(fixture.outcomes, [(0, Ok(3))]);
    assert_eq!(fixture.get_transmissions(id)[3..], [(20, 4)]);
}

#[test]
fn all_addresses_of_a_server_are_used_until_one_replies() {
    let mut fixture = Fixture::with_servers(&[Server {
        id: Some(ServerId(1)),
        addresses: vec![get_server_address(9), get_server_address(1)],
    }]);

    let first_id = fixture.send_request();
    fixture.deliver_grant(1, first_id);
    let second_id = fixture.send_request();
    fixture.advance_ms(20);

    assert_eq!(fixture.get_transmissions(first_id), [(0, 9), (0, 1)]);
    assert_eq!(
        fixture.get_transmissions(second_id),
        [(0, 1), (20, 9), (20, 1)]
    );
}

#[test]
fn source_port_changes_at_most_once_per_horizon() {
    let mut fixture = Fixture::new();

    for (keep_port, delay_ms, expected) in [
        (true, 0, false),
        (false, 0, true),
        (false, 59, false),
        (false, 1, true),
    ] {
        fixture.advance_ms(delay_ms);
        let id = fixture.send_request();
        fixture.deliver_datagram(get_server_address(1), fixture.seal_grant(1, id, keep_port));

        assert_eq!(
            fixture.dispatcher.poll_port_change(),
            expected,
            "at {:?}",
            fixture.now
        );
    }
}

#[test]
fn same_seed_produces_identical_datagrams() {
    let key = generate_default_key();
    let run_scenario = || {
        let servers = build_servers(&[1, 2]);
        let mut fixture = Fixture::from_parts(key.clone(), Policy::default(), &servers);
        let ids = [(); 50].map(|()| fixture.send_request());
        for id in ids.into_iter().step_by(3) {
            fixture.deliver_grant(2, id);
        }
        fixture.advance_ms(100);
        (fixture.sent, fixture.outcomes)
    };

    assert_eq!(run_scenario(), run_scenario());
}
