//! A TCP accept loop that bounds the number, the idle time and the buffers of connections.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::{self, AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::buffer_budget::BufferBudget;
use super::connection::ConnectionHandle;
use super::stats::Listener;

/// The delay after an accept error such as `EMFILE`, which would otherwise repeat at once.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

/// Bounds on the connections of one listener.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionLimits {
    /// The maximum number of open connections. One more evicts the connection that has been idle
    /// longest, so idle connections cannot lock out a client.
    pub max_connections: usize,
    /// The maximum sum, over all HTTP connections, of the bytes by which each one's largest request
    /// and largest response exceed 8 KiB. Beyond it, the connections with the most such bytes are
    /// evicted, the longest idle first among equals. `None` means no limit.
    pub max_buffered_bytes: Option<usize>,
    /// How long a connection may go without [`ConnectionHandle::record_progress`]. Receiving part
    /// of a request is not progress.
    pub idle_timeout: Duration,
    /// How long open connections may take to finish after a shutdown.
    pub shutdown_timeout: Duration,
}

impl Default for ConnectionLimits {
    /// Fits the usual limit of 1,024 open files, and outlasts a proxy's keep-alive of 60 s.
    fn default() -> Self {
        Self {
            max_connections: 900,
            max_buffered_bytes: None,
            idle_timeout: Duration::from_secs(75),
            shutdown_timeout: Duration::from_secs(5),
        }
    }
}

type OpenConnections = HashMap<task::Id, (ConnectionHandle, AbortHandle)>;

/// Runs `handle_connection` in a task for each connection, within `limits`, until `shutdown`
/// completes. Dropping the returned future closes every connection.
pub async fn accept_connections<F: Future + Send + 'static>(
    listener: impl Into<Listener>,
    limits: ConnectionLimits,
    shutdown: impl Future,
    mut handle_connection: impl FnMut(TcpStream, ConnectionHandle) -> F,
) {
    let Listener { socket, stats } = listener.into();
    let mut tasks = JoinSet::new();
    let mut open = OpenConnections::new();
    let (shutdown_sender, is_shutting_down) = watch::channel(false);
    let mut shutdown = pin!(shutdown);
    let max_buffered_bytes = limits.max_buffered_bytes.unwrap_or(usize::MAX);
    let buffer_budget = Arc::new(BufferBudget::new(max_buffered_bytes));

    loop {
        let accepted = tokio::select! {
            biased;
            _ = &mut shutdown => break,
            Some(result) = tasks.join_next_with_id() => {
                open.remove(&result.map_or_else(|error| error.id(), |(id, ())| id));
                stats.open.store(open.len() as u64, Relaxed);
                continue;
            }
            () = buffer_budget.wait_until_exceeded() => {
                let evicted_count =
                    evict_connections_over_budget(&mut open, max_buffered_bytes);
                stats.evicted_for_memory.fetch_add(evicted_count, Relaxed);
                stats.open.store(open.len() as u64, Relaxed);
                continue;
            }
            accepted = socket.accept() => accepted,
        };
        let Ok((stream, _)) = accepted else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };

        if open.len() >= limits.max_connections && evict_longest_idle(&mut open) {
            stats.evicted.fetch_add(1, Relaxed);
        }

        let _ = stream.set_nodelay(true);
        let handle = ConnectionHandle::new(
            is_shutting_down.clone(),
            buffer_budget.clone(),
            stats.clone(),
        );
        let connection = handle_connection(stream, handle.clone());
        let task = tasks.spawn(
            handle
                .clone()
                .run_with_timeout(connection, limits.idle_timeout),
        );
        open.insert(task.id(), (handle, task));
        stats.open.store(open.len() as u64, Relaxed);

        // In a flood of connections, each task must be polled before it can be evicted.
        task::yield_now().await;
    }

    drop(socket);
    shutdown_sender.send_replace(true);
    let join_tasks = async { while tasks.join_next().await.is_some() {} };
    let _ = timeout(limits.shutdown_timeout, join_tasks).await;
}

/// If the open connections are charged more than `max_bytes`, closes charged ones: the largest
/// first, and among equals the longest idle. Returns the number closed.
fn evict_connections_over_budget(open: &mut OpenConnections, max_bytes: usize) -> u64 {
    let mut candidates: Vec<_> = open
        .iter()
        .map(|(&id, (handle, _))| (handle.get_last_progress(), handle.get_charged_bytes(), id))
        .filter(|&(_, charged_bytes, _)| charged_bytes > 0)
        .collect();
    let mut total_bytes: usize = candidates.iter().map(|&(_, bytes, _)| bytes).sum();
    if total_bytes <= max_bytes {
        return 0;
    }

    // Freeing an eighth of the budget amortizes this scan over many evictions.
    let target_bytes = max_bytes - max_bytes / 8;
    candidates.sort_unstable_by_key(|&(last_progress, bytes, _)| (Reverse(bytes), last_progress));
    let mut evicted_count = 0;
    for (_, charged_bytes, id) in candidates {
        if total_bytes <= target_bytes {
            break;
        }
        if let Some((_, task)) = open.remove(&id) {
            task.abort();
            total_bytes -= charged_bytes;
            evicted_count += 1;
        }
    }
    evicted_count
}

/// Closes the connection with the oldest progress. Returns `false` if there is none.
fn evict_longest_idle(open: &mut OpenConnections) -> bool {
    let longest_idle = open
        .iter()
        .min_by_key(|(_, (handle, _))| handle.get_last_progress());
    let Some((&id, (_, task))) = longest_idle else {
        return false;
    };
    task.abort();
    open.remove(&id);
    true
}
