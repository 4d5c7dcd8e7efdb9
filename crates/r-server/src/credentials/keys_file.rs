//! The keys file. Each line is `KEY [TENANT [from=TENANT]]`, and `#` starts a comment.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use r_engine::{Engine, Overrides, Settings, TenantKey};
use r_service::secret_file::{MIN_SECRET_BYTES, iter_lines, read_secret_file};
use r_service::toml_text::format_location;
use r_wire::{ApiKey, ServerId};
use tracing::warn;

use super::assignment::{ListedKey, assign_keys, find_conflicts};
use crate::config::TenantConfig;
use crate::runtime::clock;
use crate::storage::{Assignments, Confidence};

/// Precedes the name of the tenant from which a key is moved.
const MOVE_PREFIX: &str = "from=";

/// The parsed contents of a keys file, with the config file's tenant tables.
#[derive(Clone)]
pub struct KeysFile {
    path: PathBuf,
    keys: Vec<TenantKey>,
    /// The line number of each element of `keys`.
    line_numbers: Vec<usize>,
    /// The value of `from=` for each element of `keys`.
    previous_tenants: Vec<Option<String>>,
    /// By tenant name.
    tenant_configs: BTreeMap<String, TenantConfig>,
}

impl KeysFile {
    /// Reads and parses the file at `path`.
    ///
    /// # Errors
    ///
    /// The file is unreadable, has an invalid line or has no key. No error contains a key.
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_secret_file(path, "keys", MIN_SECRET_BYTES)?;

        let mut keys = Vec::new();
        let mut line_numbers = Vec::new();
        let mut previous_tenants = Vec::new();
        for (line_number, line) in iter_lines(&text).filter(|(_, line)| !line.starts_with('#')) {
            let (key, previous_tenant) =
                parse_line(line).with_context(|| format_location(path.display(), line_number))?;
            keys.push(key);
            line_numbers.push(line_number);
            previous_tenants.push(previous_tenant.map(str::to_owned));
        }

