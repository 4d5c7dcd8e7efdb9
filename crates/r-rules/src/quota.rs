//! A named limit, as reported to HTTP clients.
//!
//! *Quota* is the `RateLimit` header draft's term for it, and is unrelated to a tenant's quotas.

use std::time::Duration;

use http::HeaderValue;
use r_client::{Bucket, Lease, Period};

use crate::config::table::Rule;
use crate::config::values::Rate;

/// The TTL of a slot's lease, which the client renews. It bounds how long a dead process keeps its
/// slots, and is long enough for several renewals to fail.
const SLOT_TTL: Duration = Duration::from_secs(15);

/// One limit of a rule.
#[derive(Clone, Debug)]
pub struct Quota {
    /// `RULE`, or `RULE.WINDOW` if there are several limits, or `RULE.concurrent` for slots beside
    /// a limit. A per-address limit adds `.address`.
    pub name: String,
    pub kind: QuotaKind,
    pub counting: Counting,
    pub rate: Rate,
    /// The rule's `block_for`, or zero if this quota locks nothing out.
    pub block_duration: Duration,
    /// Whether admission only reads the bucket, and the response charges it. See
    /// [`lockout`](crate::lockout).
    pub counts_responses: bool,
    /// This quota's item in the `RateLimit-Policy` header, formatted once.
    pub policy: HeaderValue,
}

/// What selects a quota's bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QuotaKind {
    /// The rule's `key`.
    Key,
    /// The client address. See [`AddressLimit`](crate::AddressLimit).
    Address,
}

/// When a quota's used tokens are freed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counting {
    /// One window after their grant.
    Sliding,
    /// At the end of the period.
    Calendar(Period),
    /// When the request ends.
    Slots,
}

impl Quota {
    /// Creates a quota with a sliding window.
    pub fn new(name: String, kind: QuotaKind, rate: Rate) -> Self {
        Self::with_counting(name, kind, rate, Counting::Sliding)
    }

    pub fn for_slots(name: String, kind: QuotaKind, slot_count: u64) -> Self {
        let rate = Rate {
            limit: slot_count,
            window: SLOT_TTL,
        };
        Self::with_counting(name, kind, rate, Counting::Slots)
    }

    pub fn with_counting(name: String, kind: QuotaKind, rate: Rate, counting: Counting) -> Self {
        let parameter = match counting {
            Counting::Slots => ";qu=\"concurrent-requests\"".to_owned(),
            // These have no constant length.
            Counting::Calendar(Period::Month | Period::Year) => String::new(),
            _ => format!(";w={}", round_up_to_secs(rate.window)),
        };
        let policy = format!("\"{name}\";q={}{parameter}", rate.limit);
        Self {
            policy: to_header_value(policy.as_bytes()),
            name,
            kind,
            counting,
            rate,
            block_duration: Duration::ZERO,
            counts_responses: false,
        }
    }

    /// Returns `name`, with `.lockout` for the second of the two quotas that share one.
    pub fn format_unique_name(&self) -> String {
        let suffix = if self.counts_responses {
            ".lockout"
        } else {
            ""
        };
        format!("{}{suffix}", self.name)
    }

    pub fn counts_slots(&self) -> bool {
        self.counting == Counting::Slots
    }

    /// Returns the bucket `name` with this limit and the cost of `rule`. Its identity excludes the
    /// limit, so a caller keeps its count when its plan or limit changes.
    #[inline]
    pub fn build_bucket(&self, name: &[u8], rule: &Rule) -> Bucket {
        let Rate { limit, window } = self.rate;
        let lockout_name;
        let (name, cost) = if self.counts_responses {
            // Every key part has a `=`, so no other key has this name.
            lockout_name = [name, b"/lockout"].concat();
            (lockout_name.as_slice(), 0)
        } else {
            (name, rule.get_admission_cost())
        };
        let bucket = match self.counting {
            Counting::Sliding => Bucket::new(name, limit, window),
            Counting::Calendar(period) => {
                Bucket::calendar(name, limit, period).time_zone(rule.time_zone.unwrap_or_default())
            }
            Counting::Slots => {
                let lease = Lease::new(name, limit, window).on_outage(rule.on_outage);
                return Bucket::from(lease).hide_name();
            }
        };
        bucket
            .tokens(cost)
            .block_for(self.block_duration)
            .keep_count_across_limits()
            .hide_name()
            .on_outage(rule.on_outage)
    }
}

/// Converts `duration` to whole seconds. It rounds up, so that a client never retries too early.
pub fn round_up_to_secs(duration: Duration) -> u64 {
    duration.as_secs() + u64::from(duration.subsec_nanos() > 0)
}

/// Converts `text`, which must consist of quota names, digits and ASCII punctuation.
pub fn to_header_value(text: &[u8]) -> HeaderValue {
    HeaderValue::from_bytes(text).expect("validated rule names are printable ASCII")
}
