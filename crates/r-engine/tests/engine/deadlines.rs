//! Requests that have waited in the queue for their whole dedup TTL.

use r_engine::{LocalTime, Outcome, QueueSample, Worker};
use r_wire::{AmendmentAction, NonceSequence, Resource};

use crate::harness::{
    HOUR_MS, TestNode, TestRequest, encode_amendment, make_resource, seal_datagram,
};

struct Fixture {
    node: TestNode,
    worker: Worker,
    resource: Resource,
    synced_until: LocalTime,
}

impl Fixture {
    fn new() -> Self {
        let node = TestNode::new();
        Self {
            worker: Worker::new(node.engine.clone(), 0, NonceSequence::random()),
            node,
            resource: make_resource(1, 5, HOUR_MS),
            synced_until: LocalTime::MAX,
        }
    }

    /// Delivers `request`, which was sent `waited_ms` ago. Returns whether it gets a reply.
    fn deliver_request(&mut self, request: &TestRequest, waited_ms: u64) -> bool {
        let sent_at_ms = self.node.now().unix_ms - waited_ms;
        let datagram = seal_datagram(&self.node.key, request.id, sent_at_ms, &request.to_pdu());
        self.deliver_datagram(datagram, waited_ms)
    }

    fn deliver_datagram(&mut self, mut datagram: Vec<u8>, waited_ms: u64) -> bool {
        let now = self.node.now();
        let queued = [((), now.monotonic - waited_ms * 1000, &mut datagram[..])];
        let mut has_reply = false;
        self.worker
            .handle_queued_datagrams(now, self.synced_until, queued, |(), _| has_reply = true);
        has_reply
    }

    fn create_request(&self) -> TestRequest {
        TestRequest::new(&[self.resource])
    }
}

#[test]
fn request_expires_at_its_dedup_ttl_and_so_does_its_retransmission() {
    let mut fixture = Fixture::new();
    let request = fixture.create_request();
    assert!(!fixture.deliver_request(&request, 60));
    assert!(!fixture.deliver_request(&request, 40));
    assert!(fixture.deliver_request(&fixture.create_request(), 59));

    assert_eq!(fixture.node.count_datagrams(Outcome::Expired), 2);
    assert_eq!(fixture.node.get_used_tokens(fixture.resource), 1);
}

#[test]
fn duplicates_amendments_and_requests_without_a_ttl_do_not_expire() {
    let mut fixture = Fixture::new();
    let decided = fixture.create_request();
    assert!(fixture.deliver_request(&decided, 0));
    assert!(fixture.deliver_request(&decided, 1000));

    let reset = encode_amendment(AmendmentAction::Reset, fixture.resource, 0);
    assert!(fixture.deliver_datagram(fixture.node.seal_pdu(&reset), 1000));

    let without_ttl = TestRequest {
        dedup_ttl_ms: 0,
        ..fixture.create_request()
    };
    assert!(fixture.deliver_request(&without_ttl, 1000));
}

#[test]
fn duplicate_in_a_backlog_gets_a_reply_only_if_it_arrived_after_the_decision() {
    let mut fixture = Fixture::new();
    let request = fixture.create_request();
    assert!(fixture.deliver_request(&request, 25));
    fixture.node.advance_ms(10);

    let now = fixture.node.now().monotonic;
    let backlog = QueueSample {
        arrived_at: now - 11_000,
        ..QueueSample::default()
    };
    fixture.worker.observe_queue(backlog, now);
    assert!(!fixture.deliver_request(&request, 11));
    assert!(fixture.deliver_request(&request, 9));
}

#[test]
fn expired_request_is_imported_if_a_peer_granted_it() {
    let mut fixture = Fixture::new();
    let request = fixture.create_request();
    let mut peer = fixture.node.create_peer(0);
    assert!(peer.send_request(&request).is_grant);

    assert!(!fixture.deliver_request(&request, 100));
    fixture.node.import_from(&peer, TestNode::export_operations);
    assert_eq!(fixture.node.get_used_tokens(fixture.resource), 1);
}

#[test]
fn request_that_an_unsynced_peer_may_have_granted_is_charged() {
    let mut fixture = Fixture::new();
    let now = fixture.node.now().monotonic;
    fixture.synced_until = now - 500_000;

    for (waited_ms, is_charged) in [(560, false), (559, true)] {
        let has_reply = fixture.deliver_request(&fixture.create_request(), waited_ms);
        assert_eq!(has_reply, is_charged, "after {waited_ms} ms");
    }
}

#[test]
fn only_a_timestamp_that_was_stale_on_arrival_is_reported_as_skew() {
    let mut fixture = Fixture::new();
    assert!(!fixture.deliver_request(&fixture.create_request(), 9000));
    assert_eq!(fixture.node.count_datagrams(Outcome::Expired), 1);
    assert_eq!(fixture.node.engine.last_timestamp_skew_ms(), 0);

    let datagram = fixture.node.seal_pdu(&fixture.create_request().to_pdu());
    fixture.node.advance_ms(9000);
    assert!(!fixture.deliver_datagram(datagram, 1000));
    assert_eq!(fixture.node.count_datagrams(Outcome::StaleTimestamp), 1);
    assert_eq!(fixture.node.engine.last_timestamp_skew_ms(), -8000);
}
