//! Loads and validates a set of rules.

use std::net::IpAddr;
use std::path::Path;

use r_service::toml_text::TomlText;
use toml::de::DeTable;

use crate::compiled::{CompiledRule, EntryPath};
use crate::config::environment::{AppliedVariable, apply_overrides};
use crate::config::proxies::resolve_client_address;
use crate::config::table::{Rule, Table};
use crate::config::validate::{validate_rule, validate_table};
use crate::error::RulesError;
use crate::request::info::RequestInfo;

/// A validated [`Table`], with the environment's overrides applied.
#[derive(Clone, Debug)]
pub struct Rules {
    pub(crate) table: Table,
    /// The precomputed values of each of `table.rules`, in the same order.
    pub(crate) compiled: Vec<CompiledRule>,
    pub(crate) applied_variables: Vec<AppliedVariable>,
}

impl Rules {
    /// Reads the rules file at `path`, and applies the overrides in the process's environment.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, or as [`parse`](Self::parse) does.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, RulesError> {
        let source = path.as_ref().display().to_string();
        let text = std::fs::read_to_string(path)
            .map_err(|error| RulesError::new(error).with_location(&source))?;
        Self::parse(&text, &source, read_environment())
    }

    /// Validates a table that was built in code, and applies the overrides in the process's
    /// environment.
    ///
    /// # Errors
    ///
    /// Fails if the table or an override is invalid.
    pub fn new(table: Table) -> Result<Self, RulesError> {
        Self::build(table, read_environment(), |_, _, _| "the rules".to_owned())
    }

    /// Parses the `text` of a rules file, and applies the overrides among the environment
    /// `variables`. `source` is the file's name in error messages.
    ///
    /// # Errors
    ///
    /// Fails if the file or an override is invalid. The message starts with `SOURCE, line N` or
    /// with the name of the variable.
    pub fn parse(
        text: &str,
        source: &str,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, RulesError> {
        let toml_text = TomlText { source, text };
        let table = toml_text.parse().map_err(RulesError::new)?;

        // `Table` has no source spans, so validation errors get their lines from a second parse.
        let document = DeTable::parse(text)
            .map_err(|error| RulesError::new(toml_text.convert_error(&error)))?;
        Self::build(table, variables, |setting, index, entry_path| {
            let value = document.get_ref().get(setting);
            let element = value.and_then(|value| value.get_ref().as_array()?.get(index));
            let entry = entry_path.and_then(|(table_name, entry_name)| {
                let table = element?.get_ref().get(table_name)?;
                table.get_ref().get(entry_name)
            });
            let innermost = entry.or(element).or(value);
            let offset = innermost.map_or(0, |value| value.span().start);
            toml_text.locate_offset(offset)
        })
    }

    /// `locate(setting, index, entry_path)` returns the location of a top-level setting, or of its
    /// element at `index` if it is an array, or of that element's entry at `entry_path`.
    fn build(
        mut table: Table,
        variables: impl IntoIterator<Item = (String, String)>,
        locate: impl Fn(&str, usize, Option<EntryPath>) -> String,
    ) -> Result<Self, RulesError> {
        validate_table(&table)
            .map_err(|(setting, error)| error.with_location(locate(setting, 0, None)))?;

        let locate_in_rule = |index, rule: &Rule, entry_path: Option<EntryPath>| {
            format!(
                "{}: rule {:?}",
                locate("rule", index, entry_path),
                rule.name
            )
        };
        for (index, rule) in table.rules.iter().enumerate() {
            validate_rule(rule, &table.rules[..index])
                .map_err(|error| error.with_location(locate_in_rule(index, rule, None)))?;
        }

        let applied_variables = apply_overrides(&mut table, variables)?;
        let mut compiled = Vec::new();
        for (index, rule) in table.rules.iter().enumerate() {
            compiled.push(CompiledRule::new(&table, rule, |entry_path| {
                locate_in_rule(index, rule, entry_path)
            })?);
        }
        Ok(Self {
            table,
            compiled,
            applied_variables,
        })
    }

    /// The table, with the environment's overrides applied. A rule that is `off` has no limit and no
    /// guard.
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Creates an error whose message has the location and name of the rule at `rule_index`, then
    /// `cause`.
    ///
    /// # Panics
    ///
    /// Panics if `rule_index` is not an index of [`Table::rules`].
    pub fn error_for_rule(&self, rule_index: usize, cause: impl ToString) -> RulesError {
        RulesError::new(cause).with_location(&self.compiled[rule_index].location)
    }

    pub(crate) fn find_rule_index(&self, rule_name: &str) -> Option<usize> {
        let rules = &self.table.rules;
        rules.iter().position(|rule| rule.name == rule_name)
    }

    /// Returns the request's peer, or the address that it reports if it is a trusted proxy.
    pub(crate) fn find_client_address(&self, request: &RequestInfo) -> Option<IpAddr> {
        Some(resolve_client_address(self.table.proxies.as_ref(), request)?.address)
    }
}

/// Like `std::env::vars`, but does not panic on a variable that is not UTF-8.
fn read_environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().map(|(name, value)| {
        (
            name.to_string_lossy().into_owned(),
            value.to_string_lossy().into_owned(),
        )
    })
}
