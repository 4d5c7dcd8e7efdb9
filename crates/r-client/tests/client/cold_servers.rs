//! The dispatcher against a real engine that is cold. It is server 1, the oldest.

use std::sync::Arc;

use r_client::{Policy, ServerId};
use r_engine::{Engine, Now, Outcome, Settings, TenantKey, Worker};
use r_wire::{NonceSequence, RequestId};

use crate::fixture::{Fixture, get_server_address};

struct ColdFleet {
    fixture: Fixture,
    engine: Arc<Engine>,
    worker: Worker,
}

impl ColdFleet {
    fn new(policy: Policy) -> Self {
        let mut fixture = Fixture::with_policy(policy);
        fixture.advance_ms(10_000);
        let engine = Arc::new(Engine::new(Settings::small(ServerId(1), 1)));
        engine
            .set_keys(&[TenantKey::new(fixture.key.clone(), None)])
            .unwrap();
        let mut worker = Worker::new(engine.clone(), 0, NonceSequence::random());
        worker.set_cold(true);
        Self {
            fixture,
            engine,
            worker,
        }
    }

    /// Passes the transmitted datagrams to the engine, and its replies to the dispatcher.
    fn serve_datagrams(&mut self) {
        let address = get_server_address(1);
        let now = Now::new(self.fixture.now, self.fixture.now.as_millis() as u64);
        for mut datagram in std::mem::take(&mut self.fixture.sent) {
            if datagram.destination == address {
                let datagrams = [((), &mut datagram.bytes[..])];
                self.worker.handle_datagrams(now, datagrams, |(), reply| {
                    self.fixture.deliver_datagram(address, reply.to_vec());
                });
            }
        }
    }

    /// Starts one call each millisecond, to which `warm_ids` reply after the engine. Returns the
    /// deciding servers, with `None` for each call that failed.
    fn run_load(&mut self, call_count: usize, warm_ids: &[u64]) -> Vec<Option<u64>> {
        for index in 0..call_count + 60 {
            let request_id = (index < call_count).then(|| self.fixture.send_request());
            self.serve_datagrams();
            if let Some(request_id) = request_id {
                for &server_id in warm_ids {
                    self.fixture.deliver_grant(server_id, request_id);
                }
            }
            self.fixture.advance_ms(1);
        }

        let outcomes = self.fixture.outcomes.drain(..);
        outcomes.map(|(_, result)| result.ok()).collect()
    }

    /// Runs one call to which the warm server 2 replies after `delay_ms`. Returns the deciding
    /// server.
    fn run_call_with_slow_server(&mut self, delay_ms: u64) -> u64 {
        let request_id = self.fixture.send_request();
        for elapsed_ms in 0..=60 {
            self.serve_datagrams();
            if elapsed_ms == delay_ms {
                self.fixture.deliver_grant(2, request_id);
            }
            self.fixture.advance_ms(1);
        }
        self.fixture.outcomes.pop().unwrap().1.unwrap()
    }

    /// Returns the latency of one call in milliseconds, and the deciding server.
    fn measure_call(&mut self, warm_ids: &[u64]) -> (u64, u64) {
        let start_ms = self.fixture.now.as_millis() as u64;
        let request_id = self.fixture.send_request();
        self.serve_datagrams();
        for &server_id in warm_ids {
            self.fixture.deliver_grant(server_id, request_id);
        }
        for _ in 0..60 {
            self.fixture.advance_ms(1);
            self.serve_datagrams();
        }

        let (end_ms, result) = self.fixture.outcomes.pop().unwrap();
        (end_ms - start_ms, result.unwrap())
    }
}

#[test]
fn cold_server_delays_three_calls_and_charges_no_completion() {
    let mut fleet = ColdFleet::new(Policy::default());
    let calls = [(); 5].map(|()| fleet.measure_call(&[2, 3]));
    assert_eq!(calls, [(20, 2), (20, 2), (20, 2), (0, 2), (0, 2)]);

    let stats = fleet.engine.collect_stats();
    assert_eq!(stats.datagram_count(Outcome::Deferred), 10);
    assert_eq!(stats.datagram_count(Outcome::Granted), 0);
}

#[test]
fn lone_cold_server_decides_without_delay_and_yields_to_a_warm_one() {
    let mut fleet = ColdFleet::new(Policy::default());
    let calls = [(); 5].map(|()| fleet.measure_call(&[]));
    assert_eq!(calls, [(60, 1), (60, 1), (20, 1), (0, 1), (0, 1)]);

    // The first reply of server 3 shows that it is responsive again.
    assert_eq!(fleet.measure_call(&[3]), (0, 1));
    assert_eq!(fleet.measure_call(&[3]), (0, 3));

    fleet.worker.set_cold(false);
    assert_eq!(fleet.measure_call(&[3]), (0, 1));
}

#[test]
fn warm_reply_outranks_a_cold_one_in_a_later_round() {
    let mut fleet = ColdFleet::new(Policy::default());
    let request_id = fleet.fixture.send_request();
    fleet.serve_datagrams();
    fleet.fixture.advance_ms(20);
    fleet.serve_datagrams();
    assert_eq!(
        fleet
            .engine
            .collect_stats()
            .datagram_count(Outcome::Granted),
        1
    );

    fleet.fixture.deliver_grant(3, request_id);
    assert_eq!(fleet.fixture.outcomes, [(10_020, Ok(3))]);
}

#[test]
fn slow_warm_server_outranks_a_cold_one_until_the_horizon() {
    for (delay_ms, idle_ms) in [(25, 0), (25, 5000), (55, 0), (55, 5000)] {
        let mut fleet = ColdFleet::new(Policy::default());
        let server_ids = [(); 8].map(|()| {
            fleet.fixture.advance_ms(idle_ms);
            fleet.run_call_with_slow_server(delay_ms)
        });
        assert_eq!(server_ids, [2; 8], "delay {delay_ms} ms, idle {idle_ms} ms");
    }
}

#[test]
fn reply_to_a_finished_request_makes_a_server_warm_only_if_authentic() {
    let mut fleet = ColdFleet::new(Policy::default());
    assert_eq!(fleet.run_load(200, &[]), [Some(1); 200]);

    let mut corrupt_reply = fleet.fixture.seal_grant(2, RequestId([0; 16]), true);
    *corrupt_reply.last_mut().unwrap() ^= 1;
    fleet
        .fixture
        .deliver_datagram(get_server_address(2), corrupt_reply);

    let server_ids = [(); 4].map(|()| fleet.run_call_with_slow_server(25));
    assert_eq!(server_ids, [1, 2, 2, 2]);
}

#[test]
fn no_call_fails_when_the_warm_servers_stop_after_a_long_load() {
    let mut fleet = ColdFleet::new(Policy {
        max_on_wire: 64,
        ..Policy::default()
    });
    assert_eq!(fleet.run_load(3000, &[2, 3]), [Some(2); 3000]);
    assert!(fleet.fixture.dispatcher.stats().suppressed_retransmissions > 0);

    assert_eq!(fleet.run_load(3000, &[]), [Some(1); 3000]);
}
