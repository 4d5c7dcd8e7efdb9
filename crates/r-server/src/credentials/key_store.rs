//! The keys in use, each installed under its [assigned tenant](super::assignment).

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use r_engine::Engine;
use r_service::logging::format_error;
use r_wire::KeyId;
use tokio::task::spawn_blocking;
use tracing::{error, info, warn};

use super::assignment::{apply_loaded_state, merge_peer_assignments};
use super::keys_file::KeysFile;
use crate::storage::{
    Assignments, Confidence, StateDir, read_assignments_file, write_assignments_file,
};

/// How often assignments are saved if a peer has changed them or the last write failed.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// Installs keys in the engine, and keeps the assignments file current.
///
/// Every method except [`get_status`](Self::get_status) can block.
pub struct KeyStore {
    engine: Arc<Engine>,
    state_dir: Arc<StateDir>,
    /// The keys that had no stored assignment at startup.
    new_key_ids: HashSet<KeyId>,
    // The locks are taken in this order.
    saved: Mutex<SavedAssignments>,
    installed: Mutex<InstalledKeys>,
    status: Mutex<Arc<KeyStatus>>,
}

/// What `/status` and `/metrics` need of the keys in use.
#[derive(Default)]
pub struct KeyStatus {
    /// Set while a key is in use under a tenant other than the one in the keys file.
    pub conflict: Option<String>,
    /// By tenant name.
    pub display_names: BTreeMap<String, String>,
}

struct InstalledKeys {
    keys: KeysFile,
    assignments: Arc<Assignments>,
}

struct SavedAssignments {
    assignments: Arc<Assignments>,
    is_save_failing: bool,
}

impl KeyStore {
    /// Installs `keys` at startup. A key that is listed under another tenant keeps its assigned
    /// one, so that the node serves with its counts.
    ///
    /// # Errors
    ///
    /// The engine rejects a key.
    pub fn open(keys: KeysFile, engine: Arc<Engine>, state_dir: Arc<StateDir>) -> Result<Self> {
        let stored = read_assignments_file(state_dir.path());
        let new_key_ids = keys
            .iter()
            .map(|tenant_key| tenant_key.key.id())
            .filter(|id| !stored.contains_key(&id.0))
            .collect();
        let assignments = keys.assign(stored.clone(), Confidence::Unconfirmed);
        if keys.check_assignments(&assignments).is_err() {
            keys.validate()?;
        }
        keys.install_assigned(&engine, &assignments)?;

        let store = Self {
            engine,
            state_dir,
            new_key_ids,
            saved: Mutex::new(SavedAssignments {
                assignments: Arc::new(stored),
                is_save_failing: false,
            }),
            installed: Mutex::new(InstalledKeys {
                keys,
                assignments: Arc::new(assignments),
            }),
            status: Mutex::default(),
        };
        store.update_status(&store.installed.lock());
        Ok(store)
    }

    /// Checks the assignments against the state that the engine has loaded, and saves them.
    pub fn finish_loading(&self) {
        let tenants = self.engine.collect_stats().tenants;
        let tenants_with_state: BTreeSet<String> = tenants
            .into_iter()
            .filter(|tenant| tenant.buckets + tenant.trackers > 0)
            .map(|tenant| tenant.name)
            .collect();

        self.update_assignments(|assignments, keys| {
            let listed_keys = keys.list_keys();
            apply_loaded_state(
                assignments,
                &listed_keys,
                &self.new_key_ids,
                &tenants_with_state,
            );
        });
        self.warn_of_unassigned_state(tenants_with_state);
        self.save();
    }

    /// Replaces the keys at a reload.
    ///
    /// # Errors
    ///
    /// The engine rejects a key, or a known key is listed under another tenant. Nothing changes.
    pub fn replace_keys(&self, keys: KeysFile) -> Result<()> {
        let mut installed = self.installed.lock();
        let assignments = keys.assign((*installed.assignments).clone(), Confidence::Pinned);
        if let Err(conflict) = keys.check_assignments(&assignments) {
            keys.validate()?;
            return Err(conflict);
        }
        keys.install(&self.engine)?;

        log_moved_keys(&installed.assignments, &assignments);
        *installed = InstalledKeys {
            keys,
            assignments: Arc::new(assignments),
        };
        self.update_status(&installed);
        drop(installed);

        self.save();
        Ok(())
    }

