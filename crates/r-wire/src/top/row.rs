//! The tables, and the rows of each.

use super::text::{MAX_LABEL_BYTES, MAX_NAME_BYTES, read_text, write_text};
use crate::id::{BucketId, TrackerId};
use crate::native::{BucketKind, Lockout};
use crate::varint::{read_varint, write_varint};

const KIND_MASK: u8 = 3;
const LOCKOUT_FLAG: u8 = 4;

/// One of a tenant's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u16)]
pub enum Table {
    /// The buckets that refused the most requests, as [`Row::Bucket`].
    Refused = 0,
    /// The buckets that the most requests checked, as [`Row::Bucket`].
    Busiest = 1,
    /// The guards, as [`Row::Guard`].
    Guards = 2,
    /// The rows of the other tables whose name is missing or about to expire, as [`Row::Unnamed`].
    Unnamed = 3,
}

/// What a name belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subject {
    /// A bucket of any kind.
    Bucket(BucketId),
    /// A latency tracker.
    Tracker(TrackerId),
}

/// A listed bucket, as the latest counted request described it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BucketRow<'a> {
    /// The bucket.
    pub id: BucketId,
    /// How its tokens expire.
    pub kind: BucketKind,
    /// The number of refusals or checks, depending on the table.
    pub count: u64,
    /// The limit in tokens.
    pub limit: u64,
    /// See [`BucketKind`].
    pub window_ms: u64,
    /// The bucket's lockout, whether or not it is in effect.
    pub lockout: Option<Lockout>,
    /// Empty if no client has reported it.
    pub name: &'a str,
    /// The request's metrics label. Empty if it had none.
    pub label: &'a str,
}

/// A listed guard, as the latest counted request described it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuardRow<'a> {
    /// The guard's tracker.
    pub id: TrackerId,
    /// The number of requests that had the guard.
    pub check_count: u64,
    /// The number of those in which it failed.
    pub refusal_count: u64,
    /// The latency from which the guard fails.
    pub threshold_ms: u32,
    /// The tracker's latency at the time of the query.
    pub latency_ms: u32,
    /// Empty if no client has reported it.
    pub name: &'a str,
    /// The request's metrics label. Empty if it had none.
    pub label: &'a str,
}

/// A row of any [`Table`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Row<'a> {
    /// A row of [`Table::Refused`] or [`Table::Busiest`].
    Bucket(BucketRow<'a>),
    /// A row of [`Table::Guards`].
    Guard(GuardRow<'a>),
    /// A row of [`Table::Unnamed`].
    Unnamed(Subject),
}

impl Subject {
    /// Returns the bytes of the bucket's or tracker's ID.
    pub fn to_id(self) -> [u8; 16] {
        let (Self::Bucket(BucketId(id)) | Self::Tracker(TrackerId(id))) = self;
        id
    }

    pub(super) fn write(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.to_id());
        out.push(matches!(self, Self::Tracker(_)).into());
    }

    pub(super) fn read(bytes: &mut &[u8]) -> Option<Self> {
        let id = read_id(bytes)?;
        match bytes.split_off_first()? {
            0 => Some(Self::Bucket(BucketId(id))),
            1 => Some(Self::Tracker(TrackerId(id))),
            _ => None,
        }
    }
}

impl<'a> Row<'a> {
    /// Returns the bytes of the ID by which rows are ordered.
    pub fn get_id(&self) -> [u8; 16] {
        match self {
            Self::Bucket(row) => row.id.0,
            Self::Guard(row) => row.id.0,
            Self::Unnamed(subject) => subject.to_id(),
        }
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let (name, label) = match self {
            Self::Bucket(row) => {
                out.extend_from_slice(&row.id.0);
                out.push(row.kind as u8 | (u8::from(row.lockout.is_some()) * LOCKOUT_FLAG));
                write_varint(row.count, out);
                write_varint(row.limit, out);
                write_varint(row.window_ms, out);
                if let Some(lockout) = row.lockout {
                    out.extend_from_slice(&lockout.id.0);
                    write_varint(lockout.duration_ms, out);
                }
                (row.name, row.label)
            }
            Self::Guard(row) => {
                out.extend_from_slice(&row.id.0);
                write_varint(row.check_count, out);
                write_varint(row.refusal_count, out);
                write_varint(row.threshold_ms.into(), out);
                write_varint(row.latency_ms.into(), out);
                (row.name, row.label)
            }
            Self::Unnamed(subject) => return subject.write(out),
        };
        write_text(name, MAX_NAME_BYTES, out);
        write_text(label, MAX_LABEL_BYTES, out);
    }

    /// Removes one row of `table` from the front of `bytes`.
    pub(super) fn read(table: Table, bytes: &mut &'a [u8]) -> Option<Self> {
        match table {
            Table::Refused | Table::Busiest => read_bucket_row(bytes).map(Self::Bucket),
            Table::Guards => read_guard_row(bytes).map(Self::Guard),
            Table::Unnamed => Subject::read(bytes).map(Self::Unnamed),
        }
    }
}

fn read_bucket_row<'a>(bytes: &mut &'a [u8]) -> Option<BucketRow<'a>> {
    let id = BucketId(read_id(bytes)?);
    let flags = *bytes.split_off_first()?;
    if flags & !(KIND_MASK | LOCKOUT_FLAG) != 0 {
        return None;
    }

    Some(BucketRow {
        id,
        kind: BucketKind::from_repr(flags & KIND_MASK)?,
        count: read_varint(bytes)?,
        limit: read_varint(bytes)?,
        window_ms: read_varint(bytes)?,
        lockout: match flags & LOCKOUT_FLAG {
            0 => None,
            _ => Some(Lockout {
                id: BucketId(read_id(bytes)?),
                duration_ms: read_varint(bytes)?,
            }),
        },
        name: read_text(bytes, MAX_NAME_BYTES)?,
        label: read_text(bytes, MAX_LABEL_BYTES)?,
    })
}

fn read_guard_row<'a>(bytes: &mut &'a [u8]) -> Option<GuardRow<'a>> {
    Some(GuardRow {
        id: TrackerId(read_id(bytes)?),
        check_count: read_varint(bytes)?,
        refusal_count: read_varint(bytes)?,
        threshold_ms: read_varint(bytes)?.try_into().ok()?,
        latency_ms: read_varint(bytes)?.try_into().ok()?,
        name: read_text(bytes, MAX_NAME_BYTES)?,
        label: read_text(bytes, MAX_LABEL_BYTES)?,
    })
}

fn read_id(bytes: &mut &[u8]) -> Option<[u8; 16]> {
    bytes.split_off(..16)?.try_into().ok()
}
