//! Tests of the stored files, on an engine with a simulated clock.

// Helpers.
mod stored_node;
mod test_node;

// Tests.
mod compaction;
mod log;
mod released_state;
mod snapshot;
