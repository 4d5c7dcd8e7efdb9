//! Stateless pseudorandom numbers, so that a request can be reconstructed from its serial number.

/// The SplitMix64 function: a distinct, uniformly distributed output for each `seed`.
pub fn splitmix64(seed: u64) -> u64 {
    let value = seed.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

/// Returns a uniformly distributed index below `count`, determined by `seed`.
pub fn choose_index(count: u64, seed: u64) -> u64 {
    ((u128::from(splitmix64(seed)) * u128::from(count)) >> 64) as u64
}

/// How a RESP or HTTP connection chooses the key of each request.
#[derive(Clone, Copy)]
pub enum KeyOrder {
    /// Keys 0, 1, 2 and so on, for filling a server.
    Sequential,
    /// Uniformly random keys below `key_count`.
    Random { key_count: u64 },
}

impl KeyOrder {
    /// Returns the key at `position` in this order.
    pub fn choose_key(self, position: u64) -> u64 {
        match self {
            Self::Sequential => position,
            Self::Random { key_count } => choose_index(key_count, position),
        }
    }
}
