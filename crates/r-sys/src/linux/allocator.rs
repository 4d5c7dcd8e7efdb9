//! Tuning of glibc's allocator so that freed memory returns to the operating system.

/// Sets `M_MMAP_THRESHOLD` to 16 KiB. Each allocation of that size or more then has its own memory
/// mapping, so resizing a table does not fragment the heap. Does nothing without glibc.
pub fn lower_mmap_threshold() {
    // SAFETY: `mallopt` takes no pointers and acquires the allocator's lock itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 10);
    }
}

/// Calls `malloc_trim` to release the free pages inside the heap, which glibc otherwise retains.
/// Does nothing without glibc.
pub fn trim_heap() {
    // SAFETY: `malloc_trim` takes no pointers and acquires the allocator's lock itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
