//! When each call of an open-loop load is due.

use std::time::Duration;

/// Consecutive phases, each with a duration and a constant rate in calls per second.
#[derive(Clone)]
pub struct Schedule {
    phases: Vec<(Duration, f64)>,
}

impl Schedule {
    pub fn from_phases(phases: impl Into<Vec<(Duration, f64)>>) -> Self {
        Self {
            phases: phases.into(),
        }
    }

    pub fn with_constant_rate(duration: Duration, calls_per_second: f64) -> Self {
        Self::from_phases([(duration, calls_per_second)])
    }

    pub fn duration(&self) -> Duration {
        self.phases.iter().map(|&(duration, _)| duration).sum()
    }

    pub fn call_count(&self) -> u64 {
        self.count_due_calls(Duration::MAX)
    }

    /// Returns the number of calls that are due in the first `elapsed` of the load.
    pub fn count_due_calls(&self, mut elapsed: Duration) -> u64 {
        let mut due_count = 0.0;
        for &(duration, calls_per_second) in &self.phases {
            due_count += elapsed.min(duration).as_secs_f64() * calls_per_second;
            elapsed = elapsed.saturating_sub(duration);
        }
        due_count as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_phase_adds_calls_at_its_own_rate() {
        let second = Duration::from_secs(1);
        let schedule = Schedule::from_phases([(second, 300.0), (2 * second, 60.0)]);

        let due_counts = [0, 500, 1000, 1500, 3000, 9000]
            .map(|elapsed_ms| schedule.count_due_calls(Duration::from_millis(elapsed_ms)));

        assert_eq!(due_counts, [0, 150, 300, 330, 420, 420]);
        assert_eq!(schedule.call_count(), 420);
        assert_eq!(schedule.duration(), 3 * second);
    }
}
