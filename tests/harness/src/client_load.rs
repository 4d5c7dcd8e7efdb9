//! An open-loop load through a client library: calls start at a fixed rate, whether or not earlier
//! calls have completed.

use std::mem;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use r_client::{Bucket, Builder};
use tokio::task::{JoinSet, LocalSet};

use crate::wait::wait_until;

/// How long a load runs if nothing stops it.
const DEFAULT_MAX_DURATION: Duration = Duration::from_secs(120);

/// A thread that makes calls at a fixed rate until it is finished or dropped.
pub struct ClientLoad {
    state: Arc<LoadState>,
    thread: Option<JoinHandle<()>>,
}

/// The state that a [`ClientLoad`] shares with its thread.
#[derive(Default)]
struct LoadState {
    is_stopping: AtomicBool,
    completed_calls: Mutex<Vec<Call>>,
}

/// A completed call of a [`ClientLoad`].
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// When the call started.
    pub started_at: Instant,
    /// The time from its start to its completion.
    pub latency: Duration,
    /// Its result.
    pub outcome: Outcome,
}

/// The result of a [`Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The request was granted.
    Granted,
    /// The request was refused.
    Refused,
    /// The call returned no decision, or another error.
    Failed,
}

impl Outcome {
    /// Converts a call's result, in which `Ok(true)` is a grant.
    pub fn from_result<E>(is_granted: Result<bool, E>) -> Self {
        match is_granted {
            Ok(true) => Self::Granted,
            Ok(false) => Self::Refused,
            Err(_) => Self::Failed,
        }
    }
}

/// Returns the number of `calls` that have `outcome`.
pub fn count_calls(calls: &[Call], outcome: Outcome) -> u32 {
    calls.iter().filter(|call| call.outcome == outcome).count() as u32
}

impl ClientLoad {
    /// Builds a client from `builder`, and calls `check` on `bucket` at `calls_per_second`.
    pub fn start(builder: Builder, bucket: Bucket, calls_per_second: u32) -> Self {
        Self::start_with(calls_per_second, async move || {
            let client = builder.build().unwrap();
            async move || {
                let result = client.check(&bucket).await;
                Outcome::from_result(result.map(|decision| decision.is_granted()))
            }
        })
    }

    /// Runs `setup` once on the load's runtime, and calls the closure that it returns at
    /// `calls_per_second`, for at most two minutes.
    pub fn start_with<C: AsyncFn() -> Outcome + 'static>(
        calls_per_second: u32,
        setup: impl AsyncFnOnce() -> C + Send + 'static,
    ) -> Self {
        Self::start_for(DEFAULT_MAX_DURATION, calls_per_second, setup)
    }

    /// Like [`ClientLoad::start_with`], for at most `max_duration`.
    pub fn start_for<C: AsyncFn() -> Outcome + 'static>(
        max_duration: Duration,
        calls_per_second: u32,
        setup: impl AsyncFnOnce() -> C + Send + 'static,
    ) -> Self {
        let state = Arc::new(LoadState::default());
        let thread_state = state.clone();
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap();
            LocalSet::new().block_on(&runtime, async {
                run_calls(setup().await, calls_per_second, max_duration, thread_state).await;
            });
        });
        Self {
            state,
            thread: Some(thread),
        }
    }

    /// Waits until `count` more calls have completed.
    #[track_caller]
    pub fn wait_for_calls(&self, count: usize) {
        let count_completed = || self.state.completed_calls.lock().unwrap().len();
        let expected_count = count_completed() + count;
        wait_until(&format!("{count} more calls to complete"), || {
            count_completed() >= expected_count
        });
    }

    /// Stops the load, waits for the calls in flight and returns [`ClientLoad::take_calls`].
    pub fn finish(mut self) -> Vec<Call> {
        self.state.is_stopping.store(true, Relaxed);
        self.thread.take().unwrap().join().unwrap();
        self.take_calls()
    }

    /// Removes and returns the calls that have completed, sorted by start time.
    pub fn take_calls(&self) -> Vec<Call> {
        let mut calls = mem::take(&mut *self.state.completed_calls.lock().unwrap());
        calls.sort_by_key(|call| call.started_at);
        calls
    }
}

impl Drop for ClientLoad {
    fn drop(&mut self) {
        self.state.is_stopping.store(true, Relaxed);
    }
}

async fn run_calls(
    make_call: impl AsyncFn() -> Outcome + 'static,
    calls_per_second: u32,
    max_duration: Duration,
    state: Arc<LoadState>,
) {
    let make_call = Rc::new(make_call);
    let load_started_at = Instant::now();
    let mut started_count = 0;
    let mut in_flight = JoinSet::new();

    while !state.is_stopping.load(Relaxed) && load_started_at.elapsed() < max_duration {
        let elapsed_seconds = load_started_at.elapsed().as_secs_f64();
        let due_count = (elapsed_seconds * f64::from(calls_per_second)) as u64;
        for _ in started_count..due_count {
            let make_call = make_call.clone();
            let state = state.clone();
            in_flight.spawn_local(async move {
                let started_at = Instant::now();
                let outcome = make_call().await;
                let call = Call {
                    started_at,
                    latency: started_at.elapsed(),
                    outcome,
                };
                state.completed_calls.lock().unwrap().push(call);
            });
        }
        started_count = due_count;

        while let Some(result) = in_flight.try_join_next() {
            result.expect("a call panicked");
        }
        // tokio's timer rounds this up to its next tick, which is 1 ms.
        tokio::time::sleep(Duration::from_micros(1)).await;
    }
    in_flight.join_all().await;
}
