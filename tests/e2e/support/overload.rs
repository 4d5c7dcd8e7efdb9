//! Makes a node drop requests as it does under overload, with little load.

use std::net::SocketAddr;

use r_harness::{Batching, HOUR, LoadGenerator, create_resource};
use r_wire::{ApiKey, Options, Request, Resource};

const BATCH_SIZE: usize = 32;
const BATCH_COUNT: usize = 8;

/// Sends one node bursts of large requests that have a deadline of 1 ms. A burst takes the node
/// longer than that, so most of it expires.
pub struct ExpiringLoad {
    generator: LoadGenerator,
    pdu: Vec<u8>,
}

impl ExpiringLoad {
    pub fn new(key: &ApiKey, node_address: SocketAddr) -> Self {
        // A cost of zero creates no bucket.
        let resources: Vec<_> = (0..39)
            .map(|index| Resource {
                tokens: 0,
                ..create_resource(&format!("expiring-{index}"), 1, HOUR)
            })
            .collect();
        let dialect = key.format().dialect();
        let dedup_ttl_ms = 1;
        let options = Options::default();
        let mut pdu = Vec::new();
        Request::encode(
            dialect,
            dedup_ttl_ms,
            &[],
            &resources,
            None,
            options,
            &mut pdu,
        );

        let batching = Batching {
            socket_count: 1,
            batch_size: BATCH_SIZE,
        };
        Self {
            generator: LoadGenerator::new(key, &[node_address], batching),
            pdu,
        }
    }

    pub fn send_burst(&mut self) {
        let datagrams: Vec<_> = (0..BATCH_SIZE * BATCH_COUNT)
            .map(|_| self.generator.seal(&self.pdu))
            .collect();
        for batch in datagrams.chunks(BATCH_SIZE) {
            self.generator.send_batch(batch);
        }
    }
}
