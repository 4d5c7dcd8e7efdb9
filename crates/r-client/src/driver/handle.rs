//! The state that callers share with the driver task, and the callers' operations on it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use r_wire::{RequestId, Sample};
use slab::Slab;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::capacity;
use crate::delivery::{Dispatcher, NativeSupport, ServerReply, Stats};
use crate::error::{Error, InvalidRequest, NoDecision};
use crate::server::Server;

thread_local! {
    /// A reusable buffer, so that a request is encoded outside the lock and without allocating.
    static ENCODE_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// The callers' interface to the driver task.
pub(crate) struct DriverHandle {
    pub(super) state: Mutex<DriverState>,
    /// The origin of the times that are passed to the dispatcher.
    pub(super) epoch: Instant,
    /// Notified when the driver task has completed a requested flush.
    pub(super) flush_completed: Notify,
    /// Whether every server accepts native PDUs. It is a copy that callers read without the lock.
    is_native_supported: AtomicBool,
}

/// The state that the lock of [`DriverHandle`] protects.
pub(super) struct DriverState {
    pub dispatcher: Dispatcher,
    /// One slot for each call in progress. Its index is the request's tag in the dispatcher.
    call_slots: Slab<CallSlot>,
    /// The number of `Ready` slots: callers that have been woken and have not run yet.
    pub ready_count: usize,
    /// The driver task's waker. It is `Some` only while that task is idle.
    pub driver_waker: Option<Waker>,
    /// The callers that wait for the replies to a query.
    pub query_wakers: Vec<(RequestId, Waker)>,
    pub is_flush_requested: bool,
    pub is_closed: bool,
    pub send_error_count: u64,
    discovery_error: Option<String>,
}

/// Passes the result of one request from the driver task to its caller.
enum CallSlot {
    Waiting(Waker),
    Ready(Result<ServerReply, NoDecision>),
}

/// The caller's side of one request. Dropping it cancels the request and frees its slot.
struct Call<'a> {
    handle: &'a DriverHandle,
    /// The slot index and request ID. `None` before submission and after the result is taken.
    submission: Option<(usize, RequestId)>,
}

impl DriverHandle {
    pub fn new(dispatcher: Dispatcher) -> Self {
        Self {
            state: Mutex::new(DriverState {
                dispatcher,
                call_slots: Slab::new(),
                ready_count: 0,
                driver_waker: None,
                query_wakers: Vec::new(),
                is_flush_requested: false,
                is_closed: false,
                send_error_count: 0,
                discovery_error: None,
            }),
            epoch: Instant::now(),
            flush_completed: Notify::new(),
            is_native_supported: AtomicBool::new(false),
        }
    }

    /// Returns a future that submits the PDU that `encode_pdu` writes when it is first polled, and
    /// resolves to the selected reply.
    pub fn send_request(
        &self,
        encode_pdu: impl Fn(&mut Vec<u8>) -> Result<(), InvalidRequest>,
    ) -> impl Future<Output = Result<ServerReply, Error>> {
        self.send_tracked_request(encode_pdu, |_| ())
    }

    /// Like [`send_request`](Self::send_request), but calls `on_submit` with the request's ID.
    pub fn send_tracked_request(
        &self,
        encode_pdu: impl Fn(&mut Vec<u8>) -> Result<(), InvalidRequest>,
        mut on_submit: impl FnMut(RequestId),
    ) -> impl Future<Output = Result<ServerReply, Error>> {
        let mut call = Call {
            handle: self,
            submission: None,
        };

        poll_fn(move |context| {
            if call.submission.is_some() {
                return call.poll_result(context.waker()).map_err(Error::from);
            }

            ENCODE_BUFFER.with_borrow_mut(|pdu| {
                pdu.clear();
                encode_pdu(pdu)?;
                let (slot_index, request_id) = self.submit_pdu(pdu, context.waker())?;
                call.submission = Some((slot_index, request_id));
                on_submit(request_id);
                Poll::Pending
            })
        })
    }

    /// Submits the amendment that `encode_pdu` writes, and discards its result.
    pub fn send_unawaited_amendment(
        &self,
        encode_pdu: impl Fn(&mut Vec<u8>) -> Result<(), InvalidRequest>,
    ) {
        // The first poll submits it, and the dispatcher sends a cancelled amendment.
        let _ = pin!(self.send_request(encode_pdu)).poll(&mut Context::from_waker(Waker::noop()));
    }

    pub fn queue_sample(&self, sample: Sample) {
        let now = self.now();
        let mut state = self.state.lock();
        state.dispatcher.queue_sample(now, sample);
        unlock_and_wake_driver(state);
    }

    /// Waits until the driver task has sent the queued samples and the pending completion
    /// retransmissions. If no server is known, the samples stay queued.
    pub async fn flush_pending(&self) {
        // Created before the flush is requested, so that the notification cannot be missed.
        let flush_completed = self.flush_completed.notified();
        {
            let mut state = self.state.lock();
            if state.is_closed {
                return;
            }
            state.is_flush_requested = true;
            unlock_and_wake_driver(state);
        }
        flush_completed.await;
    }

    pub fn set_servers(&self, servers: &[Server]) {
        let mut state = self.state.lock();
        state.dispatcher.set_servers(servers);
        self.publish_native_support(&state);
        unlock_and_wake_driver(state);
    }