    /// Merges some of a peer's assignments, and reinstalls the keys if that changes a tenant.
    pub fn merge_peer_assignments(&self, peer_assignments: Assignments) {
        self.update_assignments(|assignments, keys| {
            merge_peer_assignments(assignments, &keys.list_keys(), peer_assignments);
        });
    }

    pub fn get_assignments(&self) -> Arc<Assignments> {
        self.installed.lock().assignments.clone()
    }

    pub fn get_status(&self) -> Arc<KeyStatus> {
        self.status.lock().clone()
    }

    /// Writes the assignments if they have changed. A failure is only logged, so that a full disk
    /// prevents neither a start nor the revocation of a key.
    pub fn save(&self) {
        let mut saved = self.saved.lock();
        let assignments = self.get_assignments();
        // `Arc` compares its pointers first.
        if assignments == saved.assignments {
            saved.assignments = assignments;
            return;
        }

        let result = write_assignments_file(&self.state_dir, &assignments);
        match &result {
            Ok(()) => saved.assignments = assignments,
            Err(_) if saved.is_save_failing => {}
            Err(error) => warn!(%error, "cannot save the key assignments; retrying"),
        }
        saved.is_save_failing = result.is_err();
    }

    /// Calls [`save`](Self::save) every `SAVE_INTERVAL`, until it is aborted.
    pub async fn run_save_loop(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            let store = self.clone();
            let _ = spawn_blocking(move || store.save()).await;
        }
    }

    /// Applies `update` to the assignments, and to the engine if it changes a key's tenant.
    fn update_assignments(&self, update: impl FnOnce(&mut Assignments, &KeysFile)) {
        let mut installed = self.installed.lock();
        let mut assignments = (*installed.assignments).clone();
        update(&mut assignments, &installed.keys);
        // A `from=` may match only now.
        let assignments = installed.keys.assign(assignments, Confidence::Unconfirmed);

        if log_moved_keys(&installed.assignments, &assignments)
            && let Err(error) = installed.keys.install_assigned(&self.engine, &assignments)
        {
            let error = format_error(&error);
            error!(%error, "cannot install the keys under their new tenants");
            return;
        }
        installed.assignments = Arc::new(assignments);
        self.update_status(&installed);
    }

    /// Publishes the status of `installed`, and logs a conflict that it did not have before.
    fn update_status(&self, installed: &InstalledKeys) {
        let result = installed.keys.check_assignments(&installed.assignments);
        let conflict = result.err().map(|error| format_error(&error));
        if let Some(error) = &conflict
            && conflict != self.get_status().conflict
        {
            error!(%error, "a key is listed under another tenant; keeping its assigned tenant");
        }

        *self.status.lock() = Arc::new(KeyStatus {
            conflict,
            display_names: installed.keys.collect_display_names(),
        });
    }

    /// Warns of each tenant that has state but never had a known key. In a state directory without
    /// assignments, that is the only sign of a mistyped name.
    fn warn_of_unassigned_state(&self, mut tenants_with_state: BTreeSet<String>) {
        if self.new_key_ids.is_empty() {
            return;
        }
        for assignment in self.get_assignments().values() {
            tenants_with_state.remove(&assignment.tenant);
        }
        for tenant in tenants_with_state {
            warn!(
                tenant,
                "tenant has state but no key; check the tenant names in the keys file"
            );
        }
    }
}

/// Returns whether any key's tenant differs between `previous` and `current`, and logs the first
/// such key with their number.
fn log_moved_keys(previous: &Assignments, current: &Assignments) -> bool {
    let mut moved_keys = current.iter().filter_map(|(key_id, assignment)| {
        let previous_tenant = &previous.get(key_id)?.tenant;
        let tenant = &assignment.tenant;
        (previous_tenant != tenant).then_some((key_id, previous_tenant, tenant))
    });
    let Some((key_id, previous_tenant, tenant)) = moved_keys.next() else {
        return false;
    };

    let other_moved_keys = moved_keys.count();
    info!(
        key_id,
        previous_tenant, tenant, other_moved_keys, "key assigned to another tenant"
    );
    true
}