        ensure!(
            !keys.is_empty(),
            "{} has no keys; `r-ctl key new` generates one",
            path.display()
        );
        Ok(Self {
            path: path.to_owned(),
            keys,
            line_numbers,
            previous_tenants,
            tenant_configs: BTreeMap::new(),
        })
    }

    /// Wraps a single key that exists only in memory.
    pub(crate) fn from_key(key: TenantKey) -> Self {
        Self {
            path: PathBuf::new(),
            keys: vec![key],
            line_numbers: vec![1],
            previous_tenants: vec![None],
            tenant_configs: BTreeMap::new(),
        }
    }

    /// Yields the keys in file order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &TenantKey> {
        self.keys.iter()
    }

    pub(crate) fn collect_tenant_names(&self) -> BTreeSet<&str> {
        self.iter().map(|key| key.tenant.as_str()).collect()
    }

    /// Gives each key the overrides of its entry in `tenants`.
    ///
    /// An entry that matches no key causes only a warning. An error would fail the reload that
    /// revokes a tenant's last key.
    ///
    /// # Errors
    ///
    /// A display name is already that of another tenant.
    pub(crate) fn apply_tenant_configs(
        &mut self,
        tenants: &BTreeMap<String, TenantConfig>,
    ) -> Result<()> {
        let tenant_names = self.collect_tenant_names();
        let mut used_names = tenant_names.clone();
        used_names.extend(tenants.keys().map(String::as_str));
        for (name, tenant) in tenants {
            if let Some(display_name) = &tenant.display_name {
                ensure!(
                    display_name == name || used_names.insert(display_name),
                    "{}: the display_name {display_name:?} is also the name of another tenant; \
                     in the keys file and in its table, this tenant is still {name:?}",
                    tenant.location
                );
            }
            if !tenant_names.contains(name.as_str()) {
                warn!(
                    tenant = name,
                    location = %tenant.location,
                    keys_file = %self.path.display(),
                    "tenant table has no matching key and is ignored"
                );
            }
        }

        for key in &mut self.keys {
            if let Some(tenant) = tenants.get(&key.tenant) {
                key.overrides = tenant.overrides;
            }
        }
        self.tenant_configs.clone_from(tenants);
        Ok(())
    }

    /// Returns the display name of each tenant that has one, by tenant name.
    pub(crate) fn collect_display_names(&self) -> BTreeMap<String, String> {
        self.tenant_configs
            .iter()
            .filter_map(|(name, tenant)| Some((name.clone(), tenant.display_name.clone()?)))
            .collect()
    }

    pub(crate) fn list_keys(&self) -> Vec<ListedKey<'_>> {
        self.iter()
            .zip(&self.previous_tenants)
            .map(|(tenant_key, previous_tenant)| ListedKey {
                id: tenant_key.key.id(),
                tenant: &tenant_key.tenant,
                previous_tenant: previous_tenant.as_deref(),
            })
            .collect()
    }

    /// Returns `assignments` with this file's moves, and with its new keys at `confidence`.
    pub(crate) fn assign(
        &self,
        mut assignments: Assignments,
        confidence: Confidence,
    ) -> Assignments {
        let now_unix_ms = clock::now().unix_ms;
        assign_keys(&mut assignments, &self.list_keys(), confidence, now_unix_ms);
        assignments
    }

    /// Checks that each key is listed under its tenant in `assignments`, which must come from
    /// [`assign`](Self::assign).
    ///
    /// # Errors
    ///
    /// The error names the first line that differs, and the remedies.
    pub(crate) fn check_assignments(&self, assignments: &Assignments) -> Result<()> {
        let conflict_indexes = find_conflicts(assignments, &self.list_keys());
        // A new key has a conflict only because a known key has, so prefer the oldest.
        let get_assignment = |index: usize| &assignments[&self.keys[index].key.id().0];
        let Some(&index) = conflict_indexes
            .iter()
            .min_by_key(|&&index| get_assignment(index).first_seen_unix_ms)
        else {
            return Ok(());
        };

        let assigned_tenant = &get_assignment(index).tenant;
        let listed_tenant = &self.keys[index].tenant;
        let other_lines = match conflict_indexes.len() {
            1 => String::new(),
            line_count => format!(" ({line_count} lines differ)"),
        };
        bail!(
            "{}: key {} belongs to tenant {assigned_tenant:?}, not {listed_tenant:?}{other_lines}. \
             Write that name to keep its counts; `display_name` in the config file renames a \
             tenant. To move the key without its counts, follow it with {:?}",
            format_location(self.path.display(), self.line_numbers[index]),
            self.keys[index].key.id(),
            format!("{listed_tenant} {MOVE_PREFIX}{assigned_tenant}"),
        )
    }

    /// Checks the keys as [`install`](Self::install) does, without changing a running engine.
    pub(crate) fn validate(&self) -> Result<()> {
        self.install(&Engine::new(Settings::small(ServerId(0), 0)))
    }

    /// Like [`install`](Self::install), with each key under its tenant in `assignments`.
    pub(crate) fn install_assigned(
        &self,
        engine: &Engine,
        assignments: &Assignments,
    ) -> Result<()> {
        let assigned_tenants: BTreeSet<&String> = assignments
            .values()
            .map(|assignment| &assignment.tenant)
            .collect();

        let mut keys = self.keys.clone();
        for tenant_key in &mut keys {
            let assigned_tenant = &assignments[&tenant_key.key.id().0].tenant;
            // The table of the listed name still applies if that name is not another tenant's,
            // since it may have been changed in both files.
            if let Some(tenant) = self.tenant_configs.get(assigned_tenant) {
                tenant_key.overrides = tenant.overrides;
            } else if assigned_tenants.contains(&tenant_key.tenant) {
                tenant_key.overrides = Overrides::default();
            }
            tenant_key.tenant.clone_from(assigned_tenant);
        }
        self.set_engine_keys(engine, &keys)
    }

    /// Replaces the keys of `engine` with these.
    ///
    /// # Errors
    ///
    /// The engine rejects a key, for example one that is listed for two tenants. The error names
    /// its line, and the engine keeps its previous keys.
    pub fn install(&self, engine: &Engine) -> Result<()> {
        self.set_engine_keys(engine, &self.keys)
    }

    /// `keys` has one element for each of this file's.
    fn set_engine_keys(&self, engine: &Engine, keys: &[TenantKey]) -> Result<()> {
        engine.set_keys(keys).map_err(|error| {
            let line_number = self.line_numbers[error.index()];
            anyhow!(error).context(format_location(self.path.display(), line_number))
        })
    }
}

/// Returns the key, and the value of `from=`.
fn parse_line(line: &str) -> Result<(TenantKey, Option<&str>)> {
    let mut words = line
        .split_whitespace()
        .take_while(|word| !word.starts_with('#'));
    let key = words.next().unwrap_or_default().parse()?;
    let tenant_name = words.next();
    let move_word = words.next();
    let previous_tenant = move_word.and_then(|word| word.strip_prefix(MOVE_PREFIX));

    // Tenant names appear in logs and metrics, where a key would leak.
    ensure!(
        !tenant_name.is_some_and(ApiKey::occurs_in),
        "this line has two keys; put each key on a separate line"
    );
    ensure!(
        move_word.is_some() == previous_tenant.is_some() && words.next().is_none(),
        "a tenant name is one word, and only {MOVE_PREFIX}TENANT may follow it; start a comment \
         with #"
    );
    ensure!(
        previous_tenant != Some(""),
        "{MOVE_PREFIX} needs the name of the tenant that the key leaves"
    );
    ensure!(
        !tenant_name.is_some_and(|name| name.contains(char::is_control)),
        "the tenant name has a control character"
    );
    Ok((TenantKey::new(key, tenant_name), previous_tenant))
}
