//! A simulated machine, its disk and the node process that runs on it.

use std::collections::VecDeque;
use std::sync::Arc;

use r_engine::{Engine, LocalTime, Now, QueueSample, Worker};
use r_fleet::Fleet;
use r_wire::NonceSequence;

use crate::connection::PeerConnection;
use crate::disk::{Disk, SnapshotWriter};

/// The part of a node that survives a restart.
#[derive(Default)]
pub struct Host {
    /// `None` while the node is stopped.
    pub process: Option<Process>,
    pub disk: Disk,
    pub wall_clock_error_ms: i64,
    /// The end of the last period in which the node was stopped, loading or stalled, or had its
    /// connections reset.
    pub disrupted_until_us: u64,
    /// When the node last missed a request, because its socket overflowed or it was cold, or the end
    /// of a stall that delayed the repair of that.
    pub last_miss_us: Option<u64>,
}

/// One incarnation of a node.
pub struct Process {
    pub engine: Arc<Engine>,
    pub fleet: Arc<Fleet>,
    pub workers: Vec<Worker>,
    /// In a healthy scenario, a worker on a second engine that has no peers. It receives the same
    /// datagrams, and must produce the same replies.
    pub reference_worker: Option<Worker>,
    /// Indexed by peer. Includes a connection to this node itself.
    pub connections: Vec<PeerConnection>,
    pub socket_buffer: VecDeque<QueuedDatagram>,
    /// The number of datagrams that the socket has queued.
    pub received_count: u32,
    /// The number of datagrams that the socket has dropped.
    pub dropped_count: u32,
    /// When a node with finite capacity finishes the work that it has started.
    pub busy_until_us: u64,
    /// The work that such a node has done in its current time slice.
    pub slice_work_us: u64,
    /// The process's monotonic clock minus the virtual time.
    pub clock_offset_us: u64,
    pub stalled_until_us: u64,
    /// The start or stall after which the process has not served yet.
    pub outage: Option<Outage>,
    /// `None` until the process has loaded its snapshot.
    pub next_snapshot_us: Option<u64>,
    pub snapshot_writer: Option<SnapshotWriter>,
}

/// A datagram in a node's socket buffer.
pub struct QueuedDatagram {
    /// The source endpoint.
    pub from: usize,
    pub bytes: Vec<u8>,
    /// The socket's state when the datagram arrived.
    pub sample: QueueSample,
}

/// An interval in which a node did not run. For a new process, both times are its start.
#[derive(Clone, Copy)]
pub struct Outage {
    pub start_us: u64,
    pub end_us: u64,
}

/// Creates a worker with a deterministic nonce sequence.
pub fn create_worker(engine: &Arc<Engine>, index: usize) -> Worker {
    Worker::new(engine.clone(), index, NonceSequence::starting_at([0; 12]))
}

/// Passes one datagram that has just arrived to `worker`, and returns the reply if there is one.
pub fn process_datagram(worker: &mut Worker, now: Now, datagram: &mut [u8]) -> Option<Vec<u8>> {
    process_queued_datagram(worker, now, LocalTime::MAX, now.monotonic, datagram)
}

/// Passes one datagram to `worker`, and returns the reply if there is one.
pub fn process_queued_datagram(
    worker: &mut Worker,
    now: Now,
    synced_until: LocalTime,
    arrived_at: LocalTime,
    datagram: &mut [u8],
) -> Option<Vec<u8>> {
    let mut reply = None;
    worker.handle_queued_datagrams(
        now,
        synced_until,
        [((), arrived_at, datagram)],
        |(), bytes| {
            reply = Some(bytes.to_vec());
        },
    );
    reply
}
