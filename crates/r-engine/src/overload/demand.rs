//! Estimates each tenant's demand on one worker, and divides a work budget among the tenants.
//!
//! Only new, authentic requests and reports are demand. Forged and replayed datagrams use capacity,
//! but do not count toward any tenant's share. The cost of an interval depends only on the tenants
//! that are active.

use std::sync::Arc;

use crate::admit_fraction::AdmitFraction;
use crate::tenant::Tenant;

/// The work of a message, in addition to one unit for each of its blocks. It approximates the ratio
/// of the two costs in the engine benchmarks, and affects only the shares of different tenants.
const MESSAGE_WORK: f64 = 4.0;

/// The budget allows this much work for each datagram that shedding cannot remove: an invalid one,
/// a duplicate or an amendment. Otherwise a flood of them would drive the budget to zero.
const MIN_BUDGET_PER_UNSHEDDABLE: f64 = MESSAGE_WORK / 4.0;
/// The same for each shed datagram, for a load so high that shedding alone fills the worker.
const MIN_BUDGET_PER_SHED: f64 = MESSAGE_WORK / 32.0;

/// The weight that earlier intervals keep in a demand estimate, per interval.
const DECAY: f64 = 0.7;
/// A tenant whose decayed work is below this is no longer active.
const MIN_ACTIVE_WORK: f64 = 0.5;

/// The load on a worker in one interval. Rates are work per microsecond.
pub struct OfferedLoad {
    pub admitted_rate: f64,
    /// The smoothed rate that would be admitted without shedding.
    pub demand_rate: f64,
    /// The rate below which more shedding would not help.
    pub min_budget: f64,
    /// Whether any datagram was shed.
    pub is_limited: bool,
    /// Whether invalid datagrams were more than half as many as admitted messages.
    pub is_flooded: bool,
}

#[derive(Default)]
pub struct DemandMeter {
    /// The decayed sum of the work that each tenant offered, by tenant index. It is 0 for a tenant
    /// that is not active.
    offered_work: Vec<f64>,
    active_tenants: Vec<Arc<Tenant>>,
    /// The decayed sum of the time in which `offered_work` arrived.
    span_us: f64,
    admitted_work: f64,
    admitted_count: u64,
    rejected_count: u64,
    unsheddable_count: u64,
    shed_count: u64,
}

impl DemandMeter {
    /// Records a message with `block_count` blocks that `fraction` admitted. It also
    /// represents the tenant's messages that were shed, which cannot be authenticated.
    #[inline]
    pub fn record_admitted(
        &mut self,
        tenant: &Arc<Tenant>,
        fraction: AdmitFraction,
        block_count: usize,
    ) {
        let index = usize::from(tenant.index);
        if self.offered_work.get(index).is_none_or(|&work| work == 0.0) {
            self.activate_tenant(tenant);
        }

        let work = MESSAGE_WORK + block_count as f64;
        self.admitted_work += work;
        self.admitted_count += 1;
        self.offered_work[index] += if fraction == AdmitFraction::ALL {
            work
        } else {
            work / fraction.to_share()
        };
    }

    /// Records datagrams that were malformed, stale or not authentic.
    #[inline]
    pub fn record_rejected(&mut self, datagram_count: usize) {
        self.rejected_count += datagram_count as u64;
        self.record_unsheddable(datagram_count);
    }

    #[inline]
    pub fn record_unsheddable(&mut self, datagram_count: usize) {
        self.unsheddable_count += datagram_count as u64;
    }

    #[inline]
    pub fn record_shed(&mut self, datagram_count: usize) {
        self.shed_count += datagram_count as u64;
    }

    /// Ends an interval whose datagrams arrived in `span_us`.
    pub fn finish_interval(&mut self, span_us: f64) -> OfferedLoad {
        self.span_us += span_us;
        let offered_work: f64 = self.iter_offered_work().sum();
        let min_work = self.unsheddable_count as f64 * MIN_BUDGET_PER_UNSHEDDABLE
            + self.shed_count as f64 * MIN_BUDGET_PER_SHED;

        OfferedLoad {
            admitted_rate: self.admitted_work / span_us,
            demand_rate: offered_work / self.span_us,
            min_budget: min_work / span_us,
            is_limited: self.shed_count > 0,
            is_flooded: 2 * self.rejected_count > self.admitted_count,
        }
    }

    /// Divides `budget` by max-min fairness: no tenant gets more than it demands, and those that
    /// get less get equal amounts. Yields the latter with their fractions, lowest first.
    pub fn divide_budget(
        &mut self,
        budget: f64,
    ) -> impl Iterator<Item = (Arc<Tenant>, AdmitFraction)> {
        let offered_work = &self.offered_work;
        let get_work = move |tenant: &Arc<Tenant>| offered_work[usize::from(tenant.index)];
        self.active_tenants
            .sort_unstable_by(|left, right| get_work(right).total_cmp(&get_work(left)));

        let mut remaining_work = budget * self.span_us;
        let mut limited_tenants = self.active_tenants.as_slice();
        while let Some((smallest, others)) = limited_tenants.split_last()
            && get_work(smallest) * limited_tenants.len() as f64 <= remaining_work
        {
            remaining_work -= get_work(smallest);
            limited_tenants = others;
        }

        limited_tenants.iter().map(move |tenant| {
            let share = remaining_work / limited_tenants.len() as f64 / get_work(tenant);
            (tenant.clone(), AdmitFraction::from_share(share))
        })
    }

    /// Starts the next interval. Earlier intervals are discarded unless `is_overloaded`, so that a
    /// spike is not averaged with the load before it.
    pub fn start_interval(&mut self, is_overloaded: bool) {
        let decay = if is_overloaded { DECAY } else { 0.0 };
        self.span_us *= decay;
        self.active_tenants.retain(|tenant| {
            let work = &mut self.offered_work[usize::from(tenant.index)];
            *work *= decay;
            if *work < MIN_ACTIVE_WORK {
                *work = 0.0;
            }
            *work > 0.0
        });

        self.admitted_work = 0.0;
        self.admitted_count = 0;
        self.rejected_count = 0;
        self.unsheddable_count = 0;
        self.shed_count = 0;
    }

    #[cold]
    fn activate_tenant(&mut self, tenant: &Arc<Tenant>) {
        let min_len = usize::from(tenant.index) + 1;
        self.offered_work
            .resize(self.offered_work.len().max(min_len), 0.0);
        self.active_tenants.push(tenant.clone());
    }

    fn iter_offered_work(&self) -> impl Iterator<Item = f64> {
        self.active_tenants
            .iter()
            .map(|tenant| self.offered_work[usize::from(tenant.index)])
    }
}
