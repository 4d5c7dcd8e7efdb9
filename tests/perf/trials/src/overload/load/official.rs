//! A load generator that follows the official delivery policy, and is cheap enough to offer several
//! times the capacity of three nodes from one core.
//!
//! It works in ticks, and sends the datagrams of a tick in GSO batches.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{hint, io};

use r_harness::{BatchSocket, Outcome, Sealer, get_unix_time_ms};
use r_wire::{ApiKey, Dialect, Header, NonceSequence, Options, Reply, Request, RequestId};

use super::delivery::{Action, Delivery, HORIZON};
use super::{MAX_START_DELAY, Schedule, TenantLoad, Timeline, Workload};

const TICK_INTERVAL: Duration = Duration::from_micros(250);
/// The number of sockets of each tenant.
const SOCKET_COUNT: usize = 8;
/// The number of consecutive calls that use one socket, which is the size of a full GSO batch.
const CALLS_PER_SOCKET_TURN: u64 = 64;
const PACKETS_PER_RECEIVE: usize = 64;
/// Bounds a tick, so that a generator that is behind its schedule still reads replies.
const MAX_STARTS_PER_TICK: u64 = 2048;
/// The calls in flight while capacity is measured. They keep the nodes' core busy, and wait for
/// much less than a round.
const CLOSED_LOOP_CALL_COUNT: u64 = 512;

/// The sockets and calls of one tenant.
struct Generator<'a> {
    workload: &'a Workload,
    sealer: Sealer,
    nonces: NonceSequence,
    /// The high half of every request ID. The low half is the call index.
    request_id_prefix: u64,
    sockets: Vec<BatchSocket>,
    delivery: Delivery,
    timeline: Timeline,
    pdu_buffer: Vec<u8>,
    datagram_buffer: Vec<u8>,
}

pub(super) fn run_loads<const N: usize>(
    node_addresses: &[SocketAddr],
    loads: [TenantLoad; N],
) -> [Timeline; N] {
    let mut generators = loads.each_ref().map(|load| {
        let mut generator = Generator::new(node_addresses, load.key, load.workload, true);
        generator.timeline.scheduled_count = load.schedule.call_count();
        generator
    });
    let duration = loads.iter().map(|load| load.schedule.duration()).max();
    let last_start = duration.unwrap_or_default() + MAX_START_DELAY;

    run_ticks(|now| {
        for (generator, load) in generators.iter_mut().zip(&loads) {
            generator.receive_replies(now);
            if now <= last_start {
                generator.start_due_calls(load.schedule, now);
            }
            generator.perform_actions();
        }
        now <= last_start + HORIZON
    });
    generators.map(Generator::into_timeline)
}

/// Runs a closed loop for `duration`, in which a call starts when every node has replied to an
/// earlier one. No node can fall behind, so it sends no completion retransmissions.
pub(super) fn run_closed_loop(
    node_addresses: &[SocketAddr],
    key: &ApiKey,
    duration: Duration,
) -> Timeline {
    let workload = Workload::create_unsaturated();
    let mut generator = Generator::new(node_addresses, key, &workload, false);

    run_ticks(|now| {
        generator.receive_replies(now);
        while now < duration && generator.delivery.outstanding_count() < CLOSED_LOOP_CALL_COUNT {
            generator.delivery.start_call(now);
        }
        generator.perform_actions();
        now < duration || generator.delivery.outstanding_count() > 0
    });
    generator.into_timeline()
}

/// Calls `tick` with the elapsed time, at most once in [`TICK_INTERVAL`], until it returns false.
fn run_ticks(mut tick: impl FnMut(Duration) -> bool) {
    let started_at = Instant::now();
    loop {
        let now = started_at.elapsed();
        if !tick(now) {
            return;
        }
        while started_at.elapsed() < now + TICK_INTERVAL {
            hint::spin_loop();
        }
    }
}

