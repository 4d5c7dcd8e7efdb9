//! A size-class allocator for the window entries of one shard's buckets.
//!
//! A client that calls repeatedly typically has a bucket with a few entries. In the arena such a
//! bucket needs no heap allocation of its own and no additional pointer indirection.

use crate::bucket::{MAX_WINDOW_ENTRIES, PackedWindowEntry};

/// The block capacity of each size class, in window entries. Each is about a third to a half larger
/// than the previous one, which limits internal fragmentation.
const CLASS_CAPACITIES: [u8; 14] = [
    2,
    3,
    4,
    6,
    8,
    12,
    16,
    24,
    32,
    48,
    68,
    96,
    128,
    MAX_WINDOW_ENTRIES as u8,
];
/// The number of bits that a [`BlockHandle`] uses for the length.
const LEN_BITS: u32 = u8::BITS;
/// The number of entries that the remaining bits of a [`BlockHandle`] can address.
const MAX_ARENA_ENTRIES: usize = 1 << (u32::BITS - LEN_BITS);

/// For each entry count, the smallest size class with sufficient capacity.
const CLASS_BY_LEN: [u8; MAX_WINDOW_ENTRIES + 1] = {
    let mut classes = [0; MAX_WINDOW_ENTRIES + 1];
    let mut len = 1;
    while len <= MAX_WINDOW_ENTRIES {
        let class = classes[len - 1];
        classes[len] = class + (len > CLASS_CAPACITIES[class as usize] as usize) as u8;
        len += 1;
    }
    classes
};

/// The start index and the length of one bucket's entries in an [`Arena`], packed into 32 bits.
#[derive(Clone, Copy)]
pub struct BlockHandle(pub u32);

impl BlockHandle {
    #[inline]
    fn start(self) -> usize {
        self.0 as usize >> LEN_BITS
    }

    #[inline]
    pub fn len(self) -> usize {
        usize::from(self.0 as u8)
    }
}

/// A contiguous buffer that is divided into blocks of window entries.
#[derive(Default)]
pub struct Arena {
    entries: Vec<PackedWindowEntry>,
    /// For each size class, the start indexes of its free blocks.
    free_lists: Box<[Vec<u32>; CLASS_CAPACITIES.len()]>,
    /// The total capacity of the free blocks.
    free_capacity: usize,
}

impl Arena {
    #[inline]
    pub fn get(&self, block: BlockHandle) -> &[PackedWindowEntry] {
        &self.entries[block.start()..][..block.len()]
    }

    /// Stores `entries`, and either reuses or frees `old_block`. Returns `None` if the arena would
    /// exceed [`MAX_ARENA_ENTRIES`].
    #[inline]
    pub fn store_entries(
        &mut self,
        entries: impl ExactSizeIterator<Item = PackedWindowEntry>,
        old_block: Option<BlockHandle>,
    ) -> Option<BlockHandle> {
        let len = entries.len();
        let start = match old_block {
            Some(old) if CLASS_BY_LEN[old.len()] == CLASS_BY_LEN[len] => old.start(),
            _ => self.reallocate_block(old_block, len)?,
        };
        for (slot, entry) in self.entries[start..][..len].iter_mut().zip(entries) {
            *slot = entry;
        }
        Some(BlockHandle((start << LEN_BITS | len) as u32))
    }

    pub fn free_block(&mut self, block: BlockHandle) {
        self.free_lists[usize::from(CLASS_BY_LEN[block.len()])].push(block.start() as u32);
        self.free_capacity += get_block_capacity(block.len());
    }

    /// Returns whether more than a quarter of the buffer is in free blocks.
    pub fn is_fragmented(&self) -> bool {
        self.allocated_capacity() * 4 < self.entries.len() * 3
    }

    /// Returns the total capacity of the blocks that are in use.
    pub fn allocated_capacity(&self) -> usize {
        self.entries.len() - self.free_capacity
    }

    /// Frees `old_block`, allocates a block for `len` entries and returns its start index.
    fn reallocate_block(&mut self, old_block: Option<BlockHandle>, len: usize) -> Option<usize> {
        if let Some(old_block) = old_block {
            self.free_block(old_block);
        }
        if let Some(start) = self.free_lists[usize::from(CLASS_BY_LEN[len])].pop() {
            self.free_capacity -= get_block_capacity(len);
            return Some(start as usize);
        }

        let start = self.entries.len();
        let end = start + get_block_capacity(len);
        if end > MAX_ARENA_ENTRIES {
            return None;
        }
        self.entries.resize(end, PackedWindowEntry::default());
        Some(start)
    }
}

/// Returns the capacity of the block that is allocated for `len` entries.
#[inline]
pub fn get_block_capacity(len: usize) -> usize {
    CLASS_CAPACITIES[usize::from(CLASS_BY_LEN[len])].into()
}
