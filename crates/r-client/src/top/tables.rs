//! The tables and their rows.

use std::cmp::Reverse;
use std::time::Duration;

use r_wire::{BucketBlock, BucketId, BucketKind, ServerId, top as wire};

use super::id::Id;

/// What one server has counted for the tenant in the last minutes. Counts are exact at low rates,
/// and estimates at high ones.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Top {
    /// The buckets that refused the most requests, in descending order of `count`.
    pub refused: Vec<BucketRow>,
    /// The buckets that the most requests checked, in descending order of `count`.
    pub busiest: Vec<BucketRow>,
    /// The guards, in descending order of `refusals` and then of `checks`.
    pub guards: Vec<GuardRow>,
    /// The duration that the counts cover: 4 to 5 minutes, or less after a start.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "window_ms", serialize_with = "serialize_ms")
    )]
    pub window: Duration,
    /// The counts of the whole tenant.
    pub totals: Totals,
    /// The server that was read.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize_server_id"))]
    pub server_id: ServerId,
}

/// The number of a tenant's requests in the window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Totals {
    /// The requests that were granted or refused.
    pub checks: u64,
    /// The requests that were refused, or that would have been without `grant_all`.
    pub refusals: u64,
}

/// A listed bucket. [`Client::reset_row`](crate::Client::reset_row) resets it.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BucketRow {
    /// The bucket's ID.
    pub id: Id,
    /// The bucket's name, if a client has reported it.
    pub name: Option<String>,
    /// The number of requests that it refused, or in [`Top::busiest`] that checked it.
    pub count: u64,
    /// `count` as a fraction, from 0 to 1, of the tenant's refusals or checks.
    pub share: f64,
    /// The metrics label of a recent request.
    pub label: Option<String>,
    /// How its tokens expire.
    pub kind: Kind,
    /// The limit of a recent request.
    pub limit: u64,
    /// The sliding window, the time until the calendar period ends, or the lease's time to live.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "window_ms", serialize_with = "serialize_ms")
    )]
    pub window: Duration,
    /// The bucket's lockout, whether or not it is in effect.
    pub lockout: Option<Lockout>,
}

/// How a bucket's tokens expire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
pub enum Kind {
    /// Each token expires one window after its grant.
    Sliding,
    /// All tokens expire when the calendar period ends.
    Period,
    /// Each token is a lease.
    Lease,
}

/// The [lockout](crate::Bucket::block_for) of a listed bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Lockout {
    /// The ID of the bucket that stores the lockout.
    pub id: Id,
    /// How long a lockout lasts.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "duration_ms", serialize_with = "serialize_ms")
    )]
    pub duration: Duration,
}

/// A listed guard. Guards that share a tracker share a row.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct GuardRow {
    /// The tracker's ID.
    pub id: Id,
    /// The tracker's name, if a client has reported it.
    pub name: Option<String>,
    /// The metrics label of a recent request.
    pub label: Option<String>,
    /// The threshold of a recent request.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "threshold_ms", serialize_with = "serialize_ms")
    )]
    pub threshold: Duration,
    /// The tracker's current latency, which is zero if it has too few samples.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "latency_ms", serialize_with = "serialize_ms")
    )]
    pub latency: Duration,
    /// The number of requests that had the guard.
    pub checks: u64,
    /// The number of those in which it failed.
    pub refusals: u64,
}

impl Top {
    pub(crate) fn new(server_id: ServerId, summary: &wire::Summary) -> Self {
        Self {
            refused: Vec::new(),
            busiest: Vec::new(),
            guards: Vec::new(),
            window: Duration::from_millis(summary.window_ms.into()),
            totals: Totals {
                checks: summary.check_count,
                refusals: summary.refusal_count,
            },
            server_id,
        }
    }

    /// Returns the row of bucket `id` from either table.
    pub fn find_bucket(&self, id: Id) -> Option<&BucketRow> {
        self.refused
            .iter()
            .chain(&self.busiest)
            .find(|row| row.id == id)
    }

    pub(crate) fn add_page(&mut self, page: &wire::Page<'_>) {
        for row in page.iter_rows() {
            match row {
                wire::Row::Bucket(row) if page.table == wire::Table::Refused => {
                    self.refused
                        .push(BucketRow::new(&row, page.summary.refusal_count));
                }
                wire::Row::Bucket(row) => {
                    self.busiest
                        .push(BucketRow::new(&row, page.summary.check_count));
                }
                wire::Row::Guard(row) => self.guards.push(GuardRow::new(&row)),
                wire::Row::Unnamed(_) => {}
            }
        }
    }

    /// Sorts by count. Rows with equal counts stay in the order of their IDs.
    pub(crate) fn sort_rows(&mut self) {
        self.refused.sort_by_key(|row| Reverse(row.count));
        self.busiest.sort_by_key(|row| Reverse(row.count));
        self.guards
            .sort_by_key(|row| Reverse((row.refusals, row.checks)));
    }
}

impl BucketRow {
    fn new(row: &wire::BucketRow<'_>, total_count: u64) -> Self {
        Self {
            id: Id(row.id.0),
            name: to_optional_text(row.name),
            count: row.count,
            share: row.count as f64 / total_count.max(row.count).max(1) as f64,
            label: to_optional_text(row.label),
            kind: match row.kind {
                BucketKind::Sliding => Kind::Sliding,
                BucketKind::Period => Kind::Period,
                BucketKind::Lease => Kind::Lease,
            },
            limit: row.limit,
            window: Duration::from_millis(row.window_ms),
            lockout: row.lockout.map(|lockout| Lockout {
                id: Id(lockout.id.0),
                duration: Duration::from_millis(lockout.duration_ms),
            }),
        }
    }

    /// Returns the blocks of a reset: the bucket's, and then its lockout's.
    pub(crate) fn to_reset_blocks(&self) -> impl Iterator<Item = BucketBlock> {
        let to_block = |id: Id, window: Duration, limit| {
            BucketBlock::new(BucketId(id.0), window.as_millis() as u64, limit, 0)
        };
        let bucket = BucketBlock {
            kind: match self.kind {
                Kind::Sliding => BucketKind::Sliding,
                Kind::Period => BucketKind::Period,
                Kind::Lease => BucketKind::Lease,
            },
            ..to_block(self.id, self.window, self.limit)
        };
        let lockout = self
            .lockout
            .map(|lockout| to_block(lockout.id, lockout.duration, 1));
        std::iter::once(bucket).chain(lockout)
    }
}

impl GuardRow {
    fn new(row: &wire::GuardRow<'_>) -> Self {
        Self {
            id: Id(row.id.0),
            name: to_optional_text(row.name),
            label: to_optional_text(row.label),
            threshold: Duration::from_millis(row.threshold_ms.into()),
            latency: Duration::from_millis(row.latency_ms.into()),
            checks: row.check_count,
            refusals: row.refusal_count,
        }
    }
}

fn to_optional_text(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

#[cfg(feature = "serde")]
fn serialize_ms<S: serde::Serializer>(
    duration: &Duration,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(duration.as_millis() as u64)
}

#[cfg(feature = "serde")]
fn serialize_server_id<S: serde::Serializer>(
    id: &ServerId,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(id.0)
}
