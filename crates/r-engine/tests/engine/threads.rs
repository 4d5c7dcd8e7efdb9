//! Several workers on one engine. The results must not depend on how the threads interleave.

use std::cell::OnceCell;
use std::sync::Barrier;
use std::thread;

use r_engine::{ClockOffset, Outcome, Worker};
use r_wire::{Credential, NonceSequence, Quotas, Resource};

use crate::harness::*;

const THREAD_COUNT: usize = 4;

/// Returns a node with one worker per thread, in addition to the node's own worker at index 0.
fn create_shared_node(quotas: Quotas) -> TestNode {
    TestNode::with_settings(quotas, |settings| settings.worker_count = THREAD_COUNT + 1)
}

fn seal_request(node: &TestNode, resources: &[Resource]) -> Vec<u8> {
    node.seal_pdu(&TestRequest::new(resources).to_pdu())
}

/// Handles each list of datagrams on its own thread, and calls `while_running` repeatedly until all
/// have finished. Returns the reply PDUs of each thread.
fn run_workers(
    node: &TestNode,
    workloads: [Vec<Vec<u8>>; THREAD_COUNT],
    while_running: impl Fn(),
) -> Vec<Vec<Vec<u8>>> {
    let start_barrier = &Barrier::new(THREAD_COUNT + 1);
    let credential = &Credential::new(&node.key);
    let now = node.now();

    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (worker_index, mut workload) in (1..).zip(workloads) {
            let mut worker =
                Worker::new(node.engine.clone(), worker_index, NonceSequence::random());
            threads.push(scope.spawn(move || {
                let mut replies = Vec::new();
                start_barrier.wait();
                for batch in workload.chunks_mut(7) {
                    let datagrams = batch.iter_mut().map(|datagram| ((), &mut datagram[..]));
                    worker.handle_datagrams(now, datagrams, |(), reply| {
                        replies.push(credential.open(&mut reply.to_vec()).unwrap().to_vec());
                    });
                }
                replies
            }));
        }

        start_barrier.wait();
        while !threads.iter().all(|thread| thread.is_finished()) {
            while_running();
        }
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[test]
fn concurrent_multi_bucket_requests_are_atomic() {
    let mut node = create_shared_node(Quotas::default());
    let shared = make_resource(100, 5000, HOUR_MS);
    let per_user: Vec<_> = (0..16)
        .map(|user_id| make_resource(user_id, 200 + 50 * user_id, HOUR_MS))
        .collect();
    // Half of the threads list the two buckets in the opposite order.
    let workloads = [true, false, true, false].map(|is_shared_first| {
        per_user
            .iter()
            .cycle()
            .take(3000)
            .map(|&user| {
                let mut resources = [user, shared];
                resources.rotate_left(is_shared_first.into());
                seal_request(&node, &resources)
            })
            .collect()
    });

    run_workers(&node, workloads, || drop(node.engine.collect_stats()));

    assert_eq!(node.count_datagrams(Outcome::Granted), 5000);
    assert_eq!(node.get_used_tokens(shared), 5000);
    let mut total_tokens = 0;
    for user in per_user {
        let used_tokens = node.get_used_tokens(user);
        assert!(used_tokens <= user.limit);
        total_tokens += used_tokens;
    }
    assert_eq!(total_tokens, 5000);
}

#[test]
fn concurrent_duplicates_are_charged_once_and_receive_the_same_reply() {
    let mut node = create_shared_node(Quotas::default());
    let resource = make_resource(1, 1_000_000, HOUR_MS);
    let workload: Vec<_> = (0..3000)
        .map(|_| seal_request(&node, &[resource]))
        .collect();

    let replies_by_thread = run_workers(&node, std::array::repeat(workload), thread::yield_now);

    for replies in &replies_by_thread {
        assert_eq!(replies.len(), 3000);
        assert!(*replies == replies_by_thread[0], "the replies differ");
    }
    assert_eq!(node.get_used_tokens(resource), 3000);
}

#[test]
fn concurrent_requests_do_not_exceed_the_bucket_quota() {
    let node = create_shared_node(Quotas {
        buckets: 1024,
        ..Quotas::default()
    });
    let workloads = [0, 1000, 2000, 3000].map(|first_id| {
        (first_id..first_id + 1000)
            .map(|bucket_id| seal_request(&node, &[make_resource(bucket_id, 1, HOUR_MS)]))
            .collect()
    });

    run_workers(&node, workloads, thread::yield_now);

    assert_eq!(node.count_datagrams(Outcome::Granted), 1024);
    assert_eq!(node.get_tenant_stats().buckets, 1024);
}

#[test]
fn request_received_both_in_a_concurrent_export_and_directly_is_charged_once() {
    let node = create_shared_node(Quotas::default());
    let resources: Vec<_> = (0..8)
        .map(|bucket_id| make_resource(bucket_id, 1_000_000, HOUR_MS))
        .collect();
    let workloads =
        [(); THREAD_COUNT].map(|()| (0..1000).map(|_| seal_request(&node, &resources)).collect());

    let exported = OnceCell::new();
    run_workers(&node, workloads.clone(), || {
        if node.count_datagrams(Outcome::Granted) > 500 {
            exported.get_or_init(|| node.export_state());
        }
    });
    // The workers may finish before the main thread is scheduled.
    let chunks = exported.get_or_init(|| node.export_state());

    let mut peer = node.create_peer(0);
    peer.import_chunks(chunks, ClockOffset::ZERO);
    for datagram in workloads.into_iter().flatten() {
        peer.deliver_datagram(datagram);
    }

    for resource in resources {
        assert_eq!(peer.get_used_tokens(resource), 4000);
    }
}
