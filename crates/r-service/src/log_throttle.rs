//! Throttles for log lines, so that a request flood cannot flood the log.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(10);
const MAX_LINES_PER_INTERVAL: u64 = 20;
/// The lines of an interval that a frequent key may use if it was logged in the previous one.
const UNRESERVED_LINES: u64 = 10;
/// A key may use one more of the reserved lines for each such period since its previous line.
const PRIORITY_STEP: Duration = Duration::from_secs(30);
/// After this time a key may use every line, so its history is removed.
const HISTORY_TTL: Duration = Duration::from_mins(5);

/// Allows one line in 10 s.
#[derive(Default)]
pub struct Throttle {
    history: Mutex<Option<LineHistory>>,
}

/// Allows 20 lines in 10 s, and one of them for each key.
///
/// Half of the lines are reserved for new keys, for keys that occur less than once in 10 s, and for
/// the keys whose previous line is oldest. So frequent keys cannot suppress a rare one. Only logged
/// keys are stored, for 5 minutes: at most 620 hashes.
#[derive(Default)]
pub struct KeyedThrottle {
    hasher: RandomState,
    state: Mutex<KeyedState>,
}

/// The numbers of lines that a [`KeyedThrottle`] suppressed before the one that it allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SkippedCounts {
    /// The lines of all keys, since the previous line.
    pub total: u64,
    /// The lines of this key, since its previous line in the last 5 minutes.
    pub key: u64,
}

#[derive(Default)]
struct KeyedState {
    interval_start: Option<Instant>,
    /// Lines logged since `interval_start`.
    line_count: u64,
    skipped_count: u64,
    histories: HashMap<u64, LineHistory>,
}

struct LineHistory {
    logged_at: Instant,
    /// Lines suppressed since `logged_at`.
    skipped_count: u64,
}

impl Throttle {
    /// If a line may be logged at `now`, returns the number suppressed since the previous one.
    pub fn try_acquire(&self, now: Instant) -> Option<u64> {
        let mut history = self.history.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(history) = &mut *history
            && now < history.logged_at + INTERVAL
        {
            history.skipped_count += 1;
            return None;
        }
        let previous = history.replace(LineHistory::new(now));
        Some(previous.map_or(0, |previous| previous.skipped_count))
    }
}

impl KeyedThrottle {
    /// If a line for `key` may be logged at `now`, returns the numbers suppressed before it.
    pub fn try_acquire(&self, key: impl Hash, now: Instant) -> Option<SkippedCounts> {
        let key_hash = self.hasher.hash_one(key);
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let history = state.histories.get(&key_hash);
        let line_limit = history.map_or(MAX_LINES_PER_INTERVAL, |history| {
            history.compute_line_limit(now)
        });
        let key_skipped_count = history.map_or(0, |history| history.skipped_count);

        if state
            .interval_start
            .is_none_or(|start| now >= start + INTERVAL)
        {
            state.interval_start = Some(now);
            state.line_count = 0;
            state
                .histories
                .retain(|_, history| now < history.logged_at + HISTORY_TTL);
        }

        if state.line_count >= line_limit {
            state.skipped_count += 1;
            if let Some(history) = state.histories.get_mut(&key_hash) {
                history.skipped_count += 1;
            }
            return None;
        }
        state.line_count += 1;
        state.histories.insert(key_hash, LineHistory::new(now));
        Some(SkippedCounts {
            total: std::mem::take(&mut state.skipped_count),
            key: key_skipped_count,
        })
    }
}

impl LineHistory {
    fn new(logged_at: Instant) -> Self {
        Self {
            logged_at,
            skipped_count: 0,
        }
    }

    /// Returns the number of lines in the interval at which this key is suppressed at `now`.
    fn compute_line_limit(&self, now: Instant) -> u64 {
        let age = now.saturating_duration_since(self.logged_at);
        if age < INTERVAL {
            return 0;
        }
        let is_rare = self.skipped_count < age.as_secs() / INTERVAL.as_secs();
        if is_rare {
            return MAX_LINES_PER_INTERVAL;
        }
        (UNRESERVED_LINES + age.as_secs() / PRIORITY_STEP.as_secs()).min(MAX_LINES_PER_INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn suppressed_lines_are_counted_in_total_and_for_each_key() {
        let throttle = KeyedThrottle::default();
        let start = Instant::now();
        let build_counts = |total, key| Some(SkippedCounts { total, key });

        assert_eq!(throttle.try_acquire("noisy", start), build_counts(0, 0));
        for _ in 0..500 {
            assert_eq!(throttle.try_acquire("noisy", start), None);
        }
        assert_eq!(throttle.try_acquire("rare", start), build_counts(500, 0));
        let counts = throttle.try_acquire("noisy", start + INTERVAL);
        assert_eq!(counts, build_counts(0, 500));
    }

    #[test]
    fn frequent_keys_are_all_logged_and_do_not_suppress_a_rare_key() {
        let throttle = KeyedThrottle::default();
        let start = Instant::now();
        let mut logged_keys = HashSet::new();
        for second in 0..1200 {
            let now = start + Duration::from_secs(second);
            logged_keys.extend((0..100).filter(|key| throttle.try_acquire(key, now).is_some()));
            // At first, the frequent keys are new too.
            if second >= 120 && second % 60 == 59 {
                assert!(throttle.try_acquire("rare", now).is_some(), "{second}");
            }
            if second % 300 == 299 {
                assert_eq!(logged_keys.drain().count(), 100, "{second}");
            }
        }
    }

    #[test]
    fn lines_and_memory_are_bounded_with_a_million_keys() {
        let throttle = KeyedThrottle::default();
        let start = Instant::now();
        let mut line_count = 0;
        for key in 0..1_000_000 {
            let now = start + Duration::from_millis(key);
            line_count += u64::from(throttle.try_acquire(key, now).is_some());
            assert!(throttle.state.lock().unwrap().histories.len() <= 620);
        }
        assert_eq!(line_count, 100 * MAX_LINES_PER_INTERVAL);
    }
}
