//! Load shedding by one worker with a simulated queue. `r-sim --overload` tests a whole fleet.

use std::collections::VecDeque;

use r_engine::{LocalTime, Outcome, QueueSample, Worker};
use r_wire::top::Table;
use r_wire::{AmendmentAction, ApiKey, NonceSequence, Quotas, ServerId};

use crate::harness::{
    HOUR_MS, TestNode, TestRequest, encode_amendment, make_key, make_resource, next_request_id,
    seal_datagram,
};
use crate::top::encode_query;

/// The simulated cost of a reply, which makes the capacity 10 requests per millisecond.
const REPLY_COST_US: u64 = 100;
const DROP_COST_US: u64 = 5;
const SOCKET_CAPACITY: usize = 2000;

/// A source of load, with the number of datagrams that it sends each millisecond.
type Load = (Sender, usize);

#[derive(Clone, Copy, PartialEq)]
enum Sender {
    Shop,
    /// The second tenant.
    Search,
    /// Resets by the tenant `shop`.
    ShopResets,
    /// Queries by the tenant `shop` for one of its tables.
    ShopQueries(Table),
    /// Has the key ID of `shop`, and another secret.
    WrongSecret,
}

struct QueuedNode {
    node: TestNode,
    worker: Worker,
    search_key: ApiKey,
    queue: VecDeque<(Sender, QueueSample, Vec<u8>)>,
    /// The socket's counters.
    sample: QueueSample,
    busy_until: LocalTime,
    /// The label of every request.
    label: Option<String>,
}

impl QueuedNode {
    fn new() -> Self {
        let node = TestNode::new();
        let search_key = make_key(2, Quotas::default());
        node.set_keys(&[(&node.key, "shop"), (&search_key, "search")]);
        Self {
            worker: Worker::new(node.engine.clone(), 0, NonceSequence::random()),
            node,
            search_key,
            queue: VecDeque::new(),
            sample: QueueSample::default(),
            busy_until: LocalTime::ZERO,
            label: None,
        }
    }

    /// Runs `loads` for `duration_ms`. Returns the replies per millisecond to each of them.
    fn run_load<const N: usize>(&mut self, loads: [Load; N], duration_ms: u32) -> [f64; N] {
        let mut replied = Vec::new();
        for _ in 0..duration_ms {
            for (sender, datagram_count) in loads {
                (0..datagram_count).for_each(|_| self.enqueue_datagram(sender));
            }
            self.node.advance_ms(1);
            self.serve_queue(&mut replied);
        }
        loads.map(|(sender, _)| {
            let reply_count = replied.iter().filter(|&&other| other == sender).count();
            reply_count as f64 / f64::from(duration_ms)
        })
    }

    fn enqueue_datagram(&mut self, sender: Sender) {
        if self.queue.len() == SOCKET_CAPACITY {
            self.sample.dropped_packets += 1;
            return;
        }

        let resource = make_resource(1, 5, HOUR_MS);
        let mut request = TestRequest::new(&[resource]);
        request.label.clone_from(&self.label);
        let pdu = match sender {
            Sender::ShopResets => encode_amendment(AmendmentAction::Reset, resource, 0),
            Sender::ShopQueries(table) => encode_query(&self.node.key, table, [0; 16]),
            _ => request.to_pdu(),
        };
        let key = match sender {
            Sender::Search => &self.search_key,
            _ => &self.node.key,
        };
        let now = self.node.now();
        let mut datagram = seal_datagram(key, next_request_id(), now.unix_ms, &pdu);
        *datagram.last_mut().unwrap() ^= u8::from(sender == Sender::WrongSecret);

        self.sample.arrived_at = now.monotonic;
        self.queue.push_back((sender, self.sample, datagram));
        self.sample.received_packets += 1;
    }

    /// Handles the datagrams that fit in the last millisecond.
    fn serve_queue(&mut self, replied: &mut Vec<Sender>) {
        let now = self.node.now();
        self.busy_until = self.busy_until.max(now.monotonic - 1000);
        while self.busy_until < now.monotonic
            && let Some((sender, mut sample, mut datagram)) = self.queue.pop_front()
        {
            sample.is_drained = self.queue.is_empty();
            self.worker.observe_queue(sample, now.monotonic);

            let mut cost_us = DROP_COST_US;
            let queued = [(sender, sample.arrived_at, &mut datagram[..])];
            self.worker
                .handle_queued_datagrams(now, LocalTime::MAX, queued, |sender, _| {
                    replied.push(sender);
                    cost_us = REPLY_COST_US;
                });
            self.busy_until += cost_us;
        }
    }
}

#[test]
fn backlog_of_a_pause_drains_without_shedding() {
    for pause_us in [25_000, 50_000, 1_000_000] {
        let mut node = QueuedNode::new();
        node.run_load([(Sender::Shop, 9)], 100);
        node.busy_until += pause_us;
        node.run_load([(Sender::Shop, 9)], 1600);

        assert!(node.queue.is_empty());
        assert_eq!(node.node.count_datagrams(Outcome::Shed), 0, "{pause_us}");
    }
}

