//! Size and index arithmetic that the bucket table and the dedup index share.

/// Maps `rank`, an evenly distributed hash prefix, to the index in `0..home_count` at which probing
/// starts. The mapping preserves order, and `home_count` need not be a power of two.
#[inline]
pub fn compute_home_index(rank: u32, home_count: usize) -> usize {
    ((u64::from(rank) * home_count as u64) >> u32::BITS) as usize
}

/// Returns the smallest capacity above `len` of the form `growth_factor ^ (n + phase)`, where `n`
/// is an integer.
///
/// Shards fill at the same rate. A different `phase` in `0.0..1.0` for each keeps them from all
/// growing at once.
pub fn compute_next_capacity(len: usize, growth_factor: f64, phase: f64) -> usize {
    let exponent = (((len + 2) as f64).log(growth_factor) - phase).ceil() + phase;
    growth_factor.powf(exponent) as usize
}
