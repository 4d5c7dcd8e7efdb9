//! Heap allocation on the packet path.

use r_engine::Worker;
use r_wire::{NonceSequence, Quotas};

use crate::harness::*;

const BATCH_SIZE: u32 = 32;
const WARM_UP_BATCHES: u32 = 1000;
const MEASURED_BATCHES: u32 = 500;

/// Returns a report, `BATCH_SIZE - 1` requests, a duplicate request and a malformed datagram, which
/// together receive `BATCH_SIZE` replies.
fn make_batch(node: &TestNode) -> Vec<Vec<u8>> {
    let tracker = make_tracker(1, MINUTE_MS, 16, 1);

    let mut batch = vec![node.seal_pdu(&encode_report(tracker, 5))];
    for bucket_id in 1..BATCH_SIZE {
        let resources = [
            make_resource(bucket_id, 20, SECOND_MS),
            make_resource(99, 1_000_000, SECOND_MS),
        ];
        let request = TestRequest {
            label: Some("checkout".into()),
            ..TestRequest::with_guard(make_guard(tracker, 100), &resources)
        };
        batch.push(node.seal_pdu(&request.to_pdu()));
    }
    batch.extend([batch[1].clone(), vec![0; 100]]);
    batch
}

/// Tables are occasionally resized, so the bound is a rate rather than zero.
#[test]
fn steady_traffic_allocates_less_than_once_per_500_datagrams() {
    let mut node = TestNode::with_settings(Quotas::default(), |settings| settings.worker_count = 2);
    let mut worker = Worker::new(node.engine.clone(), 1, NonceSequence::random());
    let mut allocation_count = 0;
    let mut reply_count = 0;

    for batch_index in 0..WARM_UP_BATCHES + MEASURED_BATCHES {
        let mut batch = make_batch(&node);
        let allocations = allocation_counter::measure(|| {
            let datagrams = batch.iter_mut().map(|datagram| ((), &mut datagram[..]));
            worker.handle_datagrams(node.now(), datagrams, |(), _| reply_count += 1);
        });
        if batch_index >= WARM_UP_BATCHES {
            allocation_count += allocations.count_total;
        }
        node.advance_ms(15);
    }

    assert_eq!(
        reply_count,
        BATCH_SIZE * (WARM_UP_BATCHES + MEASURED_BATCHES)
    );
    let datagram_count = u64::from(BATCH_SIZE * MEASURED_BATCHES);
    assert!(
        allocation_count * 500 < datagram_count,
        "{allocation_count} allocations for {datagram_count} datagrams"
    );
}
