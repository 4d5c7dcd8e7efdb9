//! Limits DNS amplification: the traffic that queries with a spoofed source address can direct at
//! a victim.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr};

use r_engine::LocalTime;

/// By how many bytes the responses to one network may exceed its queries, per second.
///
/// Half a megabit per second harms no victim, and allows 150 lookups of a three-node fleet with its
/// addresses.
const BUDGET_BYTES_PER_SECOND: usize = 64 << 10;
/// Networks that hash to the same slot share a budget, so spoofed sources cannot grow the table.
const SLOT_COUNT: usize = 1024;

/// The remaining budget of each source network in the current second.
pub struct AmplificationLimiter {
    hasher: RandomState,
    current_second: u64,
    remaining_bytes: Vec<usize>,
}

impl Default for AmplificationLimiter {
    fn default() -> Self {
        Self {
            hasher: RandomState::new(),
            current_second: 0,
            remaining_bytes: vec![BUDGET_BYTES_PER_SECOND; SLOT_COUNT],
        }
    }
}

impl AmplificationLimiter {
    /// Returns the remaining bytes for the network of `source`. The caller subtracts what it uses.
    pub fn get_budget_mut(&mut self, source: IpAddr, now: LocalTime) -> &mut usize {
        let second = now.as_micros() / 1_000_000;
        if second != self.current_second {
            self.current_second = second;
            self.remaining_bytes.fill(BUDGET_BYTES_PER_SECOND);
        }

        let slot_index = self.hasher.hash_one(get_network_key(source)) as usize % SLOT_COUNT;
        &mut self.remaining_bytes[slot_index]
    }
}

/// Returns the /24 or /56 prefix of a public address, which counts as one victim.
///
/// A private address is its own key, because a fleet's clients often share one private prefix.
fn get_network_key(source: IpAddr) -> u128 {
    match source.to_canonical() {
        IpAddr::V4(ip) if ip.is_private() || ip.is_loopback() || is_shared_address_space(ip) => {
            ip.to_bits().into()
        }
        IpAddr::V4(ip) => (ip.to_bits() & !0xff).into(),
        IpAddr::V6(ip) if ip.is_unique_local() => ip.to_bits(),
        IpAddr::V6(ip) => ip.to_bits() >> 72 << 72,
    }
}

/// Whether `ip` is in 100.64.0.0/10, which clusters and overlay networks use as private space.
fn is_shared_address_space(ip: Ipv4Addr) -> bool {
    matches!(ip.octets(), [100, 64..128, ..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_same_network(first: &str, second: &str) -> bool {
        get_network_key(first.parse().unwrap()) == get_network_key(second.parse().unwrap())
    }

    #[test]
    fn public_addresses_share_a_budget_per_prefix() {
        assert!(is_same_network("192.0.2.1", "::ffff:192.0.2.254"));
        assert!(!is_same_network("192.0.2.1", "192.0.3.1"));
        assert!(is_same_network("2001:db8::1", "2001:db8:0:ff::2"));
        assert!(!is_same_network("2001:db8::", "2001:db8:0:100::"));
        assert!(is_same_network("100.128.0.1", "100.128.0.2"));
    }

    #[test]
    fn private_addresses_have_separate_budgets() {
        assert!(!is_same_network("10.0.0.1", "10.0.0.2"));
        assert!(!is_same_network("fd00::1", "fd00::2"));
        assert!(!is_same_network("100.127.0.1", "100.127.0.2"));
    }

    #[test]
    fn budget_is_reset_every_second() {
        let mut limiter = AmplificationLimiter::default();
        let source = IpAddr::from([192, 0, 2, 1]);
        let start = LocalTime::from_micros(5_000_000);

        *limiter.get_budget_mut(source, start) = 0;
        assert_eq!(*limiter.get_budget_mut(source, start + 999_999), 0);
        assert_eq!(
            *limiter.get_budget_mut(source, start + 1_000_000),
            BUDGET_BYTES_PER_SECOND
        );
    }
}
