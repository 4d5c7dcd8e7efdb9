//! A synchronous client, for programs with no async runtime.
//!
//! ```no_run
//! # use r_client::{Bucket, blocking::Client};
//! let client = Client::from_env()?;
//! let decision = client.check(Bucket::per_minute("login:alice", 5))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use r_wire::ServerId;
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::builder::Builder;
use crate::decision::{Decision, Status};
use crate::delivery::Stats;
use crate::error::{ConfigError, Error, InvalidRequest, NoDecision};
use crate::request::AsRequest;
use crate::ticket::Ticket;
use crate::timing;
use crate::top::{BucketRow, Top};
use crate::tracker::{Guard, Tracker};

/// A [`crate::Client`] with its own runtime on a background thread.
///
/// Clones and [lease guards](crate::LeaseGuard) share that thread. Dropping the last of them sends
/// any queued latency samples and releases, and stops the thread.
///
/// # Panics
///
/// The methods that block panic if they are called from an async task.
#[derive(Clone, Debug)]
pub struct Client {
    async_client: crate::client::Client,
    runtime_thread: Arc<RuntimeThread>,
}

/// A thread that runs a single-threaded tokio runtime until this value is dropped.
#[derive(Debug)]
struct RuntimeThread {
    runtime: Handle,
    /// Dropping the sender makes the thread exit. `None` only during `drop`.
    shutdown: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Builder {
    /// Starts a [blocking client](Client).
    ///
    /// This does not wait for the network. The first calls wait for DNS discovery instead.
    ///
    /// # Errors
    ///
    /// Fails on the same invalid configuration as [`build`](Self::build), and with
    /// [`ConfigError::Thread`] if the background thread or its runtime cannot start.
    pub fn build_blocking(self) -> Result<Client, ConfigError> {
        Client::spawn_runtime_thread(|| self.build())
    }
}

impl Client {
    /// Builds a client from environment variables.
    ///
    /// # Errors
    ///
    /// See [`Builder::from_env`] and [`Builder::build_blocking`].
    pub fn from_env() -> Result<Self, ConfigError> {
        Builder::from_env()?.build_blocking()
    }

    /// Blocking version of [`crate::Client::check`].
    pub fn check(&self, request: impl AsRequest) -> Result<Decision, Error> {
        self.block_on(self.async_client.check(request))
    }

    /// Blocking version of [`crate::Client::admit`].
    pub fn admit(&self, request: impl AsRequest) -> Result<Decision, InvalidRequest> {
        self.block_on(self.async_client.admit(request))
    }

    /// Blocking version of [`crate::Client::acquire`].
    pub fn acquire(&self, request: impl AsRequest, timeout: Duration) -> Result<Decision, Error> {
        self.block_on(self.async_client.acquire(request, timeout))
    }

    /// Blocking version of [`crate::Client::peek`].
    pub fn peek(&self, request: impl AsRequest) -> Result<Status, Error> {
        self.block_on(self.async_client.peek(request))
    }

    /// Blocking version of [`crate::Client::probe`].
    pub fn probe(&self) -> Result<ServerId, NoDecision> {
        self.block_on(self.async_client.probe())
    }

    /// Blocking version of [`crate::Client::top`].
    pub fn top(&self) -> Result<Top, Error> {
        self.block_on(self.async_client.top())
    }

    /// Blocking version of [`crate::Client::reset_row`].
    pub fn reset_row(&self, row: &BucketRow) -> Result<u64, Error> {
        self.block_on(self.async_client.reset_row(row))
    }

    /// See [`crate::Client::validate`].
    pub fn validate(&self, request: impl AsRequest) -> Result<(), InvalidRequest> {
        self.async_client.validate(request)
    }

    /// Blocking version of [`crate::Client::refund`].
    pub fn refund(&self, ticket: Ticket, buckets: impl AsRequest) -> Result<u64, Error> {
        self.block_on(self.async_client.refund(ticket, buckets))
    }

    /// Blocking version of [`crate::Client::settle`].
    pub fn settle(&self, ticket: Ticket, buckets: impl AsRequest) -> Result<Status, Error> {
        self.block_on(self.async_client.settle(ticket, buckets))
    }

