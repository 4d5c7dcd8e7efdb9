//! What one API key and its dialect allow, and the conversions that all forms of a request share.

use std::time::Duration;

use r_wire::{ApiKey, BucketBlock, BucketId, Credential, Dialect, Sample, TrackerId};
use smallvec::SmallVec;

use super::ids::derive_native_id;
use crate::bucket::Bucket;
use crate::decision::{GuardStatus, Reason};
use crate::error::InvalidRequest;
use crate::tracker::{Guard, Tracker};
use crate::window::Window;

/// The encoded size of one resource block or amendment item.
pub(super) const BLOCK_BYTES: usize = 28;

/// The maximum size of a published PDU without its blocks and label.
pub(super) const PDU_OVERHEAD_BYTES: usize = 28;

/// The `retry_after` of a refusal whose end cannot be predicted.
pub(crate) const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);

/// Encodes requests and decodes replies, and enforces the limits of the key and its dialect.
#[derive(Clone, Copy)]
pub(crate) struct Codec {
    pub(super) dialect: Dialect,
    /// How long a server should cache its reply, to return it again for a retransmission.
    pub(super) dedup_ttl_ms: u32,
    pub(super) max_window_ms: u64,
    pub(super) max_pdu_bytes: usize,
    /// Whether details, amendments and native requests, which the published protocol lacks, may be
    /// used.
    pub(super) uses_extensions: bool,
    /// Whether calls that either form can express are native, so that they can share datagrams.
    prefers_native: bool,
}

impl Codec {
    pub fn new(key: &ApiKey, dedup_ttl_ms: u32, uses_extensions: bool) -> Self {
        let dialect = key.format().dialect();
        let protocol_max_ms = if uses_extensions {
            BucketBlock::MAX_WINDOW_MS
        } else {
            dialect.max_window_ms()
        };
        Self {
            dialect,
            dedup_ttl_ms,
            max_window_ms: key.quotas().get_max_window_ms().min(protocol_max_ms),
            max_pdu_bytes: Credential::new(key).max_pdu_bytes(),
            uses_extensions,
            prefers_native: false,
        }
    }

    /// Returns a copy that prefers the native form if `is_native_supported`.
    #[inline]
    pub fn with_native_support(self, is_native_supported: bool) -> Self {
        Self {
            prefers_native: is_native_supported && self.uses_extensions,
            ..self
        }
    }

    /// Returns whether a call with `bucket_count` buckets, and `other_bytes` of guards and label,
    /// is sent natively although it need not be. A larger one could share its datagram with few
    /// others, and might fit only in the published form.
    #[inline]
    pub(super) fn prefers_native(&self, bucket_count: usize, other_bytes: usize) -> bool {
        self.prefers_native && bucket_count * BLOCK_BYTES + other_bytes <= self.max_pdu_bytes / 2
    }

    /// Returns the shortest window of this dialect, which every key's window quota allows.
    pub fn min_window(&self) -> Duration {
        Duration::from_millis(self.dialect.window_unit_ms())
    }

    /// Returns the dedup TTL, which is the delivery policy's horizon.
    pub fn dedup_ttl(&self) -> Duration {
        Duration::from_millis(self.dedup_ttl_ms.into())
    }

    pub fn uses_extensions(&self) -> bool {
        self.uses_extensions
    }

    pub fn max_pdu_bytes(&self) -> usize {
        self.max_pdu_bytes
    }

    pub fn require_extensions(&self) -> Result<(), InvalidRequest> {
        if self.uses_extensions {
            Ok(())
        } else {
            Err(InvalidRequest::NeedsExtensions)
        }
    }

    /// Returns whether the published form can express the window and the limit of `bucket`. An
    /// invalid window counts as published if the native form cannot express it either.
    #[inline]
    pub(super) fn has_published_count(&self, bucket: &Bucket) -> bool {
        let (Window::Sliding(window) | Window::Lockout(window)) = bucket.window else {
            return false;
        };
        let max_window = Duration::from_millis(self.dialect.max_window_ms());
        u32::try_from(bucket.limit).is_ok()
            && (Duration::from(window) <= max_window || !self.uses_extensions)
    }

    /// Validates `bucket`, and converts it to a native block without its lockout.
    pub fn build_block(&self, bucket: &Bucket) -> Result<BucketBlock, InvalidRequest> {
        validate_amount("limit", bucket.limit, BucketBlock::MAX_AMOUNT)?;
        validate_amount("cost", bucket.tokens, BucketBlock::MAX_AMOUNT)?;

        let lifetime = bucket.window.get_token_lifetime();
        let (setting_name, unit_ms) = match bucket.window {
            Window::Sliding(_) => ("window", self.dialect.window_unit_ms()),
            Window::Lockout(_) => ("block time", 1),
            Window::Lease(_) => {
                validate_amount("cost of a lease", bucket.tokens, 1)?;
                ("lease TTL", 1)
            }
            Window::Calendar {
                period, time_zone, ..
            } => {
                // The longest period is tested, so that the result does not depend on the date.
                let max_duration = time_zone.get_max_duration(period);
                validate_duration("period", max_duration, 1, self.max_window_ms)?;
                let lifetime_ms = lifetime.as_millis() as u64;
                return Ok(to_block(bucket, derive_native_id(bucket), lifetime_ms));
            }
        };
        let window_ms = validate_duration(setting_name, lifetime, unit_ms, self.max_window_ms)?;

        let id = match bucket.window {
            Window::Sliding(_) if bucket.id_excludes_limit || self.has_published_count(bucket) => {
                self.derive_published_id(bucket)?.0
            }
            _ => derive_native_id(bucket),
        };
        Ok(to_block(bucket, id, window_ms))
    }

