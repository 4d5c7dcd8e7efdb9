//! A simulated client, which wraps the production delivery policy.

use r_client::Policy;
use r_client::delivery::{Dispatcher, Server};
use r_wire::{ApiKey, Guard, ServerId, Tracker, TrackerId};
use rand::RngExt;

use crate::constants::{CLIENT_COUNT, HOUR_MS};
use crate::network::get_node_address;
use crate::random::SeededRng;
use crate::scenario::Scenario;

/// The tracker for all latency reports. It is large enough to keep every sample of a run.
pub const TRACKER: Tracker = Tracker {
    id: TrackerId([1; 16]),
    ttl_ms: HOUR_MS,
    max_samples: 1024,
    buffer_size: 0,
    min_samples: 1,
};

pub struct Client {
    pub dispatcher: Dispatcher,
    pub wall_clock_error_ms: i64,
    /// The deadline of the earliest scheduled timer event.
    pub timer_due_us: Option<u64>,
}

impl Client {
    pub fn new(index: usize, scenario: &Scenario, key: &ApiKey, rng: &mut SeededRng) -> Self {
        let policy = Policy {
            // The last client behaves like the official clients.
            always_wait_for_oldest: index == CLIENT_COUNT - 1,
            ..Policy::default()
        };
        let mut dispatcher =
            Dispatcher::new(key, policy, rng.random()).expect("the policy is valid for the key");

        let servers: Vec<_> = (0..scenario.node_count)
            .filter(|&node| index > 0 || scenario.unlisted_node != Some(node))
            .map(|node| Server {
                id: Some(ServerId(node as u64)),
                addresses: vec![get_node_address(node)],
            })
            .collect();
        dispatcher.set_servers(&servers);

        Self {
            dispatcher,
            wall_clock_error_ms: rng.random_range(-300..300),
            timer_due_us: None,
        }
    }
}

/// Returns a guard on `tracker` that never refuses a request.
pub fn build_passing_guard(tracker: Tracker) -> Guard {
    Guard {
        tracker,
        threshold_ms: u32::MAX,
        latency_ms: 0,
    }
}
