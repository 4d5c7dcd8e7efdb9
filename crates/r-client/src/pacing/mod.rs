//! Implements [`Client::acquire`](crate::Client::acquire), which waits for a grant.
//!
//! Callers with the same buckets and guards share one FIFO wait queue. Only the caller at its front
//! may start a request, so the load on the fleet does not grow with the number of callers.
//!
//! - `acquire` is one caller's retry loop.
//! - `waiter` is one caller's membership of a queue.
//! - `wait_queues` is the set of a client's queues.
//! - `wait_queue` is one queue, with its concurrency limit and backoff.

mod acquire;
mod wait_queue;
mod wait_queues;
mod waiter;

pub(crate) use acquire::acquire_grant;
pub(crate) use wait_queues::WaitQueues;
