//! Reuses the allocations of evicted blocks.
//!
//! The server's allocator maps each large allocation separately. Faulting in a new block's pages took
//! a tenth of a saturated worker's time.

/// Smaller allocations come from the heap, and are not pooled.
const MIN_POOLED_BYTES: usize = 16 << 10;
const MAX_BUFFER_COUNT: usize = 8;

/// Empty buffers, least recently returned first.
pub struct BufferPool {
    buffers: Vec<Vec<u8>>,
    max_bytes: usize,
}

impl BufferPool {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            buffers: Vec::new(),
            max_bytes,
        }
    }

    /// Returns an empty buffer with a capacity of at least `length`, and less than twice that.
    pub fn take_buffer(&mut self, length: usize) -> Vec<u8> {
        if length < MIN_POOLED_BYTES {
            // The load is low, so the pool's memory is released gradually.
            self.buffers.pop_if(|_| length == 0);
            return Vec::with_capacity(length);
        }

        let capacities = length..2 * length;
        let mut buffers = self.buffers.iter();
        match buffers.rposition(|buffer| capacities.contains(&buffer.capacity())) {
            Some(index) => self.buffers.remove(index),
            // The margin lets a slightly larger block reuse the buffer.
            None => Vec::with_capacity(length + length / 16),
        }
    }

    pub fn return_buffer(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() < MIN_POOLED_BYTES {
            return;
        }
        buffer.clear();
        self.buffers.push(buffer);
        while self.buffers.len() > MAX_BUFFER_COUNT
            || self.buffers.iter().map(Vec::capacity).sum::<usize>() > self.max_bytes
        {
            self.buffers.remove(0);
        }
    }
}
