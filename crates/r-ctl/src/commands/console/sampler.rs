//! The loops that keep the console's state current, however many pages are open. None returns.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use r_client::Client;
use r_rules::Rules;
use r_service::file_watcher::FileWatcher;
use r_wire::KeyId;
use tokio::time::{self, Interval, MissedTickBehavior};

use super::fleet_view::FleetView;
use super::state::{Reading, SharedState};
use crate::commands::doctor::{TenantScope, diagnose_fleet};
use crate::commands::status::row::NodeRow;
use crate::commands::status::sample_fleet;
use crate::inspect::{InspectArgs, get_unix_time_ms};

const NODES_INTERVAL: Duration = Duration::from_secs(1);
const TOP_INTERVAL: Duration = Duration::from_secs(2);
const DOCTOR_INTERVAL: Duration = Duration::from_mins(5);
/// The minimum delay between two runs of doctor, if a user requests the second.
const REQUESTED_DOCTOR_DELAY: Duration = Duration::from_secs(1);
/// The additional delay if a change of the fleet's health causes the second.
const AUTOMATIC_DOCTOR_DELAY: Duration = Duration::from_secs(10);

pub async fn sample_nodes(state: &SharedState, inspect: &InspectArgs, key_id: KeyId) {
    let key_id = key_id.to_string();
    let mut interval = create_interval(NODES_INTERVAL);
    let mut previous_rows = Vec::new();
    loop {
        interval.tick().await;
        let result = read_nodes(inspect).await.map(|rows| {
            let view = FleetView::new(&previous_rows, &rows, &key_id);
            previous_rows = rows;
            view
        });
        if state
            .lock()
            .record_fleet(Reading::new(get_unix_time_ms(), result))
        {
            state.health_change.notify_one();
        }
    }
}

pub async fn sample_top(state: &SharedState, client: &Client) {
    let mut interval = create_interval(TOP_INTERVAL);
    loop {
        interval.tick().await;
        let result = client.top().await.map_err(Into::into);
        if state
            .lock()
            .record_top(Reading::new(get_unix_time_ms(), result))
        {
            state.health_change.notify_one();
        }
    }
}

pub async fn run_doctor(state: &SharedState, inspect: &InspectArgs, unit: Option<Duration>) {
    loop {
        state.lock().is_doctor_running = true;
        let result = diagnose_fleet(inspect, unit, TenantScope::Own).await;
        state.lock().doctor = Some(Reading::new(get_unix_time_ms(), result));
        state.lock().is_doctor_running = false;

        time::sleep(REQUESTED_DOCTOR_DELAY).await;
        let health_change = async {
            time::sleep(AUTOMATIC_DOCTOR_DELAY).await;
            state.health_change.notified().await;
        };
        tokio::select! {
            () = state.doctor_request.notified() => {}
            () = health_change => {}
            () = time::sleep(DOCTOR_INTERVAL) => {}
        }
    }
}

pub async fn reload_rules(state: &SharedState, path: Option<PathBuf>, mut watcher: FileWatcher) {
    let Some(path) = path else {
        return std::future::pending().await;
    };
    loop {
        watcher.wait_for_change().await;
        let path = path.clone();
        let result = tokio::task::spawn_blocking(|| Rules::load(path)).await;

        let mut state = state.lock();
        match result.expect("loading rules does not panic") {
            Ok(rules) => {
                state.rules = Some(Arc::new(rules));
                state.rules_error = None;
            }
            Err(error) => state.rules_error = Some(error.to_string()),
        }
    }
}

async fn read_nodes(inspect: &InspectArgs) -> Result<Vec<NodeRow>> {
    let sample = sample_fleet(inspect, &[], None).await?;
    ensure!(!sample.nodes.is_empty(), sample.dns_problems.join("; "));
    Ok(sample.nodes)
}

fn create_interval(period: Duration) -> Interval {
    let mut interval = time::interval(period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}
