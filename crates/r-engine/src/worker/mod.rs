//! The packet path: open, deduplicate, decide, seal. Each step has a module of that name.
//!
//! Under overload, the first step sheds some datagrams (`shed.rs` decides how many), and requests
//! that have waited too long are dropped before the third (`expire.rs`). A cold node also
//! defers requests there, until they are replayed (`defer.rs`). A message about heavy
//! hitters goes from the first step to `top.rs`.

mod decide;
mod deduplicate;
mod defer;
mod expire;
mod open;
mod prefetcher;
mod seal;
mod shed;
mod top;

use std::ops::ControlFlow;
use std::sync::Arc;

use r_wire::{Message, NonceSequence};
use smallvec::SmallVec;

use decide::Decider;
use deduplicate::deduplicate_datagram;
use defer::ReplayGate;
use expire::ExpiryFilter;
use open::{DropCause, open_datagram};
use prefetcher::{Prefetcher, prefetch_window_entries};
use seal::{PendingReply, Sealer};
use shed::Shedder;
use top::TopResponder;

use crate::decide::ResourceRef;
use crate::engine::Engine;
use crate::outcome::Outcome;
use crate::overload::QueueSample;
use crate::time::{LocalTime, Now};

/// The number of datagrams that are opened before any of them is decided, so that their cache
/// misses overlap. A group size of 32 was no faster.
const GROUP_SIZE: usize = 16;
/// Shed datagrams do not count toward the size of a group, but this many end it.
const MAX_SHED_PER_GROUP: usize = 256;

/// One thread's handle to an [`Engine`], with the buffers that the thread reuses.
pub struct Worker {
    engine: Arc<Engine>,
    index: usize,
    /// The resources of all requests in the current group.
    resources: Vec<ResourceRef>,
    prefetcher: Prefetcher,
    decider: Decider,
    sealer: Sealer,
    shedder: Shedder,
    expiry_filter: ExpiryFilter,
    replay_gate: ReplayGate,
    top_responder: TopResponder,
    /// Whether the last queue sample was not drained.
    has_backlog: bool,
}

impl Worker {
    /// Creates the worker with the given `index`. It seals replies with nonces from `nonces`.
    ///
    /// # Panics
    ///
    /// Panics if `index` is not below [`Settings::worker_count`](crate::Settings::worker_count).
    pub fn new(engine: Arc<Engine>, index: usize, nonces: NonceSequence) -> Self {
        let worker_count = engine.worker_count();
        assert!(
            index < worker_count,
            "worker index {index} is out of range for worker_count {worker_count}"
        );
        Self {
            index,
            resources: Vec::new(),
            prefetcher: Prefetcher::default(),
            decider: Decider::default(),
            sealer: Sealer::new(engine.server_id, nonces),
            shedder: Shedder::default(),
            expiry_filter: ExpiryFilter::default(),
            replay_gate: ReplayGate::default(),
            top_responder: TopResponder::default(),
            has_backlog: false,
            engine,
        }
    }

    /// Passes the state of this worker's socket queue to overload control. Call it before each
    /// [`handle_queued_datagrams`](Self::handle_queued_datagrams), and periodically while idle.
    #[inline]
    pub fn observe_queue(&mut self, sample: QueueSample, now: LocalTime) {
        self.has_backlog = !sample.is_drained;
        self.shedder
            .observe_queue(&self.engine, self.index, sample, now);
    }

    /// Returns whether a request that arrived at `arrived_at` has probably passed its deadline
    /// although this worker is not overloaded, which means that the worker was paused.
    #[inline]
    pub fn has_overdue_backlog(&self, arrived_at: LocalTime, now: LocalTime) -> bool {
        now >= arrived_at + self.shedder.deadlines.deadline_us()
            && !self.shedder.controller.is_overloaded()
    }

    /// Sets whether the node is *cold*: it may lack counts that its peers have. The worker then
    /// decides a request only when its client replays it, and marks its replies.
    #[inline]
    pub fn set_cold(&mut self, is_cold: bool) {
        self.replay_gate.is_cold = is_cold;
    }

    /// Returns whether, since the last call, a client has reported that another server decided a
    /// request that this node deferred.
    #[inline]
    pub fn take_completion_flag(&mut self) -> bool {
        std::mem::take(&mut self.replay_gate.has_seen_completion)
    }

    /// Handles `datagrams`, which have not waited in a queue, in order. Decrypts them in place.
    ///
    /// Each datagram has a tag, such as its source address. `send` is called with each reply and
    /// the tag of the datagram that caused it, and must not call into the engine.
    pub fn handle_datagrams<'d, T: Copy>(
        &mut self,
        now: Now,
        datagrams: impl IntoIterator<Item = (T, &'d mut [u8])>,
        send: impl FnMut(T, &[u8]),
    ) {
        let datagrams = datagrams
            .into_iter()
            .map(|(tag, datagram)| (tag, now.monotonic, datagram));
        self.handle_queued_datagrams(now, LocalTime::MAX, datagrams, send);
    }

