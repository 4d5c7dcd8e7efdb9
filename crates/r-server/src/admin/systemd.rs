//! Notifies systemd of a node's readiness, status and liveness, as sd_notify(3) describes.
//!
//! Nothing is sent unless `NOTIFY_SOCKET` is set.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use r_fleet::{Fleet, Phase};
use r_service::systemd::{NotifyState, notify_systemd, watchdog_enabled};

use crate::credentials::Reloader;
use crate::runtime::{Liveness, PhaseTracker, clock};

const MAX_UPDATE_INTERVAL: Duration = Duration::from_secs(1);

/// Sends the notifications for one node.
pub struct SystemdNotifier {
    fleet: Arc<Fleet>,
    phase_tracker: Arc<PhaseTracker>,
    liveness: Arc<Liveness>,
    reloader: Arc<Reloader>,
    has_sent_ready: Cell<bool>,
    last_status: RefCell<String>,
}

impl SystemdNotifier {
    pub fn new(
        fleet: Arc<Fleet>,
        phase_tracker: Arc<PhaseTracker>,
        liveness: Arc<Liveness>,
        reloader: Arc<Reloader>,
    ) -> Self {
        Self {
            fleet,
            phase_tracker,
            liveness,
            reloader,
            has_sent_ready: Cell::new(false),
            last_status: RefCell::default(),
        }
    }

    pub fn notify_loading() {
        notify_systemd(&[NotifyState::Status("loading")]);
    }

    pub fn notify_stopping() {
        notify_systemd(&[NotifyState::Stopping, NotifyState::Status("stopping")]);
    }

    /// Sends `STATUS=` when it changes, `READY=1` when the node first serves, and `WATCHDOG=1`
    /// while every heartbeat is younger than half of the watchdog timeout. Never returns.
    ///
    /// A cold node sends `READY=1` too. It may be the only node, and systemd would stop it at the
    /// start timeout.
    pub async fn run_status_loop(&self) {
        let watchdog_timeout = watchdog_enabled();
        let update_interval = watchdog_timeout.map_or(MAX_UPDATE_INTERVAL, |timeout| {
            MAX_UPDATE_INTERVAL.min(timeout / 4)
        });

        let mut readiness = self.phase_tracker.subscribe();
        loop {
            self.notify_status_if_changed();
            if readiness.borrow_and_update().phase == Phase::Serving
                && !self.has_sent_ready.replace(true)
            {
                notify_systemd(&[NotifyState::Ready]);
            }
            if let Some(timeout) = watchdog_timeout
                && self.liveness.get_max_heartbeat_age() < timeout / 2
            {
                notify_systemd(&[NotifyState::Watchdog]);
            }
            let _ = tokio::time::timeout(update_interval, readiness.changed()).await;
        }
    }

    /// Runs `reload` between `RELOADING=1` and `READY=1`, which is sent even if the reload fails.
    ///
    /// A node that has not been ready yet sends neither, because systemd would take `READY=1` as
    /// the end of its startup.
    pub async fn notify_around_reload(&self, reload: impl Future<Output = ()>) {
        let was_ready = self.has_sent_ready.get();
        if was_ready && let Ok(timestamp) = NotifyState::monotonic_usec_now() {
            notify_systemd(&[NotifyState::Reloading, timestamp]);
        }

        reload.await;

        self.notify_status_if_changed();
        if was_ready {
            notify_systemd(&[NotifyState::Ready]);
        }
    }

    fn notify_status_if_changed(&self) {
        let status = self.format_status();
        if *self.last_status.borrow() != status {
            notify_systemd(&[NotifyState::Status(&status)]);
            self.last_status.replace(status);
        }
    }

    /// Returns the line that `systemctl status` shows.
    fn format_status(&self) -> String {
        let status = self.fleet.get_status(clock::monotonic_now());
        let state = match status.phase {
            Phase::Serving if status.is_cold => "serving cold",
            Phase::Serving => "serving",
            Phase::Loading | Phase::CatchingUp => "catching up",
        };
        let mut text = format!("{state} as server {}", self.fleet.identity().server_id);

        let peers = &status.peers;
        if !peers.is_empty() {
            let responding_count = peers.iter().filter(|peer| peer.phase.is_some()).count();
            text += &format!("; {responding_count} of {} peers up", peers.len());
        }
        if let Some(error) = self.reloader.get_stats().last_error {
            text += &format!("; the last reload failed: {error}");
        }
        text
    }
}
