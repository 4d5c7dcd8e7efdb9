//! Loads through r-client, with one task for each call.

use std::hint;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use r_client::Client;
use r_harness::Outcome;
use r_wire::ApiKey;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{MAX_START_DELAY, Schedule, TenantLoad, Timeline, Workload};

/// The number of client instances of each tenant.
const CLIENT_COUNT: usize = 32;
/// The number of consecutive calls that start together on one client, and so share a datagram.
const CALLS_PER_CLIENT_TURN: u64 = 8;
/// Enough for every node's reply to tell a client that it may pack calls.
const WARM_UP_CALL_COUNT: usize = 3;
/// tokio rounds this up to the next tick of its timer, which is 1 ms.
const TICK_INTERVAL: Duration = Duration::from_micros(1);
/// How long the idle runtime spins before it polls its sockets. On loopback, the nodes' core pays
/// to wake a thread that sleeps and contends with one that polls, which lowers their capacity.
const IDLE_SPIN_DURATION: Duration = Duration::from_micros(250);
/// Bounds the tasks that wait for their first poll, if the load is behind its schedule.
const MAX_UNSTARTED_CALLS: u64 = 4096;

/// The state that the calls of one tenant share.
struct Callers {
    clients: Vec<Client>,
    schedule: Schedule,
    workload: Workload,
    progress: Mutex<Progress>,
}

struct Progress {
    spawned_count: u64,
    started_count: u64,
    completed_count: u64,
    timeline: Timeline,
}

pub(super) fn run_loads<const N: usize>(
    node_addresses: &[SocketAddr],
    loads: [TenantLoad; N],
) -> [Timeline; N] {
    build_runtime().block_on(async {
        let tenants = loads.map(|load| Arc::new(Callers::new(node_addresses, &load)));
        for callers in &tenants {
            callers.warm_up_clients().await;
        }
        let epoch = Instant::now();
        loop {
            let mut is_running = false;
            for callers in &tenants {
                is_running |= callers.spawn_due_calls(epoch);
            }
            if !is_running {
                return tenants.map(|callers| callers.progress.lock().unwrap().timeline.clone());
            }
            sleep(TICK_INTERVAL).await;
        }
    })
}

/// Runs a closed loop for `duration`, in which each client has one datagram of calls in flight.
pub(super) fn run_closed_loop(
    node_addresses: &[SocketAddr],
    key: &ApiKey,
    duration: Duration,
) -> Timeline {
    let load = TenantLoad {
        key,
        schedule: &Schedule::from_phases([]),
        workload: &Workload::create_unsaturated(),
    };
    build_runtime().block_on(async {
        let callers = Arc::new(Callers::new(node_addresses, &load));
        callers.warm_up_clients().await;
        let epoch = Instant::now();
        let loops: JoinSet<_> = (0..CLIENT_COUNT as u64)
            .map(|client_index| callers.clone().repeat_turns(client_index, epoch, duration))
            .collect();
        loops.join_all().await;
        callers.progress.lock().unwrap().timeline.clone()
    })
}

fn build_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_park(spin_while_idle)
        .build()
        .unwrap()
}

fn spin_while_idle() {
    let deadline = Instant::now() + IDLE_SPIN_DURATION;
    while Instant::now() < deadline {
        hint::spin_loop();
    }
}

impl Callers {
    fn new(node_addresses: &[SocketAddr], load: &TenantLoad) -> Self {
        let build_client = |_| {
            let builder = Client::builder(load.key.clone()).servers(node_addresses);
            builder.build().unwrap()
        };
        Self {
            clients: (0..CLIENT_COUNT).map(build_client).collect(),
            schedule: load.schedule.clone(),
            workload: load.workload.clone(),
            progress: Mutex::new(Progress {
                spawned_count: 0,
                started_count: 0,
                completed_count: 0,
                timeline: Timeline::new(load.schedule.call_count(), load.workload.buckets.len()),
            }),
        }
    }

    /// Lets each client negotiate the native PDU. It charges nothing.
    async fn warm_up_clients(&self) {
        for _ in 0..WARM_UP_CALL_COUNT {
            for client in &self.clients {
                let _ = client.peek(&self.workload.buckets[0]).await;
            }
        }
    }

    /// Makes one turn of calls after another on the client at `client_index`, until `duration`.
    async fn repeat_turns(self: Arc<Self>, client_index: u64, epoch: Instant, duration: Duration) {
        let mut turn_index = client_index;
        while epoch.elapsed() < duration {
            let first_index = turn_index * CALLS_PER_CLIENT_TURN;
            let calls: JoinSet<_> = (first_index..first_index + CALLS_PER_CLIENT_TURN)
                .map(|call_index| self.clone().make_call(call_index, epoch))
                .collect();
            calls.join_all().await;
            turn_index += CLIENT_COUNT as u64;
        }
    }

    /// Returns false once the schedule is over and every call has completed.
    fn spawn_due_calls(self: &Arc<Self>, epoch: Instant) -> bool {
        let now = epoch.elapsed();
        let mut progress = self.progress.lock().unwrap();
        if now > self.schedule.duration() + MAX_START_DELAY {
            return progress.completed_count < progress.spawned_count;
        }

        // Whole turns keep the cost of a call independent of the rate.
        let due_count = self.schedule.count_due_calls(now);
        let due_count = due_count - due_count % CALLS_PER_CLIENT_TURN;
        let end_index = due_count.min(progress.started_count + MAX_UNSTARTED_CALLS);
        for call_index in progress.spawned_count..end_index {
            tokio::spawn(self.clone().make_call(call_index, epoch));
        }
        progress.spawned_count = end_index;
        true
    }

    async fn make_call(self: Arc<Self>, call_index: u64, epoch: Instant) {
        let started_at = epoch.elapsed();
        {
            let mut progress = self.progress.lock().unwrap();
            progress.started_count += 1;
            progress
                .timeline
                .record_starts(&self.schedule, call_index..call_index + 1, started_at);
        }

        let client = &self.clients[(call_index / CALLS_PER_CLIENT_TURN) as usize % CLIENT_COUNT];
        let bucket_indexes = self.workload.select_buckets(call_index);
        let result = client
            .check(&self.workload.buckets[bucket_indexes.clone()])
            .await;
        let outcome = Outcome::from_result(result.map(|decision| decision.is_granted()));

        let mut progress = self.progress.lock().unwrap();
        progress.completed_count += 1;
        progress.timeline.record_outcome(
            started_at..epoch.elapsed(),
            bucket_indexes.start,
            outcome,
        );
    }
}