    /// Returns the ID of a sliding-window bucket, and its window in the dialect's window unit.
    pub(super) fn derive_published_id(
        &self,
        bucket: &Bucket,
    ) -> Result<(BucketId, u32), InvalidRequest> {
        let unit_ms = self.dialect.window_unit_ms();
        let window_ms = validate_duration("window", bucket.window(), unit_ms, self.max_window_ms)?;
        let window = self.dialect.ms_to_window_units(window_ms) as u32;

        let id = if bucket.id_excludes_limit {
            BucketId::without_limit(&bucket.name, window_ms)
        } else {
            BucketId::canonical(self.dialect, &bucket.name, window, bucket.limit as u32)
        };
        Ok((id, window))
    }

    #[inline]
    pub(super) fn build_wire_guards(
        &self,
        guards: &[Guard],
    ) -> Result<SmallVec<r_wire::Guard, 2>, InvalidRequest> {
        let mut wire_guards = SmallVec::new();
        for guard in guards {
            wire_guards.push(self.build_wire_guard(guard)?);
        }
        Ok(wire_guards)
    }

    /// Builds the wire form of one latency sample. `latency` is rounded down to milliseconds.
    pub fn build_sample(
        &self,
        tracker: &Tracker,
        latency: Duration,
    ) -> Result<Sample, InvalidRequest> {
        Ok(Sample {
            tracker: self.build_wire_tracker(tracker)?,
            observed_ms: latency.as_millis().try_into().unwrap_or(u32::MAX),
        })
    }

    fn build_wire_guard(&self, guard: &Guard) -> Result<r_wire::Guard, InvalidRequest> {
        Ok(r_wire::Guard {
            tracker: self.build_wire_tracker(&guard.tracker)?,
            threshold_ms: validate_duration("threshold", guard.threshold, 1, u32::MAX.into())?
                as u32,
            latency_ms: 0,
        })
    }

    fn build_wire_tracker(&self, tracker: &Tracker) -> Result<r_wire::Tracker, InvalidRequest> {
        let ttl_ms = validate_duration("tracker TTL", tracker.ttl, 1, u32::MAX.into())? as u32;
        let id = TrackerId::canonical(
            self.dialect,
            &tracker.name,
            ttl_ms,
            tracker.max_samples,
            tracker.buffer_size,
            tracker.min_samples,
        );
        Ok(r_wire::Tracker {
            id,
            ttl_ms,
            max_samples: tracker.max_samples,
            buffer_size: tracker.buffer_size,
            min_samples: tracker.min_samples,
        })
    }

    pub(super) fn check_pdu_size(&self, bytes: usize) -> Result<(), InvalidRequest> {
        if bytes <= self.max_pdu_bytes {
            return Ok(());
        }
        Err(InvalidRequest::TooLarge {
            bytes,
            max_bytes: self.max_pdu_bytes,
            max_buckets: (self.max_pdu_bytes - PDU_OVERHEAD_BYTES) / BLOCK_BYTES,
        })
    }
}

pub(super) fn build_guard_status(guard: &Guard, latency_ms: u32, passed: bool) -> GuardStatus {
    GuardStatus {
        latency: Duration::from_millis(latency_ms.into()),
        passed,
        retry_after: if passed {
            Duration::ZERO
        } else {
            guard.tracker.ttl
        },
    }
}

pub(super) fn convert_reason(reason: r_wire::Reason) -> Reason {
    match reason {
        r_wire::Reason::OverLimit => Reason::OverLimit,
        r_wire::Reason::NeverFits => Reason::NeverFits,
        r_wire::Reason::NoRoom => Reason::NoRoom,
        r_wire::Reason::LockedOut => Reason::LockedOut,
        r_wire::Reason::NotFound => Reason::NotFound,
    }
}

fn to_block(bucket: &Bucket, id: BucketId, window_ms: u64) -> BucketBlock {
    BucketBlock {
        kind: bucket.window.get_kind(),
        ..BucketBlock::new(id, window_ms, bucket.limit, bucket.tokens)
    }
}

fn validate_amount(what: &'static str, amount: u64, max: u64) -> Result<(), InvalidRequest> {
    if amount <= max {
        Ok(())
    } else {
        Err(InvalidRequest::Amount { what, max })
    }
}

/// Converts `duration` to milliseconds. Fails, naming `setting_name`, unless `duration` is a
/// positive multiple of `unit_ms` and at most `max_ms`.
pub(super) fn validate_duration(
    setting_name: &'static str,
    duration: Duration,
    unit_ms: u64,
    max_ms: u64,
) -> Result<u64, InvalidRequest> {
    let step = Duration::from_millis(unit_ms);
    let max = Duration::from_millis(max_ms);
    let duration_ms = duration.as_millis() as u64;
    let is_multiple_of_unit =
        duration.subsec_nanos().is_multiple_of(1_000_000) && duration_ms.is_multiple_of(unit_ms);

    if is_multiple_of_unit && (step..=max).contains(&duration) {
        Ok(duration_ms)
    } else {
        Err(InvalidRequest::Duration {
            what: setting_name,
            given: duration,
            step,
            max,
        })
    }
}
