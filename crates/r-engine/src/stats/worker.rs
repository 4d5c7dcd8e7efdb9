//! The counters that one worker updates on the packet path.

use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;
use r_wire::Dialect;

use super::totals::{DecisionCounts, EngineStats, LabelStats, OutcomeCounts};
use crate::keyring::KeyEntry;
use crate::outcome::{Outcome, Verdict};

/// The label under which decisions are counted when their own label is not admitted.
const OVERFLOW_LABEL: &[u8] = b"overflow";

/// One worker's counters.
#[derive(Clone, Default)]
pub struct WorkerStats {
    /// The number of workers in the engine. Each may store its own copy of a label.
    worker_count: usize,
    outcomes: OutcomeCounts,
    queue_delay_us: u64,
    /// Indexed by tenant index, and extended on demand.
    tenants: Vec<TenantCounters>,
    label_hasher: RandomState,
}

#[derive(Clone, Default)]
struct TenantCounters {
    decisions: DecisionCounts,
    dropped_samples: u64,
    shed_datagrams: u64,
    waived_refusals: u64,
    labels: HashTable<(Box<[u8]>, LabelStats)>,
    overflow: LabelStats,
}

impl WorkerStats {
    pub fn new(worker_count: usize) -> Self {
        Self {
            worker_count,
            ..Self::default()
        }
    }

    #[inline]
    pub fn count_datagram(&mut self, outcome: Outcome) {
        self.outcomes[outcome as usize] += 1;
    }

    /// Counts `datagram_count` shed datagrams of one tenant, under their outcome too.
    #[inline]
    pub fn count_shed_datagrams(&mut self, tenant_index: u16, datagram_count: usize) {
        self.outcomes[Outcome::Shed as usize] += datagram_count as u64;
        get_counters(&mut self.tenants, tenant_index).shed_datagrams += datagram_count as u64;
    }

    pub fn set_queue_delay_us(&mut self, delay_us: u64) {
        self.queue_delay_us = delay_us;
    }

    pub fn datagram_count(&self, outcome: Outcome) -> u64 {
        self.outcomes[outcome as usize]
    }

    pub fn count_dropped_samples(&mut self, key: &KeyEntry, sample_count: u64) {
        get_counters(&mut self.tenants, key.tenant.index).dropped_samples += sample_count;
    }

    pub fn count_waived_refusal(&mut self, key: &KeyEntry) {
        get_counters(&mut self.tenants, key.tenant.index).waived_refusals += 1;
    }

    /// Counts a decision under its verdict and, if the request has one, under its `label`.
    #[inline]
    pub fn count_decision(
        &mut self,
        key: &KeyEntry,
        dialect: Dialect,
        verdict: Verdict,
        label: Option<&[u8]>,
    ) {
        let counters = get_counters(&mut self.tenants, key.tenant.index);
        counters.decisions[dialect as usize][verdict as usize] += 1;
        let Some(label) = label else { return };

        let hash = self.label_hasher.hash_one(label);
        let label_stats = match counters.labels.find_mut(hash, |(name, _)| **name == *label) {
            Some((_, label_stats)) => label_stats,
            None if key
                .tenant
                .admit_label(label, &key.quotas, self.worker_count) =>
            {
                let entry = (label.into(), LabelStats::default());
                let inserted = counters
                    .labels
                    .insert_unique(hash, entry, |(name, _)| self.label_hasher.hash_one(&**name));
                &mut inserted.into_mut().1
            }
            None => &mut counters.overflow,
        };

        if verdict == Verdict::Granted {
            label_stats.granted += 1;
        } else {
            label_stats.refused += 1;
        }
    }

    /// Adds these counters to `totals`, which must already list every tenant in index order.
    pub fn add_to(self, totals: &mut EngineStats) {
        add_elementwise(&mut totals.outcomes, &self.outcomes);
        totals.queue_delay_us = totals.queue_delay_us.max(self.queue_delay_us);

        for (tenant, counters) in totals.tenants.iter_mut().zip(self.tenants) {
            add_elementwise(
                tenant.decisions.as_flattened_mut(),
                counters.decisions.as_flattened(),
            );
            tenant.dropped_samples += counters.dropped_samples;
            tenant.shed_datagrams += counters.shed_datagrams;
            tenant.waived_refusals += counters.waived_refusals;

            let overflow = (counters.overflow != LabelStats::default())
                .then(|| (OVERFLOW_LABEL.into(), counters.overflow));
            for (label, label_stats) in counters.labels.into_iter().chain(overflow) {
                let total = tenant.labels.entry(label.into()).or_default();
                total.granted += label_stats.granted;
                total.refused += label_stats.refused;
            }
        }
    }
}

/// Returns the counters of a tenant, creating them if necessary.
#[inline]
fn get_counters(tenants: &mut Vec<TenantCounters>, tenant_index: u16) -> &mut TenantCounters {
    let index = usize::from(tenant_index);
    if index >= tenants.len() {
        tenants.resize_with(index + 1, TenantCounters::default);
    }
    &mut tenants[index]
}

fn add_elementwise(totals: &mut [u64], counts: &[u64]) {
    for (total, count) in totals.iter_mut().zip(counts) {
        *total += count;
    }
}
