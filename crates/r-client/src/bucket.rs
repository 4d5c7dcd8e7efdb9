//! A rate limit bucket as the caller describes it.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use smallvec::SmallVec;

use crate::calendar::{Period, TimeZone};
use crate::token_count::TokenCount;
use crate::window::{Nanos, PackedU64, Window};

/// A named rate limit, and the cost of one call against it.
///
/// The cost is one token unless [`tokens`](Self::tokens) sets another. The fleet grants at most
/// `limit` tokens in any interval of length `window`. All callers that use the same name, limit and
/// window share one count, including the vendor's official clients. Only a hash of the name is sent
/// to the servers, unless the client has [`report_keys`](crate::Builder::report_keys). Limits and
/// costs go up to 2^53, and windows up to 366 days.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub(crate) name: SmallVec<u8, 48>,
    pub(crate) limit: u64,
    pub(crate) window: Window,
    pub(crate) tokens: u64,
    /// Zero if the bucket has no lockout.
    pub(crate) block_duration: Nanos,
    /// Whether the bucket ID is computed without `limit`.
    pub(crate) id_excludes_limit: bool,
    pub(crate) on_outage: OnOutage,
    pub(crate) is_name_hidden: bool,
}

/// How [`Client::admit`](crate::Client::admit) decides a bucket that the fleet cannot decide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum OnOutage {
    /// Grants without counting, then or later (fail open). Suits limits on traffic volume.
    Allow,
    /// Refuses (fail closed). Suits limits that protect accounts.
    Refuse,
    /// Counts in this client only, against the full limit. The count starts from the fleet's latest
    /// reply. Grants that are made during an outage are written back to the fleet afterwards.
    #[default]
    DecideLocally,
}

impl Bucket {
    /// Creates a bucket that grants at most `limit` tokens in any `window`.
    pub fn new(name: impl AsRef<[u8]>, limit: u64, window: Duration) -> Self {
        Self::with_window(name.as_ref(), limit, Window::Sliding(window.into()))
    }

    /// Creates a bucket that grants at most `limit` tokens in each calendar `period`, and is empty
    /// again when the next one starts. Periods follow this host's clock, in UTC unless
    /// [`time_zone`](Self::time_zone) sets another zone.
    pub fn calendar(name: impl AsRef<[u8]>, limit: u64, period: Period) -> Self {
        let window = Window::Calendar {
            period,
            time_zone: TimeZone::UTC,
            unix_ms: PackedU64(0),
        };
        Self::with_window(name.as_ref(), limit, window)
    }

    #[inline]
    pub(crate) fn with_window(name: &[u8], limit: u64, window: Window) -> Self {
        Self {
            name: SmallVec::from(name),
            limit,
            window,
            tokens: 1,
            block_duration: Nanos::default(),
            id_excludes_limit: false,
            on_outage: OnOutage::default(),
            is_name_hidden: false,
        }
    }

    /// Creates a bucket that grants at most `limit` tokens in any second.
    pub fn per_second(name: impl AsRef<[u8]>, limit: u64) -> Self {
        Self::new(name, limit, Duration::from_secs(1))
    }

    /// Creates a bucket that grants at most `limit` tokens in any minute.
    pub fn per_minute(name: impl AsRef<[u8]>, limit: u64) -> Self {
        Self::new(name, limit, Duration::from_mins(1))
    }

    /// Creates a bucket that grants at most `limit` tokens in any hour.
    pub fn per_hour(name: impl AsRef<[u8]>, limit: u64) -> Self {
        Self::new(name, limit, Duration::from_hours(1))
    }

    /// Creates a bucket that grants at most `limit` tokens in any 24 hours.
    pub fn per_day(name: impl AsRef<[u8]>, limit: u64) -> Self {
        Self::new(name, limit, Duration::from_hours(24))
    }

    /// Sets the cost of a call in tokens. It is also the total to refund, the real usage to settle,
    /// and the amount to record or credit.
    #[must_use]
    pub fn tokens(self, tokens: impl TokenCount) -> Self {
        let tokens = tokens.try_into().unwrap_or(u64::MAX);
        Self { tokens, ..self }
    }

    /// Sets the time zone of a [calendar](Self::calendar) bucket, which is part of its identity.
    /// Other buckets have none, and are not changed.
    #[must_use]
    pub fn time_zone(mut self, zone: TimeZone) -> Self {
        if let Window::Calendar { time_zone, .. } = &mut self.window {
            *time_zone = zone;
        }
        self
    }

    /// Adds a lockout: once the bucket has refused a cost as over the limit, it refuses every call
    /// for `duration`, even after its window has emptied. Further attempts do not extend that, and
    /// [`Client::reset`](crate::Client::reset) ends it. A `duration` of zero means no lockout.
    ///
    /// The count is shared with the same bucket without a lockout, which ignores the lockout.
    #[must_use]
    pub fn block_for(self, duration: Duration) -> Self {
        Self {
            block_duration: duration.into(),
            ..self
        }
    }

