//! Releases the excess capacity that a burst of calls leaves in a collection, even while other
//! calls are in progress.

use std::collections::VecDeque;

use slab::Slab;

/// The capacity, in elements, at or below which a collection is never shrunk.
pub(crate) const RETAINED_CAPACITY: usize = 1024;

/// How many times a collection's capacity must exceed its length before it is shrunk. This is well
/// above the growth factor of 2, so that a steady load does not alternate shrinking and growing.
const SHRINK_RATIO: usize = 8;

/// Returns whether a collection with this `length` and `capacity` should be shrunk.
pub(crate) fn has_excess_capacity(length: usize, capacity: usize) -> bool {
    capacity > RETAINED_CAPACITY.max(SHRINK_RATIO * length)
}

/// Shrinks `slab` if it has excess capacity.
///
/// Only the vacant slots after the last occupied one can be freed. New entries then fill the low
/// indexes, so a later call frees more.
pub(crate) fn shrink_slab<T>(slab: &mut Slab<T>) {
    if has_excess_capacity(slab.len(), slab.capacity()) {
        slab.shrink_to_fit();
    }
}

/// Shrinks `queue` if it has excess capacity.
pub(crate) fn shrink_queue<T>(queue: &mut VecDeque<T>) {
    if has_excess_capacity(queue.len(), queue.capacity()) {
        queue.shrink_to(RETAINED_CAPACITY);
    }
}
