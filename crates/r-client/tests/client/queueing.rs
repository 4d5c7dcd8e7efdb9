//! Batching, queue limits, cancellation, and the detection of an unresponsive fleet.

use r_client::{NoDecision, Policy};
use r_wire::{Credential, Message, Sample, Tracker, TrackerId};

use crate::fixture::{Fixture, build_servers};

/// Creates a fixture that allows one request in flight, and `max_queued` in the send queue.
fn create_serial_fixture(max_queued: usize) -> Fixture {
    Fixture::with_policy(Policy {
        max_on_wire: 1,
        max_queued,
        ..Policy::default()
    })
}

#[test]
fn batch_is_sealed_once_and_grouped_by_server_oldest_first() {
    let mut fixture = Fixture::new();
    let [first, second] = [(); 2].map(|()| fixture.submit_request().unwrap());
    fixture.collect_outputs();

    let send_order: Vec<_> = fixture
        .sent
        .iter()
        .map(|datagram| (datagram.destination.port(), datagram.request_id))
        .collect();
    let expected = [1, 2, 3].map(|port| [(port, first), (port, second)]);
    assert_eq!(send_order, expected.concat());
    assert_eq!(fixture.sent[0].bytes, fixture.sent[4].bytes);
}

#[test]
fn queued_request_starts_its_first_round_when_it_is_sent() {
    let mut fixture = create_serial_fixture(2);
    let [first, second, third] = [(); 3].map(|()| fixture.send_request());
    assert_eq!(fixture.submit_request(), Err(NoDecision::Overloaded(2)));

    fixture.advance_ms(15);
    fixture.deliver_grant(1, first);
    fixture.advance_ms(19);

    assert_eq!(
        fixture.get_transmissions(second),
        [(15, 1), (15, 2), (15, 3)]
    );
    assert_eq!(fixture.get_transmissions(third), []);
}

#[test]
fn unresponsive_fleet_fails_the_whole_queue_after_one_horizon() {
    let mut fixture = Fixture::new();
    assert!((0..100_000).all(|_| fixture.submit_request().is_ok()));
    fixture.collect_outputs();
    fixture.advance_ms(60);

    assert_eq!(
        fixture.outcomes,
        vec![(60, Err(NoDecision::Timeout)); 100_000]
    );
    // `max_on_wire` requests, to three servers, in two rounds.
    assert_eq!(fixture.sent.len(), 256 * 3 * 2);
    assert_eq!(fixture.dispatcher.poll_timeout(), None);

    assert!(fixture.dispatcher.is_fleet_unresponsive());
    assert_eq!(fixture.run_request(&[3]), (0, 3));
    assert!(!fixture.dispatcher.is_fleet_unresponsive());
}

#[test]
fn one_timeout_does_not_mark_the_fleet_unresponsive() {
    let mut fixture = Fixture::new();
    fixture.send_request();
    fixture.advance_ms(60);

    assert!(!fixture.dispatcher.is_fleet_unresponsive());
}

#[test]
fn queued_requests_expire_after_max_queue_time() {
    let mut fixture = create_serial_fixture(1000);
    for id in [(); 300].map(|()| fixture.send_request()) {
        fixture.advance_ms(10);
        fixture.deliver_grant(1, id);
    }

    assert_eq!(fixture.outcomes[198], (1990, Ok(1)));
    assert_eq!(
        fixture.outcomes[199],
        (2000, Err(NoDecision::Overloaded(1000)))
    );
    assert_eq!(fixture.outcomes.len(), 300);
}

#[test]
fn requests_fail_immediately_after_one_has_expired_waiting_for_discovery() {
    let mut fixture = Fixture::with_servers(&[]);
    fixture.send_request();
    fixture.advance_ms(1500);
    let still_queued_id = fixture.send_request();
    fixture.advance_ms(1000);

    assert_eq!(fixture.outcomes, [(2000, Err(NoDecision::NoServers))]);
    assert_eq!(fixture.submit_request(), Err(NoDecision::NoServers));

    fixture.dispatcher.set_servers(&build_servers(&[1]));
    fixture.collect_outputs();
    assert_eq!(fixture.get_transmissions(still_queued_id), [(2500, 1)]);
    assert!(fixture.submit_request().is_ok());
}

#[test]
fn cancelled_request_has_no_outcome_and_is_completed_only_if_already_sent() {
    let mut fixture = create_serial_fixture(10);
    let [in_flight_id, queued_id] = [(); 2].map(|()| fixture.send_request());

    fixture.dispatcher.cancel_request(in_flight_id);
    fixture.dispatcher.cancel_request(queued_id);
    assert_eq!(fixture.dispatcher.stats().pending, 0);

    fixture.deliver_grant(1, in_flight_id);
    fixture.advance_ms(100);
    assert_eq!(
        fixture.get_transmissions(in_flight_id)[3..],
        [(20, 2), (20, 3)]
    );
    assert_eq!(fixture.get_transmissions(queued_id), []);
    assert_eq!(fixture.outcomes, []);
    assert_eq!(fixture.dispatcher.poll_timeout(), None);

    assert_eq!(fixture.run_request(&[1]), (0, 1));
}

#[test]
fn samples_share_datagrams_and_their_queue_is_bounded() {
    const SAMPLES_PER_DATAGRAM: usize = 34;
    let mut fixture = Fixture::with_servers(&build_servers(&[1]));
    let tracker = Tracker {
        id: TrackerId([1; 16]),
        ttl_ms: 1,
        max_samples: 1,
        buffer_size: 0,
        min_samples: 1,
    };

    for observed_ms in 0..20_000 {
        let sample = Sample {
            tracker,
            observed_ms,
        };
        fixture.dispatcher.queue_sample(fixture.now, sample);
    }
    fixture.collect_outputs();
    fixture.advance_ms(100);

    let credential = Credential::new(&fixture.key);
    let mut sent_latencies = Vec::new();
    for datagram in &mut fixture.sent {
        let pdu = credential.open(&mut datagram.bytes).unwrap();
        let Ok(Message::Report(report)) = Message::decode(pdu) else {
            panic!("expected a report PDU");
        };
        sent_latencies.extend(report.samples.iter().map(|sample| sample.observed_ms));
    }
    assert_eq!(sent_latencies, (0..16_384).collect::<Vec<_>>());
    assert_eq!(
        fixture.sent.len(),
        16_384_usize.div_ceil(SAMPLES_PER_DATAGRAM)
    );
    assert_eq!(fixture.dispatcher.stats().dropped_samples, 20_000 - 16_384);
}
