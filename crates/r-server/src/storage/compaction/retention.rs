//! Decides which segments of the log to delete.

/// Free space that the log leaves for its own growth between two checks.
const FREE_SPACE_MARGIN_BYTES: u64 = 16 << 20;
/// The capacity on a full file system. Deleting a segment logs a checkpoint, so with a capacity of
/// zero, deletion would never end.
const MIN_CAPACITY_BYTES: u64 = 512 << 10;

#[derive(Clone, Copy)]
pub struct SegmentUsage {
    pub file_bytes: u64,
    /// Whether a restart would replay some of its blocks.
    pub is_needed_for_recovery: bool,
    pub is_needed_for_repair: bool,
}

/// The sizes above which the log loses segments that are still needed.
#[derive(Clone, Copy)]
pub struct SizeLimits {
    pub repair_bytes: u64,
    pub recovery_bytes: u64,
}

/// Returns the size that the log may have. It leaves space for a snapshot twice as large as the
/// last one, which has `snapshot_bytes`.
pub fn compute_log_capacity(
    max_log_bytes: u64,
    log_bytes: u64,
    free_bytes: u64,
    snapshot_bytes: u64,
) -> u64 {
    log_bytes
        .saturating_add(free_bytes)
        .saturating_sub(2 * snapshot_bytes + FREE_SPACE_MARGIN_BYTES)
        .max(MIN_CAPACITY_BYTES)
        .min(max_log_bytes)
}

/// Returns the indexes of the `segments` to delete: all that are not needed, and then the oldest
/// until the log is within `limits`. `segments` is ordered oldest first.
///
/// The newest segment has the latest checkpoint, so only a limit deletes it.
pub fn select_deletions(segments: &[SegmentUsage], limits: SizeLimits) -> Vec<usize> {
    let (mut deleted, retained): (Vec<usize>, Vec<usize>) =
        (0..segments.len()).partition(|&index| {
            let segment = segments[index];
            let is_needed = segment.is_needed_for_recovery || segment.is_needed_for_repair;
            !is_needed && index + 1 < segments.len()
        });

    let mut log_bytes: u64 = retained
        .iter()
        .map(|&index| segments[index].file_bytes)
        .sum();
    for index in retained {
        let limit_bytes = if segments[index].is_needed_for_recovery {
            limits.recovery_bytes
        } else {
            limits.repair_bytes
        };
        if log_bytes > limit_bytes {
            log_bytes -= segments[index].file_bytes;
            deleted.push(index);
        }
    }
    deleted
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// `needs` has one letter for each segment of 10 bytes: `p` if a peer needs it, `r` if recovery
    /// does, and `-` otherwise.
    fn select(needs: &str, repair_bytes: u64, recovery_bytes: u64) -> Vec<usize> {
        let segments: Vec<_> = needs
            .chars()
            .map(|need| SegmentUsage {
                file_bytes: 10,
                is_needed_for_recovery: need == 'r',
                is_needed_for_repair: need == 'p',
            })
            .collect();
        let limits = SizeLimits {
            repair_bytes,
            recovery_bytes,
        };
        select_deletions(&segments, limits)
    }

    #[test]
    fn unneeded_segments_are_deleted_in_any_position_except_the_last() {
        assert_eq!(select("-p-pr", 100, u64::MAX), [0, 2]);
        assert_eq!(select("p--", 100, u64::MAX), [1]);
    }

    #[test]
    fn limit_deletes_the_oldest_needed_segments_after_the_unneeded_ones() {
        assert_eq!(select("pp-pr", 40, u64::MAX), [2]);
        assert_eq!(select("pp-pr", 30, u64::MAX), [2, 0]);
    }

    #[test]
    fn segments_for_recovery_have_their_own_limit() {
        assert_eq!(select("prrr", 0, u64::MAX), [0]);
        assert_eq!(select("prrr", 0, 20), [0, 1]);
        assert_eq!(select("prrr", 0, 0), [0, 1, 2, 3]);
    }

    #[test]
    fn capacity_leaves_space_for_the_next_snapshot() {
        let compute = |free_bytes| compute_log_capacity(1024 * MIB, 50 * MIB, free_bytes, 40 * MIB);
        assert_eq!(compute(u64::MAX), 1024 * MIB);
        assert_eq!(compute(100 * MIB), 54 * MIB);
        assert_eq!(compute(0), MIN_CAPACITY_BYTES);
    }
}