impl<'a> Generator<'a> {
    fn new(
        node_addresses: &[SocketAddr],
        key: &ApiKey,
        workload: &'a Workload,
        has_completion_delivery: bool,
    ) -> Self {
        Self {
            workload,
            sealer: Sealer::new(key),
            nonces: NonceSequence::random(),
            request_id_prefix: rand::random(),
            sockets: (0..SOCKET_COUNT)
                .map(|_| BatchSocket::bind(node_addresses, PACKETS_PER_RECEIVE, None).unwrap())
                .collect(),
            delivery: Delivery::new(node_addresses.len(), has_completion_delivery),
            timeline: Timeline::new(0, workload.resources.len()),
            pdu_buffer: Vec::new(),
            datagram_buffer: Vec::new(),
        }
    }

    /// Drains every socket, and only then handles the timeouts at `now`.
    fn receive_replies(&mut self, now: Duration) {
        for socket in &mut self.sockets {
            loop {
                let mut reply_count = 0;
                let result = socket.receive(|datagram, node_index| {
                    reply_count += 1;
                    let request_id = Header::decode(datagram).unwrap().request_id;
                    let id = u128::from_le_bytes(request_id.0);
                    // A late reply to an earlier generator that had this port.
                    if (id >> 64) as u64 != self.request_id_prefix {
                        return Ok(());
                    }
                    let call_index = id as u64;
                    self.delivery.handle_reply(now, call_index, node_index, || {
                        let pdu = self.sealer.open(datagram).unwrap();
                        if Reply::decode(Dialect::B, pdu).unwrap().is_grant() {
                            Outcome::Granted
                        } else {
                            Outcome::Refused
                        }
                    });
                    io::Result::Ok(())
                });
                result.unwrap();
                if reply_count < PACKETS_PER_RECEIVE {
                    break;
                }
            }
        }
        self.delivery.handle_timeouts(now);
    }

    fn start_due_calls(&mut self, schedule: &Schedule, now: Duration) {
        let first_index = self.delivery.started_count();
        let end_index = schedule
            .count_due_calls(now)
            .min(first_index + MAX_STARTS_PER_TICK);
        for _ in first_index..end_index {
            self.delivery.start_call(now);
        }
        self.timeline
            .record_starts(schedule, first_index..end_index, now);
    }

    /// Records the completed calls, and sends the datagrams that are due. Like the official C and
    /// Python clients, it seals each retransmission anew.
    fn perform_actions(&mut self) {
        let timestamp_ms = get_unix_time_ms();
        for action in self.delivery.actions.drain(..) {
            match action {
                Action::Complete {
                    call_index,
                    period,
                    outcome,
                } => {
                    let bucket_index = self.workload.select_buckets(call_index).start;
                    self.timeline.record_outcome(period, bucket_index, outcome);
                }
                Action::Transmit { call_index, nodes } => {
                    self.pdu_buffer.clear();
                    encode_call(self.workload, call_index, &mut self.pdu_buffer);

                    let id = u128::from(self.request_id_prefix) << 64 | u128::from(call_index);
                    let header = self
                        .sealer
                        .create_header_with(RequestId(id.to_le_bytes()), timestamp_ms);
                    self.datagram_buffer.clear();
                    self.sealer.seal(
                        &header,
                        &self.pdu_buffer,
                        &mut self.nonces,
                        &mut self.datagram_buffer,
                    );

                    let socket_index = (call_index / CALLS_PER_SOCKET_TURN) as usize % SOCKET_COUNT;
                    let socket = &mut self.sockets[socket_index];
                    for node_index in
                        (0..socket.server_count()).filter(|index| nodes >> index & 1 == 1)
                    {
                        socket.queue_for_server(node_index, &self.datagram_buffer);
                    }
                }
            }
        }

        for socket in &mut self.sockets {
            assert_eq!(socket.flush(), 0, "the kernel rejected datagrams");
        }
    }

    fn into_timeline(mut self) -> Timeline {
        let drop_counts = self
            .sockets
            .iter()
            .map(|socket| socket.get_drop_count().unwrap());
        self.timeline.dropped_reply_count = drop_counts.map(u64::from).sum();
        self.timeline
    }
}

/// Appends the PDU of the call with `call_index` to `output`. It uses no extension.
fn encode_call(workload: &Workload, call_index: u64, output: &mut Vec<u8>) {
    Request::encode(
        Dialect::B,
        HORIZON.as_millis() as u32,
        &[],
        &workload.resources[workload.select_buckets(call_index)],
        None,
        Options::default(),
        output,
    );
}
