//! Keeps a long transfer from monopolizing the async thread or its CPU core.

use std::cell::Cell;
use std::time::Instant;

use r_fleet::PeerResponse;

use crate::runtime::{Core, clock};

/// A chunk of this size or more is taken to be part of a CPU-bound transfer.
const MIN_BULK_CHUNK_BYTES: usize = 16 << 10;
/// After a yield, a transfer keeps the core for the yield's duration divided by this. With three
/// overloaded nodes on one core, a divisor of 8 let clients overrun exports, and 2 did not.
const URGENT_YIELD_TIME_DIVISOR: u32 = 2;
/// The divisor on a node that serves without shedding. With 2, the repairs that follow a spike
/// overloaded three nodes on one core again.
const RELAXED_YIELD_TIME_DIVISOR: u32 = 16;

thread_local! {
    /// No transfer on this thread yields the core before this time.
    static NEXT_YIELD_AT: Cell<Instant> = Cell::new(Instant::now());
}

/// Transfers must compete with the UDP workers for a busy core while the node is not serving, is
/// cold or sheds load.
fn select_yield_time_divisor(Core { engine, fleet, .. }: &Core) -> u32 {
    if !fleet.may_serve(clock::monotonic_now()) || fleet.is_cold() || engine.is_shedding() {
        URGENT_YIELD_TIME_DIVISOR
    } else {
        RELAXED_YIELD_TIME_DIVISOR
    }
}

/// Whether `response` is part of a transfer that keeps a core busy.
pub fn is_bulk_chunk(response: &PeerResponse) -> bool {
    matches!(response, PeerResponse::Chunk(chunk, _) if chunk.len() >= MIN_BULK_CHUNK_BYTES)
}

/// Yields to the other tasks on this thread, which include the other peers' heartbeats.
///
/// After a bulk chunk it also yields the core, because the kernel would keep a UDP worker
/// waiting for milliseconds. A [`YieldBudget`](crate::runtime::YieldBudget) does not fit here: it
/// would count the time spent waiting for the network as work, and so yield after heartbeats too.
pub async fn yield_after_response(core: &Core, was_bulk_chunk: bool) {
    if was_bulk_chunk {
        yield_core_if_due(select_yield_time_divisor(core));
    }
    tokio::task::yield_now().await;
}

/// Yields the core, and then keeps it for a fraction of the time that the yield took.
///
/// A saturated worker keeps the core for its whole time slice. At one chunk per slice, a transfer
/// would fall behind the operations that it must include.
fn yield_core_if_due(yield_time_divisor: u32) {
    let yielded_at = Instant::now();
    if yielded_at >= NEXT_YIELD_AT.get() {
        std::thread::yield_now();
        let resumed_at = Instant::now();
        NEXT_YIELD_AT.set(resumed_at + (resumed_at - yielded_at) / yield_time_divisor);
    }
}