    pub fn set_discovery_error(&self, error: Option<String>) {
        self.state.lock().discovery_error = error;
    }

    pub fn has_servers(&self) -> bool {
        self.state.lock().dispatcher.has_servers()
    }

    /// If every server is unresponsive, returns the error that a request would be expected to get.
    pub fn get_outage_cause(&self) -> Option<NoDecision> {
        let dispatcher = &self.state.lock().dispatcher;
        if !dispatcher.is_fleet_unresponsive() {
            None
        } else if dispatcher.has_servers() {
            Some(dispatcher.get_timeout_cause())
        } else {
            Some(NoDecision::NoServers)
        }
    }

    #[inline]
    pub fn is_native_supported(&self) -> bool {
        self.is_native_supported.load(Relaxed)
    }

    /// Updates [`is_native_supported`](Self::is_native_supported) after an input to the dispatcher.
    pub(super) fn publish_native_support(&self, state: &DriverState) {
        let is_supported = state.dispatcher.get_native_support() == NativeSupport::Supported;
        if is_supported != self.is_native_supported() {
            self.is_native_supported.store(is_supported, Relaxed);
        }
    }

    pub fn get_native_support(&self) -> NativeSupport {
        self.state.lock().dispatcher.get_native_support()
    }

    pub fn collect_stats(&self) -> Stats {
        let state = self.state.lock();
        Stats {
            send_errors: state.send_error_count,
            discovery_error: state.discovery_error.clone(),
            ..state.dispatcher.stats()
        }
    }

    /// Makes the driver task flush and exit.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        unlock_and_wake_driver(state);
    }

    /// Returns the current time on the dispatcher's clock.
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// Submits `pdu` to the dispatcher, and returns the call's slot index and request ID.
    fn submit_pdu(&self, pdu: &[u8], waker: &Waker) -> Result<(usize, RequestId), NoDecision> {
        let now = self.now();
        let waker = waker.clone();

        let mut state = self.state.lock();
        if state.is_closed {
            return Err(NoDecision::Closed);
        }
        let slot_index = state.call_slots.vacant_key();
        let request_id = state
            .dispatcher
            .submit_request(now, slot_index as u64, pdu)?;
        state.call_slots.insert(CallSlot::Waiting(waker));
        unlock_and_wake_driver(state);

        Ok((slot_index, request_id))
    }
}

impl DriverState {
    /// Moves the dispatcher's outcomes into their slots. Appends the callers' wakers to `wakers`,
    /// to be woken after the lock is released.
    pub fn publish_outcomes(&mut self, wakers: &mut Vec<Waker>) {
        while let Some(outcome) = self.dispatcher.poll_outcome() {
            self.call_slots[outcome.tag as usize].set_result(outcome.result, wakers);
            self.ready_count += 1;
        }
        if self.dispatcher.take_query_reply_flag() {
            wakers.extend(self.query_wakers.drain(..).map(|(_, waker)| waker));
        }
    }

    /// Fails every waiting call with [`NoDecision::Closed`], and appends its waker to `wakers`.
    pub fn fail_waiting_calls(&mut self, wakers: &mut Vec<Waker>) {
        for (_, slot) in &mut self.call_slots {
            if matches!(slot, CallSlot::Waiting(_)) {
                slot.set_result(Err(NoDecision::Closed), wakers);
                self.ready_count += 1;
            }
        }
    }

    pub fn release_excess_capacity(&mut self) {
        capacity::shrink_slab(&mut self.call_slots);
    }

    fn remove_slot(&mut self, slot_index: usize) -> CallSlot {
        let slot = self.call_slots.remove(slot_index);
        self.ready_count -= usize::from(matches!(slot, CallSlot::Ready(_)));
        if self.call_slots.is_empty() {
            self.release_excess_capacity();
        }
        slot
    }
}

impl CallSlot {
    fn set_result(&mut self, result: Result<ServerReply, NoDecision>, wakers: &mut Vec<Waker>) {
        if let Self::Waiting(waker) = std::mem::replace(self, Self::Ready(result)) {
            wakers.push(waker);
        }
    }
}

impl Call<'_> {
    /// Takes the result if it is ready. Otherwise stores `waker` in the slot.
    fn poll_result(&mut self, waker: &Waker) -> Poll<Result<ServerReply, NoDecision>> {
        let Some((slot_index, _)) = self.submission else {
            return Poll::Pending;
        };

        let mut state = self.handle.state.lock();
        if let CallSlot::Waiting(stored_waker) = &mut state.call_slots[slot_index] {
            stored_waker.clone_from(waker);
            return Poll::Pending;
        }

        self.submission = None;
        match state.remove_slot(slot_index) {
            CallSlot::Ready(result) => Poll::Ready(result),
            CallSlot::Waiting(_) => Poll::Pending,
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if let Some((slot_index, request_id)) = self.submission {
            let mut state = self.handle.state.lock();
            state.dispatcher.cancel_request(request_id);
            let slot = state.remove_slot(slot_index);

            // Dropping the slot's waker can run arbitrary code, so the lock is released first.
            drop(state);
            drop(slot);
        }
    }
}

/// Releases the lock, then wakes the driver task if it is idle.
pub(super) fn unlock_and_wake_driver(mut state: MutexGuard<DriverState>) {
    let driver_waker = state.driver_waker.take();
    drop(state);

    if let Some(waker) = driver_waker {
        waker.wake();
    }
}
