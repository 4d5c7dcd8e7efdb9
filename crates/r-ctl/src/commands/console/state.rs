//! What the console knows of the fleet. `console/js/types.d.ts` describes its JSON form.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use r_client::top::{BucketRow, Top};
use r_rules::Rules;
use serde::Serialize;
use tokio::sync::Notify;

use super::fleet_view::{FleetView, Rates};
use crate::commands::doctor::Finding;

/// The page's longest time range.
const HISTORY_DURATION_MS: u64 = 15 * 60 * 1000;
/// One point each second for [`HISTORY_DURATION_MS`], and one at its start.
const MAX_HISTORY_POINTS: usize = 901;
/// Rows are kept after they leave the top tables, so that an open row can still be reset.
const MAX_RECENT_ROWS: usize = 8192;

pub struct SharedState {
    state: Mutex<State>,
    /// Notified when a user requests a run of doctor.
    pub doctor_request: Notify,
    /// Notified when a node or the top tables become available or unavailable.
    pub health_change: Notify,
}

/// Each reading is `None` until its first attempt has finished.
#[derive(Default, Serialize)]
pub struct State {
    pub fleet: Option<Reading<FleetView>>,
    history: VecDeque<HistoryPoint>,
    pub top: Option<Reading<Top>>,
    pub doctor: Option<Reading<Vec<Finding>>>,
    pub is_doctor_running: bool,
    has_rules: bool,
    /// Why the last reload failed, in which case `rules` is the previous version.
    pub rules_error: Option<String>,
    #[serde(skip)]
    pub rules: Option<Arc<Rules>>,
    /// Each bucket's latest row, the most recently listed first.
    #[serde(skip)]
    pub recent_rows: VecDeque<BucketRow>,
}

/// The result of one attempt to read the fleet: a value or an error.
#[derive(Serialize)]
pub struct Reading<T> {
    time_ms: u64,
    pub value: Option<T>,
    error: Option<String>,
}

#[derive(Serialize)]
struct HistoryPoint {
    time_ms: u64,
    /// `None` is a gap in the charts.
    rates: Option<Rates>,
}

impl SharedState {
    pub fn new(rules: Option<Rules>) -> Self {
        Self {
            state: Mutex::new(State {
                has_rules: rules.is_some(),
                rules: rules.map(Arc::new),
                ..State::default()
            }),
            doctor_request: Notify::new(),
            health_change: Notify::new(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Starts a run of doctor, unless one is in progress or has been requested.
    pub fn request_doctor_run(&self) {
        if !std::mem::replace(&mut self.lock().is_doctor_running, true) {
            self.doctor_request.notify_one();
        }
    }
}

impl<T> Reading<T> {
    pub fn new(time_ms: u64, result: Result<T>) -> Self {
        Self {
            time_ms,
            error: result.as_ref().err().map(|error| format!("{error:#}")),
            value: result.ok(),
        }
    }
}

impl State {
    /// Stores `reading`, and appends its rates to the history. Returns whether it differs from a
    /// previous reading in the state of a node.
    pub fn record_fleet(&mut self, reading: Reading<FleetView>) -> bool {
        let time_ms = reading.time_ms;
        // The upper bound keeps the times ascending if the clock steps backwards.
        let retained_times = time_ms.saturating_sub(HISTORY_DURATION_MS)..time_ms;
        self.history
            .retain(|point| retained_times.contains(&point.time_ms));
        if self.history.len() == MAX_HISTORY_POINTS {
            self.history.pop_front();
        }
        let rates = reading.value.as_ref().and_then(|fleet| fleet.rates);
        self.history.push_back(HistoryPoint { time_ms, rates });

        let list_states = |reading: &Reading<FleetView>| -> Vec<_> {
            let nodes = reading.value.iter().flat_map(|fleet| &fleet.nodes);
            nodes.map(|node| node.state).collect()
        };
        let states = list_states(&reading);
        let previous = self.fleet.replace(reading);
        previous.is_some_and(|previous| list_states(&previous) != states)
    }

    /// Stores `reading`. Returns whether exactly one of it and the previous reading is an error.
    pub fn record_top(&mut self, reading: Reading<Top>) -> bool {
        if let Some(top) = &reading.value {
            let mut ids = HashSet::new();
            let listed_rows = top.refused.iter().chain(&top.busiest).cloned();
            self.recent_rows = listed_rows
                .chain(std::mem::take(&mut self.recent_rows))
                .filter(|row| ids.insert(row.id))
                .take(MAX_RECENT_ROWS)
                .collect();
        }

        let is_error = reading.error.is_some();
        let previous = self.top.replace(reading);
        previous.is_some_and(|previous| previous.error.is_some() != is_error)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn record_times(times_ms: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let mut state = State::default();
        for time_ms in times_ms {
            state.record_fleet(Reading::new(time_ms, Err(anyhow!("unreachable"))));
        }
        state.history.iter().map(|point| point.time_ms).collect()
    }

    #[test]
    fn history_is_bounded_in_length_and_in_age() {
        assert_eq!(record_times(0..2000), Vec::from_iter(1099..2000));
        assert_eq!(record_times([0, 1000, 901_000]), [1000, 901_000]);
    }

    #[test]
    fn history_stays_ascending_when_the_clock_steps_backwards() {
        assert_eq!(record_times([1000, 2000, 3000, 2000]), [1000, 2000]);
    }
}
