//! The share of a tenant's requests that a node admits, and which requests are in that share.

use r_wire::RequestId;
use serde::{Deserialize, Serialize};

use crate::hash::hash_request_id;

/// A fraction in steps of 1/65,536.
///
/// A request is admitted if a hash of its ID is within the fraction. Every node computes the same
/// hash, so the requests that one fraction admits are a subset of those that a larger one admits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AdmitFraction(
    /// The largest hash that is admitted.
    pub(crate) u16,
);

impl AdmitFraction {
    /// Admits every request.
    pub const ALL: Self = Self(u16::MAX);

    const STEP_COUNT: f64 = 65_536.0;

    /// Converts `share`. The result is at least one step and at most [`ALL`](Self::ALL).
    pub(crate) fn from_share(share: f64) -> Self {
        Self((share * Self::STEP_COUNT - 1.0) as u16)
    }

    /// Returns the fraction as a number above 0 and at most 1.
    #[inline]
    pub(crate) fn to_share(self) -> f64 {
        (f64::from(self.0) + 1.0) / Self::STEP_COUNT
    }

    #[inline]
    pub(crate) fn admits(self, request_id: RequestId) -> bool {
        self == Self::ALL || hash_request_id(request_id) <= self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequential_ids_are_admitted_in_proportion_to_the_fraction() {
        for shift in [0, 32, 64, 112] {
            let admitted_count = (0..40_000_u128)
                .map(|counter| RequestId((counter << shift).to_le_bytes()))
                .filter(|&id| AdmitFraction::from_share(0.25).admits(id))
                .count();
            assert!(admitted_count.abs_diff(10_000) < 400, "shift {shift}");
        }
    }

    #[test]
    fn share_out_of_range_saturates() {
        assert_eq!(AdmitFraction::from_share(1.0), AdmitFraction::ALL);
        assert_eq!(AdmitFraction::from_share(f64::INFINITY), AdmitFraction::ALL);
        assert!(AdmitFraction::from_share(0.0).to_share() > 0.0);
    }
}
