//! Limits the CPU time that an overloaded node spends on repair, as an importer and as an exporter.
//!
//! An overloaded node drops requests, so its digests differ from its peers' in almost every
//! generation, and unlimited repair would take the CPU that decisions need. Repair is therefore
//! charged to a balance that grows with the node's other work. While the balance is negative, no
//! serving node starts a fetch to or from this node.
//!
//! A fetch that has started runs at full speed: a slow one would be overrun, or reach the peer
//! timeout. A node that is not overloaded has no limit, because a deferred repair is less exact.

use r_engine::LocalTime;

/// Repair accrues one microsecond for this many of other work. A node must keep 70% of its capacity
/// under overload, and shedding takes part of the rest.
const WORK_PER_REPAIR_US: u64 = 10;

/// The cap on the balance, which keeps a quiet period from allowing a long run of fetches.
const MAX_BALANCE_US: i64 = 20_000;

/// The cap on a negative balance, so that repair resumes after at most 20 s of other work.
const MAX_DEFICIT_US: i64 = 2_000_000;

/// The budget applies until the node has not been overloaded for this long. It is more than two
/// heartbeats, so that a brief recovery does not start a fetch from every peer.
const OVERLOAD_HOLD_US: u64 = 500_000;

/// What a node has done since the previous sample.
#[derive(Clone, Copy, Debug)]
pub struct CpuSample {
    /// The CPU time spent on exchanges with peers.
    pub repair_us: u64,
    /// The CPU time spent on everything else.
    pub other_us: u64,
    /// Whether the node is shedding load.
    pub is_overloaded: bool,
}

#[derive(Default)]
pub struct RepairBudget {
    balance_us: i64,
    applies_until: LocalTime,
    /// The number of exchanges in which a budget, this node's or a peer's, deferred a fetch.
    pub deferred_count: u64,
}

impl RepairBudget {
    pub fn record_sample(&mut self, sample: CpuSample, now: LocalTime) {
        if now >= self.applies_until {
            self.balance_us = 0;
        }
        if sample.is_overloaded {
            self.applies_until = now + OVERLOAD_HOLD_US;
        }

        self.balance_us = self
            .balance_us
            .saturating_add_unsigned(sample.other_us / WORK_PER_REPAIR_US)
            .saturating_sub_unsigned(sample.repair_us)
            .clamp(-MAX_DEFICIT_US, MAX_BALANCE_US);
    }

    pub fn is_in_effect(&self, now: LocalTime) -> bool {
        now < self.applies_until
    }

    pub fn is_exhausted(&self, now: LocalTime) -> bool {
        self.is_in_effect(now) && self.balance_us < 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL_US: u64 = 50_000;

    /// Runs a node for 60 s that spends a whole interval on repair whenever the budget allows it,
    /// and returns the share of its time that repair took.
    fn measure_repair_share(is_overloaded: bool) -> f64 {
        let mut budget = RepairBudget::default();
        let mut now = LocalTime::ZERO;
        let mut total_repair_us = 0;
        for _ in 0..1200 {
            let repair_us = INTERVAL_US * u64::from(!budget.is_exhausted(now));
            let sample = CpuSample {
                repair_us,
                other_us: INTERVAL_US - repair_us,
                is_overloaded,
            };
            now += INTERVAL_US;
            budget.record_sample(sample, now);
            total_repair_us += repair_us;
        }
        total_repair_us as f64 / (1200 * INTERVAL_US) as f64
    }

    #[test]
    fn repair_is_limited_to_a_tenth_of_other_work_only_under_overload() {
        assert!((0.085..0.095).contains(&measure_repair_share(true)));
        assert_eq!(measure_repair_share(false), 1.0);
    }

    #[test]
    fn deficit_is_cancelled_when_the_overload_ends() {
        let mut budget = RepairBudget::default();
        let mut sample = CpuSample {
            repair_us: 1_000_000,
            other_us: 0,
            is_overloaded: true,
        };
        budget.record_sample(sample, LocalTime::ZERO);

        let ends_at = LocalTime::ZERO + OVERLOAD_HOLD_US;
        assert!(budget.is_exhausted(ends_at - 1));
        assert!(!budget.is_exhausted(ends_at));

        sample.repair_us = 0;
        budget.record_sample(sample, ends_at);
        assert!(!budget.is_exhausted(ends_at));
    }
}
