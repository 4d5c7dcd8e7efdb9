//! Reloads the keys, the tenant tables and the fleet secrets of a running node.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use r_service::logging::format_error;
use tokio::task::spawn_blocking;
use tracing::{error, warn};

use super::fleet_secrets::SecretStore;
use super::key_store::KeyStore;
use super::load::Credentials;
use crate::config::{Config, Flags, NodeConfig};

/// Installs new credentials in a running node, and counts the results.
pub struct Reloader {
    key_store: Arc<KeyStore>,
    /// `None` for a node without peers.
    secret_store: Option<Arc<SecretStore>>,
    stats: Mutex<ReloadStats>,
}

/// The results of the reloads since the node started.
#[derive(Clone, Default)]
pub struct ReloadStats {
    pub success_count: u64,
    pub failure_count: u64,
    /// The error of the last reload, or else that of a keys file that was not applied as written.
    pub last_error: Option<String>,
}

impl Reloader {
    pub fn new(key_store: Arc<KeyStore>, secret_store: Option<Arc<SecretStore>>) -> Self {
        Self {
            key_store,
            secret_store,
            stats: Mutex::default(),
        }
    }

    pub fn get_stats(&self) -> ReloadStats {
        let mut stats = self.stats.lock().clone();
        if stats.last_error.is_none() {
            stats.last_error = self.key_store.get_status().conflict.clone();
        }
        stats
    }

    /// Reads the files again, and applies every change or, if any file is invalid, none.
    ///
    /// A setting that differs from `running_config` is logged as requiring a restart.
    pub async fn reload(&self, flags: Flags, running_config: &NodeConfig) {
        match self.try_reload(flags, running_config).await {
            Ok(()) => {
                let mut stats = self.stats.lock();
                stats.success_count += 1;
                stats.last_error = None;
            }
            Err(error) => {
                let error = format_error(&error);
                let mut stats = self.stats.lock();
                stats.failure_count += 1;
                stats.last_error = Some(error.clone());
                drop(stats);
                error!(%error, "cannot reload; keeping the previous settings");
            }
        }
    }

    async fn try_reload(&self, flags: Flags, running_config: &NodeConfig) -> Result<()> {
        let key_store = self.key_store.clone();
        let (config, credentials) = spawn_blocking(move || {
            let config = Config::load(flags)?;
            let credentials = Credentials::read(&config.credentials)?;
            // This is the last step that can fail, and the first that changes the node.
            key_store.replace_keys(credentials.keys.clone())?;
            anyhow::Ok((config, credentials))
        })
        .await??;

        if let Some(secret_store) = &self.secret_store
            && let Some(secrets) = &credentials.fleet_secrets
        {
            secret_store.set_secrets(secrets);
        }

        let changed_settings = running_config.list_changed_settings(&config.node);
        if !changed_settings.is_empty() {
            warn!(settings = %changed_settings.join(","), "changed settings require a restart");
        }
        credentials.log_summary("reloaded");
        Ok(())
    }
}
