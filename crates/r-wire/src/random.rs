//! Cryptographically secure random bytes.

/// Reads `N` bytes from the operating system's random number generator.
pub(crate) fn generate_random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system random number generator should be available");
    bytes
}