    /// Blocking version of [`crate::Client::record`].
    pub fn record(&self, buckets: impl AsRequest) -> Result<Status, Error> {
        self.block_on(self.async_client.record(buckets))
    }

    /// Blocking version of [`crate::Client::credit`].
    pub fn credit(&self, buckets: impl AsRequest) -> Result<u64, Error> {
        self.block_on(self.async_client.credit(buckets))
    }

    /// Blocking version of [`crate::Client::renew`].
    pub fn renew(&self, ticket: Ticket, leases: impl AsRequest) -> Result<bool, Error> {
        self.block_on(self.async_client.renew(ticket, leases))
    }

    /// Blocking version of [`crate::Client::release`].
    pub fn release(&self, ticket: Ticket, leases: impl AsRequest) -> Result<(), Error> {
        self.block_on(self.async_client.release(ticket, leases))
    }

    /// Blocking version of [`crate::Client::reset`].
    pub fn reset(&self, buckets: impl AsRequest) -> Result<u64, Error> {
        self.block_on(self.async_client.reset(buckets))
    }

    /// See [`crate::Client::report`].
    pub fn report(&self, tracker: &Tracker, latency: Duration) -> Result<(), InvalidRequest> {
        self.async_client.report(tracker, latency)
    }

    /// Blocking version of [`crate::Client::time`]. `work` runs on the calling thread.
    pub fn time<T, E>(&self, guard: &Guard, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let inner = self.async_client.inner.clone();
        let guard = guard.clone();
        let started_at = Instant::now();
        let (success_sender, success_receiver) = oneshot::channel();

        // The timer runs on the runtime thread, because `work` may block this one indefinitely.
        let timer_task = self.runtime_thread.runtime.spawn(async move {
            let remote = &inner.remote;
            timing::measure_latency(remote, started_at, &guard, success_receiver, Result::is_ok)
                .await
        });

        let result = work();
        if result.is_ok() {
            let _ = success_sender.send(());
        } else {
            drop(success_sender);
        }

        let _ = self.block_on(timer_task);
        result
    }

    /// Blocking version of [`crate::Client::flush`].
    pub fn flush(&self) -> Result<(), NoDecision> {
        self.block_on(self.async_client.flush())
    }

    /// See [`crate::Client::stats`].
    pub fn stats(&self) -> Stats {
        self.async_client.stats()
    }

    /// Spawns the runtime thread, and calls `build_client` inside its runtime.
    pub(crate) fn spawn_runtime_thread(
        build_client: impl FnOnce() -> Result<crate::client::Client, ConfigError> + Send + 'static,
    ) -> Result<Self, ConfigError> {
        let (startup_sender, startup_receiver) = mpsc::channel();
        let (shutdown_sender, shutdown_receiver) = oneshot::channel::<()>();

        let join_handle = thread::Builder::new()
            .name("r-client".into())
            .spawn(
                move || match runtime::Builder::new_current_thread().enable_all().build() {
                    Ok(runtime) => runtime.block_on(async {
                        let result = build_client().map(|client| (client, Handle::current()));
                        let _ = startup_sender.send(result);
                        let _ = shutdown_receiver.await;
                    }),
                    Err(error) => {
                        let _ = startup_sender.send(Err(ConfigError::Thread(error)));
                    }
                },
            )
            .map_err(ConfigError::Thread)?;

        let (async_client, runtime) = startup_receiver
            .recv()
            .expect("the runtime thread sends its startup result before it exits")?;
        let runtime_thread = Arc::new(RuntimeThread {
            runtime,
            shutdown: Some((shutdown_sender, join_handle)),
        });
        let weak_thread = Arc::downgrade(&runtime_thread);
        let leases = &async_client.inner.remote.leases;
        leases.runtime_thread.get_or_init(|| weak_thread);
        Ok(Self {
            async_client,
            runtime_thread,
        })
    }

    fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime_thread.runtime.block_on(future)
    }
}

impl Drop for RuntimeThread {
    fn drop(&mut self) {
        if let Some((shutdown_sender, join_handle)) = self.shutdown.take() {
            drop(shutdown_sender);
            let _ = join_handle.join();
        }
    }
}
