//! Reads the keys file and the fleet secret file together.

use std::collections::BTreeSet;

use anyhow::Result;
use tracing::{info, warn};

use super::fleet_secrets::{FleetSecret, read_fleet_secrets};
use super::keys_file::KeysFile;
use crate::config::CredentialsConfig;

/// A node's API keys, with their tenants' overrides, and its fleet secrets.
pub struct Credentials {
    pub keys: KeysFile,
    /// `None` for a node without peers.
    pub fleet_secrets: Option<Vec<FleetSecret>>,
}

impl Credentials {
    /// Reads the files that `config` names.
    ///
    /// # Errors
    ///
    /// Either file is unreadable or invalid.
    pub fn read(config: &CredentialsConfig) -> Result<Self> {
        let mut keys = KeysFile::read(&config.keys_path)?;
        keys.apply_tenant_configs(&config.tenants)?;

        let fleet_secrets = config
            .fleet_secret_path
            .as_deref()
            .map(read_fleet_secrets)
            .transpose()?;
        Ok(Self {
            keys,
            fleet_secrets,
        })
    }

    pub fn key_count(&self) -> usize {
        self.keys.iter().len()
    }

    pub fn tenant_count(&self) -> usize {
        self.keys.collect_tenant_names().len()
    }

    pub fn fleet_secret_count(&self) -> usize {
        self.fleet_secrets.as_ref().map_or(0, Vec::len)
    }

    /// Logs `message` with the counts above, after a warning for each tenant that has `grant_all`.
    pub fn log_summary(&self, message: &str) {
        let grant_all_tenants: BTreeSet<&str> = self
            .keys
            .iter()
            .filter(|key| key.overrides.grant_all)
            .map(|key| key.tenant.as_str())
            .collect();
        for tenant in grant_all_tenants {
            warn!(
                tenant,
                "grant_all is enabled; limits and guards are not enforced"
            );
        }

        info!(
            keys = self.key_count(),
            tenants = self.tenant_count(),
            fleet_secrets = self.fleet_secret_count(),
            "{message}"
        );
    }
}
