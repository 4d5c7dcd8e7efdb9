//! What one call asks to count, the result, and the interface of the backend that counts it.

use std::ops::Range;
use std::time::Duration;

use r_client::Bucket;
use smallvec::SmallVec;
use tonic::Status;

/// The longest domain that is used as a label. It must leave a datagram enough space for buckets.
const MAX_LABEL_BYTES: usize = 64;

/// Stores the counts. The product's backend is [`FleetBackend`](crate::fleet::FleetBackend), and
/// the benchmark has others.
pub trait Backend: Send + Sync + 'static {
    /// Counts `charges`, and returns the usage of each of their buckets.
    fn apply_charges(
        &self,
        charges: &Charges,
    ) -> impl Future<Output = Result<Usages, Status>> + Send;
}

/// The buckets of all limits that a call has matched.
#[derive(Clone, Default)]
pub struct Charges {
    /// Each with its cost. For negative hits that cost is zero.
    pub buckets: SmallVec<Bucket, 1>,
    /// The cost of each of `buckets`.
    pub costs: SmallVec<u64, 2>,
    /// Whether each of `buckets` has `on_outage: refuse`.
    pub(crate) refuses_on_outage: SmallVec<bool, 8>,
    /// One for each descriptor that has a bucket.
    pub(crate) groups: SmallVec<Group, 2>,
    /// The indexes of the buckets that are charged even if they or the call are over the limit,
    /// in ascending order.
    pub(crate) forced_indexes: Vec<usize>,
    /// The buckets with negative hits, each with the number of tokens to subtract.
    pub(crate) credits: Vec<Bucket>,
    /// The call's domain, or empty if it exceeds `MAX_LABEL_BYTES`.
    domain: SmallVec<u8, 24>,
}

/// The buckets of one descriptor.
#[derive(Clone)]
pub(crate) struct Group {
    pub role: Role,
    pub bucket_indexes: Range<usize>,
}

/// The effect of a descriptor that is over its limit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// It refuses the call.
    Enforced,
    /// It refuses the call if every other descriptor with this role is over its limit too.
    Quota,
    /// It has no effect. For the other quota descriptors, it is one that is within its limit.
    ShadowQuota,
    /// It has no effect.
    Shadow,
    /// It has negative hits, and has no effect.
    Credit,
}

/// The state of one bucket after a call.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Whether the cost did not fit.
    pub is_over: bool,
    /// The tokens that remain.
    pub remaining: u64,
    /// If `is_over`, the time until the cost fits, and otherwise until the count is zero. `None`
    /// stands for the whole window.
    pub reset_after: Option<Duration>,
}

/// The usage of each of [`Charges::buckets`].
pub type Usages = SmallVec<Usage, 2>;

impl Charges {
    pub(crate) fn for_domain(domain: &[u8]) -> Self {
        let mut charges = Self::default();
        if domain.len() <= MAX_LABEL_BYTES {
            charges.domain.extend_from_slice_copy(domain);
        }
        charges
    }

    /// Returns the label under which the fleet counts and lists the buckets.
    pub(crate) fn get_label(&self) -> &str {
        let domain = str::from_utf8(&self.domain).ok();
        domain
            .filter(|domain| !domain.is_empty())
            .unwrap_or("envoy")
    }

    /// Returns whether the call as a whole is over the limit.
    pub(crate) fn is_refused(&self, usages: &[Usage]) -> bool {
        let mut has_quota = false;
        let mut has_available_quota = false;
        for group in &self.groups {
            match group.role {
                Role::Enforced if group.is_over(usages) => return true,
                Role::Quota => {
                    has_quota = true;
                    has_available_quota |= !group.is_over(usages);
                }
                Role::ShadowQuota => has_available_quota = true,
                Role::Enforced | Role::Shadow | Role::Credit => {}
            }
        }
        has_quota && !has_available_quota
    }

    /// Returns the indexes of the buckets of each descriptor that is within all of its limits.
    pub(crate) fn list_passing_indexes(&self, usages: &[Usage]) -> Vec<usize> {
        self.groups
            .iter()
            .filter(|group| !group.is_over(usages))
            .flat_map(|group| group.bucket_indexes.clone())
            .collect()
    }

    /// Returns the indexes of the buckets that have a cost which must not count: it is not forced,
    /// and the call or its descriptor is over the limit.
    pub(crate) fn list_uncounted_indexes(&self, usages: &[Usage]) -> Vec<usize> {
        let is_refused = self.is_refused(usages);
        self.groups
            .iter()
            .filter(|group| is_refused || group.is_over(usages))
            .flat_map(|group| group.bucket_indexes.clone())
            .filter(|&index| {
                self.costs[index] > 0 && self.forced_indexes.binary_search(&index).is_err()
            })
            .collect()
    }

    pub(crate) fn select_buckets(&self, indexes: &[usize]) -> Vec<Bucket> {
        indexes
            .iter()
            .map(|&index| self.buckets[index].clone())
            .collect()
    }
}

impl Group {
    fn is_over(&self, usages: &[Usage]) -> bool {
        usages[self.bucket_indexes.clone()]
            .iter()
            .any(|usage| usage.is_over)
    }
}