#[test]
fn overloading_tenants_get_equal_shares_and_shedding_ends_with_the_overload() {
    let mut node = QueuedNode::new();
    let loads = [(Sender::Shop, 24), (Sender::Search, 8)];
    node.run_load(loads, 500);
    for rate in node.run_load(loads, 500) {
        assert!((4.0..5.0).contains(&rate), "{rate} replies per ms");
    }
    let stats = node.node.engine.collect_stats();
    assert!((2000..12_000).contains(&stats.queue_delay_us));
    assert!(stats.tenants[0].admit_fraction < stats.tenants[1].admit_fraction / 2.0);
    assert!(stats.tenants[0].shed_datagrams > stats.tenants[1].shed_datagrams);

    let loads = [(Sender::Shop, 3), (Sender::Search, 3)];
    node.run_load(loads, 300);
    assert_eq!(node.run_load(loads, 100), [3.0, 3.0]);
    assert!(!node.node.engine.is_shedding());
}

#[test]
fn quiet_tenant_and_amendments_are_not_shed() {
    // With the label, a request has the size of an amendment.
    for label in [None, Some("ab")] {
        let mut node = QueuedNode::new();
        node.label = label.map(str::to_owned);
        let loads = [
            (Sender::Shop, 30),
            (Sender::Search, 2),
            (Sender::ShopResets, 1),
        ];
        node.run_load(loads, 500);
        node.run_load([(Sender::Shop, 0)], 100);

        let stats = node.node.engine.collect_stats();
        assert!(stats.tenants[0].shed_datagrams > 5000);
        assert_eq!(stats.tenants[1].shed_datagrams, 0);
        assert_eq!(stats.datagram_count(Outcome::Amended), 500);
    }
}

#[test]
fn flood_that_fails_authentication_does_not_get_a_small_tenant_shed() {
    let mut node = QueuedNode::new();
    node.run_load([(Sender::Shop, 2), (Sender::WrongSecret, 300)], 300);

    assert!(node.sample.dropped_packets > 0);
    assert_eq!(node.node.count_datagrams(Outcome::Shed), 0);
}

#[test]
fn limits_that_a_flood_of_invalid_datagrams_causes_are_not_shared() {
    let mut node = QueuedNode::new();
    let loads = [(Sender::Shop, 9), (Sender::WrongSecret, 60)];
    node.run_load(loads, 500);
    let [rate, _] = node.run_load(loads, 200);
    assert!(rate > 6.0, "{rate} replies per ms");

    let engine = &node.node.engine;
    assert!(engine.is_shedding());
    assert_eq!(engine.list_admit_limits(node.node.now().monotonic), []);
}

#[test]
fn node_follows_the_limits_of_an_older_peer_until_they_expire() {
    let mut overloaded = QueuedNode::new();
    overloaded.run_load([(Sender::Shop, 30)], 500);
    let peer_fraction = overloaded.node.get_tenant_stats().admit_fraction;
    let peer_now = overloaded.node.now().monotonic;
    let limits = overloaded.node.engine.list_admit_limits(peer_now);

    let mut node = QueuedNode::new();
    let engine = node.node.engine.clone();
    let now = node.node.now().monotonic;
    engine.follow_admit_limits(ServerId(2), &limits, now);
    assert!(!engine.is_shedding());

    engine.follow_admit_limits(ServerId(0), &limits, now);
    let loads = [
        (Sender::Shop, 4),
        (Sender::Search, 1),
        (Sender::ShopResets, 1),
    ];
    assert_eq!(node.run_load(loads, 100), [0.0, 1.0, 1.0]);
    assert!(node.node.count_datagrams(Outcome::Granted) > 50);

    node.run_load([(Sender::Shop, 4)], 100);
    let [rate] = node.run_load([(Sender::Shop, 4)], 700);
    assert!(
        (0.7..1.05).contains(&(rate / 4.0 / peer_fraction)),
        "{rate}"
    );
    assert_eq!(engine.list_admit_limits(node.node.now().monotonic), []);

    node.run_load([(Sender::Shop, 4)], 200);
    assert_eq!(node.run_load([(Sender::Shop, 4)], 100), [4.0]);
}

#[test]
fn tables_of_a_shed_tenant_are_read_at_a_bounded_rate() {
    let mut node = QueuedNode::new();
    let loads = [
        (Sender::Shop, 40),
        (Sender::ShopQueries(Table::Refused), 1),
        (Sender::ShopQueries(Table::Unnamed), 1),
    ];
    node.run_load(loads, 400);

    let [request_rate, page_rate, unnamed_rate] = node.run_load(loads, 1000);
    assert!(
        request_rate < 10.0 && unnamed_rate < 0.35,
        "{request_rate} {unnamed_rate}"
    );
    assert!((0.45..0.55).contains(&page_rate), "{page_rate}");
}