    /// Like [`handle_datagrams`](Self::handle_datagrams), but each datagram also has its arrival
    /// time. A request that has waited for its whole dedup TTL is dropped.
    ///
    /// This node has everything that its peers granted before `synced_until`. A request with a
    /// later deadline is kept, unless this worker is overloaded: its backlog would never shrink.
    pub fn handle_queued_datagrams<'d, T: Copy>(
        &mut self,
        now: Now,
        mut synced_until: LocalTime,
        datagrams: impl IntoIterator<Item = (T, LocalTime, &'d mut [u8])>,
        mut send: impl FnMut(T, &[u8]),
    ) {
        let Self {
            engine,
            index,
            resources,
            prefetcher,
            decider,
            sealer,
            shedder,
            expiry_filter,
            replay_gate,
            top_responder,
            has_backlog,
        } = self;
        if shedder.controller.is_overloaded() {
            synced_until = LocalTime::MAX;
        }
        let keyring = engine.keyring.read().clone();
        let mut datagrams = datagrams.into_iter().peekable();
        let mut group = SmallVec::<_, GROUP_SIZE>::new();
        let mut dropped = SmallVec::<_, GROUP_SIZE>::new();
        let mut shed_tenants = SmallVec::<_, MAX_SHED_PER_GROUP>::new();
        let mut replies = SmallVec::<_, GROUP_SIZE>::new();

        while datagrams.peek().is_some() {
            // 1. Open a group of datagrams.
            group.clear();
            resources.clear();
            let mut top_datagram = None;
            while group.len() + dropped.len() < GROUP_SIZE
                && shed_tenants.len() < MAX_SHED_PER_GROUP
                && let Some((tag, arrived_at, datagram)) = datagrams.next()
            {
                match open_datagram(engine, &keyring, datagram, arrived_at, now, resources) {
                    Ok(opened) => group.push((tag, opened)),
                    Err(DropCause::Shed { tenant_index }) => shed_tenants.push(tenant_index),
                    Err(DropCause::Rejected(outcome)) => dropped.push(outcome),
                    Err(DropCause::Top(datagram)) => {
                        // It ends the group, so that it is handled in order.
                        top_datagram = Some((tag, datagram));
                        break;
                    }
                }
            }

            // Step 4 of the previous group runs here, to overlap with this group's cache misses.
            prefetcher.prefetch_group(engine, &group, resources);
            sealer.seal_replies(replies.drain(..), prefetcher, now, &mut send);
            let arena_load_count = decider.take_arena_load_count();
            decider.prefetches_arena = prefetch_window_entries(engine, resources, arena_load_count);

            let mut state = engine.worker_states[*index].lock();
            shedder.demand.record_rejected(dropped.len());
            for outcome in dropped.drain(..) {
                state.stats.count_datagram(outcome);
            }
            shedder.demand.record_shed(shed_tenants.len());
            for run in shed_tenants.chunk_by(u16::eq) {
                state.stats.count_shed_datagrams(run[0], run.len());
            }
            shed_tenants.clear();

            for (tag, opened) in &group {
                let out = &mut sealer.reply_pdus;
                let start = out.len();

                // 2. Deduplicate.
                if let Message::Native(batch) = &opened.message {
                    decider.native_buffer.find_granted_originals(
                        &engine.dedup,
                        &opened.key.tenant,
                        batch,
                    );
                }
                let outcome = match deduplicate_datagram(engine, opened, now, *has_backlog, out) {
                    ControlFlow::Break(outcome) => {
                        shedder.demand.record_unsheddable(1);
                        outcome
                    }
                    ControlFlow::Continue(_)
                        if expiry_filter.check_expired(opened, synced_until, now.monotonic) =>
                    {
                        shedder.record_new_message(opened, now.monotonic);
                        Outcome::Expired
                    }
                    ControlFlow::Continue(_)
                        if replay_gate.check_deferred(engine, opened, now.monotonic) =>
                    {
                        shedder.record_new_message(opened, now.monotonic);
                        Outcome::Deferred
                    }
                    ControlFlow::Continue(vacant_entry) => {
                        shedder.record_new_message(opened, now.monotonic);

                        // 3. Decide, then record the result for duplicates and for peers.
                        let stats = &mut state.stats;
                        let outcome =
                            decider.decide_message(engine, stats, opened, resources, now, out);
                        let uncharged = decider.get_uncharged_requests(opened, outcome);
                        vacant_entry.insert(engine, *index, opened, uncharged, &out[start..], now);
                        decider.record_in_log(&mut state, opened, outcome, now);
                        outcome
                    }
                };

                state.stats.count_datagram(outcome);
                if out.len() > start && !opened.is_reply_withheld(now.monotonic) {
                    let is_cold = replay_gate.is_reply_cold(opened);
                    replies.push(PendingReply::new(*tag, opened, start..out.len(), is_cold));
                }
            }

            if let Some((tag, datagram)) = &top_datagram {
                let out = &mut sealer.reply_pdus;
                let start = out.len();
                let demand = &mut shedder.demand;
                let outcome =
                    top_responder.handle_message(engine, datagram, demand, now.monotonic, out);
                state.stats.count_datagram(outcome);
                if out.len() > start {
                    replies.push(PendingReply::for_top(*tag, datagram, start..out.len()));
                }
            }
            engine.unlock_worker_state(state, now.monotonic);
        }

        // 4. Seal and send the replies of the last group.
        sealer.seal_replies(replies.drain(..), prefetcher, now, &mut send);
    }
}
