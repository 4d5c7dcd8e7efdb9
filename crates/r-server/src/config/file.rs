//! Reads the TOML config file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use r_engine::{MAX_TENANT_NAME_BYTES, Overrides};
use r_service::config_file::ConfigFile;
use r_wire::ApiKey;

use super::flags::Flags;

/// The settings in a config file.
#[derive(Default)]
pub struct FileSettings {
    pub flags: Flags,
    /// By tenant name.
    pub tenants: BTreeMap<String, TenantConfig>,
}

/// The contents of one `[tenant.NAME]` table.
#[derive(Clone)]
pub struct TenantConfig {
    pub overrides: Overrides,
    /// The name in `/status` and `/metrics`, if it differs from the one in the keys file.
    pub display_name: Option<String>,
    /// The table's file and line, for messages.
    pub location: String,
}

impl FileSettings {
    /// Reads the file at `path`, and resolves relative paths against the file's directory.
    pub fn read(path: &Path) -> Result<Self> {
        let file = ConfigFile::read(path, "keys")?;
        let mut flags: Flags = file.parse()?;

        let path_settings = [
            &mut flags.keys,
            &mut flags.state_dir,
            &mut flags.fleet_secret,
        ];
        for setting in path_settings.into_iter().flatten() {
            *setting = file.resolve_path(&setting);
        }

        let mut tenants = BTreeMap::new();
        for (name, table) in &flags.tenant {
            let tenant = TenantConfig {
                overrides: table.to_overrides(),
                display_name: table.display_name.clone(),
                location: file.locate_offset(name.span().start),
            };
            if let Some(display_name) = &tenant.display_name {
                validate_display_name(display_name).with_context(|| tenant.location.clone())?;
            }
            tenants.insert(name.get_ref().clone(), tenant);
        }
        Ok(Self { flags, tenants })
    }
}

/// Applies the rules for a tenant name in the keys file.
fn validate_display_name(name: &str) -> Result<()> {
    ensure!(
        !ApiKey::occurs_in(name),
        "display_name contains an API key, which metrics would expose"
    );
    ensure!(
        (1..=MAX_TENANT_NAME_BYTES).contains(&name.len())
            && !name
                .contains(|character: char| character.is_whitespace() || character.is_control()),
        "display_name must be one word of 1 to {MAX_TENANT_NAME_BYTES} bytes"
    );
    Ok(())
}
