//! Tasks or threads that each make one call after another, measured by this process's CPU time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{Result, ensure};
use r_harness::read_cpu_time;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::load::random::choose_index;
use crate::sample::Sample;

/// Small enough that the snapshots of a comparison's many idle nodes do not delay the active ones.
const BUCKET_COUNT: u64 = 10_000;

/// The result of a call. An incorrect decision is an error instead.
pub enum CallOutcome {
    Verified,
    NoDecision,
}

/// An asynchronous client and the call to make on it.
pub trait Caller: Clone + Send + Sync + 'static {
    /// Makes one call on the bucket `bucket_name`.
    fn make_call(&self, bucket_name: &str) -> impl Future<Output = Result<CallOutcome>> + Send;
}

/// The state that the callers of one sample share.
struct SampleState {
    bucket_names: Vec<String>,
    is_stopped: AtomicBool,
    call_count: AtomicU64,
    no_decision_count: AtomicU64,
    started_at: Instant,
    cpu_time_before: Duration,
}

/// Takes a sample of `duration` in which `task_count` tasks on `runtime` call through `caller`.
pub fn sample_tasks(
    runtime: &Runtime,
    task_count: usize,
    duration: Duration,
    caller: &impl Caller,
) -> Result<Sample> {
    let state = Arc::new(SampleState::new());
    thread::scope(|scope| {
        // A separate thread, because calls that never wait would starve a timer on the runtime.
        scope.spawn(|| state.stop_after(duration));
        runtime.block_on(async {
            let tasks: JoinSet<_> = (0..task_count)
                .map(|_| call_until_stopped(state.clone(), caller.clone()))
                .collect();
            tasks.join_all().await.into_iter().collect::<Result<()>>()
        })
    })?;
    state.create_sample()
}

async fn call_until_stopped(state: Arc<SampleState>, caller: impl Caller) -> Result<()> {
    while let Some(bucket_name) = state.start_call() {
        state.record_outcome(caller.make_call(bucket_name).await?);
    }
    Ok(())
}

/// Takes a sample of `duration` in which `thread_count` threads call `make_call` with a bucket
/// name.
pub fn sample_threads(
    thread_count: usize,
    duration: Duration,
    make_call: impl Fn(&str) -> Result<CallOutcome> + Sync,
) -> Result<Sample> {
    let state = SampleState::new();
    let run_thread = || {
        while let Some(bucket_name) = state.start_call() {
            state.record_outcome(make_call(bucket_name)?);
        }
        anyhow::Ok(())
    };

    thread::scope(|scope| {
        let threads: Vec<_> = (0..thread_count).map(|_| scope.spawn(run_thread)).collect();
        state.stop_after(duration);
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a caller panicked"))
    })?;
    state.create_sample()
}

impl SampleState {
    /// Starts the sample's clocks.
    fn new() -> Self {
        Self {
            bucket_names: (0..BUCKET_COUNT)
                .map(|index| format!("user:{index:08}"))
                .collect(),
            is_stopped: AtomicBool::new(false),
            call_count: AtomicU64::new(0),
            no_decision_count: AtomicU64::new(0),
            started_at: Instant::now(),
            cpu_time_before: read_cpu_time(process::id()),
        }
    }

    /// Counts a call and returns its bucket name, or returns `None` once the sample has stopped.
    fn start_call(&self) -> Option<&str> {
        if self.is_stopped.load(Relaxed) {
            return None;
        }
        let serial = self.call_count.fetch_add(1, Relaxed);
        Some(&self.bucket_names[choose_index(BUCKET_COUNT, serial) as usize])
    }

    fn record_outcome(&self, outcome: CallOutcome) {
        if let CallOutcome::NoDecision = outcome {
            self.no_decision_count.fetch_add(1, Relaxed);
        }
    }

    fn stop_after(&self, duration: Duration) {
        thread::sleep(duration);
        self.is_stopped.store(true, Relaxed);
    }

    fn create_sample(&self) -> Result<Sample> {
        let wall_time = self.started_at.elapsed();
        let cpu_time = read_cpu_time(process::id()) - self.cpu_time_before;
        let call_count = self.call_count.load(Relaxed);
        let lost_count = self.no_decision_count.load(Relaxed);
        ensure!(call_count > 0, "no call started during the sample");
        Ok(Sample::from_counts(
            call_count - lost_count,
            lost_count,
            wall_time,
            cpu_time,
        ))
    }
}
