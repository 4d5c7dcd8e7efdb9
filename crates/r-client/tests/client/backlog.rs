//! The order of the send queue when one client's in-flight limit bounds its throughput.

use std::collections::HashMap;
use std::time::Duration;

use r_client::Policy;
use r_wire::RequestId;

use crate::fixture::{Fixture, build_servers};
use crate::support::generate_default_key;

/// The number of calls that complete in a millisecond.
const CAPACITY: usize = 5;

/// A dispatcher whose only server grants every request after 1 ms.
struct QueueModel {
    fixture: Fixture,
    /// The submission time of each request that has not been sent.
    submission_times: HashMap<RequestId, Duration>,
    /// The submission time and queue delay of each request, in the order of transmission.
    transmissions: Vec<(Duration, Duration)>,
}

impl QueueModel {
    fn new(max_queued: usize) -> Self {
        let policy = Policy {
            max_on_wire: CAPACITY,
            max_queued,
            ..Policy::default()
        };
        Self {
            fixture: Fixture::from_parts(generate_default_key(), policy, &build_servers(&[1])),
            submission_times: HashMap::new(),
            transmissions: Vec::new(),
        }
    }

    /// Submits `calls_per_ms` calls in each of `duration_ms` steps.
    fn run_load(&mut self, calls_per_ms: usize, duration_ms: u64) {
        for _ in 0..duration_ms {
            for _ in 0..calls_per_ms {
                if let Ok(id) = self.fixture.submit_request() {
                    self.submission_times.insert(id, self.fixture.now);
                }
            }
            self.fixture.collect_outputs();
            self.fixture.advance_ms(1);

            for datagram in std::mem::take(&mut self.fixture.sent) {
                let id = datagram.request_id;
                if let Some(submitted_at) = self.submission_times.remove(&id) {
                    let delay = Duration::from_millis(datagram.sent_at_ms) - submitted_at;
                    self.transmissions.push((submitted_at, delay));
                    self.fixture.deliver_grant(1, id);
                } else {
                    self.fixture.deliver_receipt(1, id);
                }
            }
        }
    }

    #[track_caller]
    fn assert_all_sent_in_fifo_order(&self) {
        assert_eq!(self.fixture.dispatcher.stats().unsent, 0);
        assert!(self.submission_times.is_empty());
        assert!(
            self.transmissions
                .is_sorted_by_key(|&(submitted_at, _)| submitted_at)
        );
    }
}

#[test]
fn calls_after_a_spike_are_sent_before_its_backlog() {
    // The last queue is full for most of the spike.
    for (spike_ms, max_queued) in [(1000, 1 << 17), (3000, 1 << 17), (3000, 6000)] {
        let mut model = QueueModel::new(max_queued);
        model.run_load(3 * CAPACITY, spike_ms);
        model.run_load(3, 10);
        let recovered_at = model.fixture.now;
        model.run_load(3, 2500);
        model.run_load(0, 2);

        let prompt_count = model
            .transmissions
            .iter()
            .filter(|&&(submitted_at, delay)| submitted_at >= recovered_at && delay.as_millis() < 5)
            .count();
        assert_eq!(prompt_count, 3 * 2500, "{spike_ms} ms, {max_queued}");
    }
}

#[test]
fn amendment_is_sent_before_a_backlog_and_before_newer_requests() {
    let mut model = QueueModel::new(1 << 17);
    model.run_load(3 * CAPACITY, 500);
    model.fixture.submit_reset();
    let request_count = model.transmissions.len();

    model.run_load(3 * CAPACITY, 2);

    assert_eq!(model.transmissions.len(), request_count + 2 * CAPACITY - 1);
}

#[test]
fn single_burst_beside_a_steady_load_is_sent_in_fifo_order() {
    let mut model = QueueModel::new(1 << 17);
    model.run_load(3, 500);
    model.run_load(1900 * CAPACITY, 1);
    model.run_load(3, 2000);
    model.run_load(0, 2000);

    model.assert_all_sent_in_fifo_order();
}

#[test]
fn long_queue_of_constant_length_is_sent_in_fifo_order() {
    let mut model = QueueModel::new(1 << 17);
    model.run_load(1000 * CAPACITY, 1);
    model.run_load(CAPACITY, 3000);
    model.run_load(0, 1100);

    model.assert_all_sent_in_fifo_order();
}

#[test]
fn requests_and_amendments_keep_their_order_without_a_backlog() {
    let mut fixture = Fixture::with_servers(&build_servers(&[1]));
    let submitted_ids = [
        fixture.submit_request().unwrap(),
        fixture.submit_reset(),
        fixture.submit_request().unwrap(),
    ];
    fixture.collect_outputs();

    let sent_ids: Vec<_> = fixture
        .sent
        .iter()
        .map(|datagram| datagram.request_id)
        .collect();
    assert_eq!(sent_ids, submitted_ids);
}
