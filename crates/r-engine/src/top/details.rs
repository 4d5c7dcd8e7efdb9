//! What a table stores about a bucket or guard, apart from its counts and its name.

use r_wire::top::MAX_LABEL_BYTES;
use r_wire::{BucketBlock, BucketKind, Guard, Lockout};

use crate::time::LocalTime;

/// The start of a metrics label, stored inline so that a sample does not allocate.
#[derive(Clone, Copy)]
pub struct Label {
    length: u8,
    bytes: [u8; MAX_LABEL_BYTES],
}

/// A bucket, as the latest sample described it.
#[derive(Clone, Copy)]
pub struct BucketDetails {
    pub kind: BucketKind,
    pub limit: u64,
    pub lockout: Option<Lockout>,
    pub label: Label,
    window_ms: u64,
    sampled_at: LocalTime,
}

/// A guard, as the latest sample described it.
#[derive(Clone, Copy)]
pub struct GuardDetails {
    pub guard: Guard,
    pub label: Label,
}

impl Label {
    pub fn new(label: &[u8]) -> Self {
        let length = label.len().min(MAX_LABEL_BYTES);
        let mut bytes = [0; MAX_LABEL_BYTES];
        bytes[..length].copy_from_slice(&label[..length]);
        Self {
            length: length as u8,
            bytes,
        }
    }

    /// Returns the label up to its first byte that is not valid UTF-8.
    pub fn as_str(&self) -> &str {
        let mut chunks = self.bytes[..self.length.into()].utf8_chunks();
        chunks.next().map_or("", |chunk| chunk.valid())
    }
}

impl BucketDetails {
    pub fn new(block: &BucketBlock, label: Label, now: LocalTime) -> Self {
        Self {
            kind: block.kind,
            limit: block.limit,
            lockout: block.lockout,
            label,
            window_ms: block.window_ms,
            sampled_at: now,
        }
    }

    /// Returns the window that a request would have at `now`. That of a period is the time until it
    /// ends, and at least 1 ms.
    pub fn compute_window_ms(&self, now: LocalTime) -> u64 {
        if self.kind != BucketKind::Period {
            return self.window_ms;
        }
        let elapsed_ms = now.saturating_micros_since(self.sampled_at) / 1000;
        self.window_ms.saturating_sub(elapsed_ms).max(1)
    }
}
