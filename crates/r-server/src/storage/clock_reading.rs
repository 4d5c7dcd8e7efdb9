//! The clock readings in stored files, and the conversion of stored times to the current boot.

use bytes::{Buf, BufMut, TryGetError};
use r_engine::{ClockOffset, Now};

/// The kernel's ID for one boot of the machine. Monotonic times are comparable only within a boot.
pub type BootId = [u8; 16];

/// The boot ID of a system that does not provide one.
pub const UNKNOWN_BOOT_ID: BootId = [0; 16];

/// The wall clock and the monotonic clock of one boot, at one instant.
#[derive(Clone, Copy, Debug)]
pub struct ClockReading {
    pub unix_ms: u64,
    pub monotonic_us: u64,
    pub boot_id: BootId,
}

impl ClockReading {
    pub fn new(now: Now, boot_id: BootId) -> Self {
        Self {
            unix_ms: now.unix_ms,
            monotonic_us: now.monotonic.as_micros(),
            boot_id,
        }
    }

    /// Returns the payload of a clock frame.
    pub fn encode(&self) -> Vec<u8> {
        let mut payload = Vec::new();
        payload.put_u64_le(self.unix_ms);
        payload.put_u64_le(self.monotonic_us);
        payload.put_slice(&self.boot_id);
        payload
    }

    pub fn decode(mut payload: &[u8]) -> Result<Self, TryGetError> {
        Ok(Self {
            unix_ms: payload.try_get_u64_le()?,
            monotonic_us: payload.try_get_u64_le()?,
            boot_id: payload.try_get_u128()?.to_be_bytes(),
        })
    }

    /// Returns the latest of `self` and those `readings` that are from the same boot.
    ///
    /// All files of one boot must be converted with that reading. With their own, a step of the
    /// wall clock between two files would shift their times against each other.
    pub fn find_latest_of_boot(self, readings: &[Self]) -> Self {
        readings
            .iter()
            .filter(|reading| self.is_same_boot(reading))
            .filter(|reading| reading.monotonic_us > self.monotonic_us)
            .max_by_key(|reading| reading.monotonic_us)
            .map_or(self, |reading| *reading)
    }

    /// Returns the offset from this reading's monotonic clock to that of `current`, such that
    /// downtime counts as elapsed time in every window.
    pub fn compute_offset(&self, current: &Self) -> ClockOffset {
        if self.is_same_boot(current) && self.monotonic_us <= current.monotonic_us {
            return ClockOffset::ZERO;
        }

        // Only the wall clock continues across a reboot. If it moved back, the downtime is zero.
        let downtime_us = i128::from(current.unix_ms.saturating_sub(self.unix_ms)) * 1000;
        let offset_us =
            i128::from(current.monotonic_us) - downtime_us - i128::from(self.monotonic_us);
        ClockOffset::from_micros(offset_us.try_into().unwrap_or(i64::MIN))
    }

    pub fn is_before(&self, other: &Self) -> bool {
        if self.is_same_boot(other) {
            self.monotonic_us < other.monotonic_us
        } else {
            self.unix_ms < other.unix_ms
        }
    }

    fn is_same_boot(&self, other: &Self) -> bool {
        self.boot_id == other.boot_id && self.boot_id != UNKNOWN_BOOT_ID
    }
}