    /// Identifies the bucket by its name and window only, so that changing the limit keeps the
    /// count. The official clients cannot address such a bucket.
    #[must_use]
    pub fn keep_count_across_limits(self) -> Self {
        Self {
            id_excludes_limit: true,
            ..self
        }
    }

    /// Sets how [`Client::admit`](crate::Client::admit) decides this bucket when the fleet gives no
    /// decision, or when the tenant has no capacity for it.
    #[must_use]
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { on_outage, ..self }
    }

    /// Excludes the bucket from [`report_keys`](crate::Builder::report_keys). Use it if the name
    /// contains a secret.
    #[must_use]
    pub fn hide_name(self) -> Self {
        Self {
            is_name_hidden: true,
            ..self
        }
    }

    /// Returns the bucket's name.
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Returns the maximum number of tokens granted in one window.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Returns the length of the sliding window, the [longest length](Period::max_duration) of the
    /// calendar period, or the time to live of the lease.
    pub fn window(&self) -> Duration {
        match self.period() {
            Some((period, _)) => period.max_duration(),
            None => self.window.get_token_lifetime(),
        }
    }

    /// Returns the period and time zone of a [calendar](Self::calendar) bucket.
    #[inline]
    pub fn period(&self) -> Option<(Period, TimeZone)> {
        match self.window {
            Window::Calendar {
                period, time_zone, ..
            } => Some((period, time_zone)),
            _ => None,
        }
    }

    /// Returns the duration of the [lockout](Self::block_for), if the bucket has one.
    #[inline]
    pub fn block_duration(&self) -> Option<Duration> {
        (!self.block_duration.is_zero()).then(|| self.block_duration.into())
    }

    /// Returns whether the bucket was converted from a [`Lease`](crate::Lease).
    #[inline]
    pub fn is_lease(&self) -> bool {
        matches!(self.window, Window::Lease(_))
    }

    /// Returns the limit if it is part of the bucket's identity.
    pub(crate) fn get_identity_limit(&self) -> Option<u64> {
        (!self.id_excludes_limit).then_some(self.limit)
    }

    /// Returns a value that is equal for buckets that share one count.
    #[inline]
    pub(crate) fn get_identity(&self) -> (&[u8], Window, Option<u64>) {
        (
            &self.name,
            self.window.to_identity(),
            self.get_identity_limit(),
        )
    }

    /// Returns whether the cost exceeds the limit, so that no wait can lead to a grant. A limit of
    /// zero refuses even a cost of zero.
    pub(crate) fn is_cost_above_limit(&self) -> bool {
        self.tokens.max(1) > self.limit
    }
}

/// Returns `buckets` with each calendar bucket set to the period that contains `grant_unix_ms`. A
/// call does this once, so that all of its steps use the same period.
pub(crate) fn select_periods(
    buckets: &[Bucket],
    grant_unix_ms: u64,
    now_unix_ms: u64,
) -> Cow<'_, [Bucket]> {
    let mut buckets = Cow::from(buckets);
    if has_calendar_bucket(&buckets) {
        for bucket in buckets.to_mut() {
            bucket.window.select_period(grant_unix_ms, now_unix_ms);
        }
    }
    buckets
}

pub(crate) fn has_calendar_bucket(buckets: &[Bucket]) -> bool {
    buckets.iter().any(|bucket| bucket.period().is_some())
}

/// Returns the distinct `buckets`, each with the sum of its costs.
pub(crate) fn merge_duplicates(buckets: &[Bucket]) -> Vec<Bucket> {
    let mut merged: Vec<Bucket> = Vec::new();
    for bucket in buckets {
        let identity = bucket.get_identity();
        match merged
            .iter_mut()
            .find(|other| other.get_identity() == identity)
        {
            Some(first) => first.tokens = first.tokens.saturating_add(bucket.tokens),
            None => merged.push(bucket.clone()),
        }
    }
    merged
}

/// Returns the leases among `buckets`.
pub(crate) fn select_leases(buckets: &[Bucket]) -> Vec<Bucket> {
    let leases = buckets.iter().filter(|bucket| bucket.is_lease());
    leases.cloned().collect()
}

/// Returns whether a grant of `buckets` takes a slot of any lease.
pub(crate) fn takes_lease(buckets: &[Bucket]) -> bool {
    buckets
        .iter()
        .any(|bucket| bucket.is_lease() && bucket.tokens > 0)
}

/// Omits the name, which often contains an IP address or a credential.
impl fmt::Debug for Bucket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Bucket")
            .field("limit", &self.limit)
            .field("window", &self.window())
            .field("tokens", &self.tokens)
            .finish_non_exhaustive()
    }
}
