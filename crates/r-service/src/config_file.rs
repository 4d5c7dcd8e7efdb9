//! A program's TOML config file.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use r_wire::ApiKey;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use crate::secret_file::{MIN_SECRET_BYTES, iter_lines, read_secret_file};
use crate::toml_text::{TomlError, TomlText, format_location};

/// The text of a config file that contains no API key.
pub struct ConfigFile {
    directory: PathBuf,
    source: String,
    text: Zeroizing<String>,
}

impl ConfigFile {
    /// Reads the file at `path`. `key_setting` is the setting that names the file of API keys.
    ///
    /// # Errors
    ///
    /// As for [`read_secret_file`], or if a line other than a comment contains an API key. Errors,
    /// logs and the status page repeat settings, so they would reveal it.
    pub fn read(path: &Path, key_setting: &str) -> Result<Self> {
        let text = read_secret_file(path, "config", MIN_SECRET_BYTES)?;
        let source = path.display().to_string();

        let line_with_key =
            iter_lines(&text).find(|(_, line)| !line.starts_with('#') && ApiKey::occurs_in(line));
        if let Some((number, _)) = line_with_key {
            bail!(
                "{}: keys go in a file of their own; give its path as `{key_setting}`",
                format_location(source, number)
            );
        }

        let directory = path.parent().unwrap_or(Path::new("")).to_owned();
        Ok(Self {
            directory,
            source,
            text,
        })
    }

    /// Deserializes the settings.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, TomlError> {
        self.as_toml().parse()
    }

    /// Returns `PATH, line N` for the byte at `offset`.
    pub fn locate_offset(&self, offset: usize) -> String {
        self.as_toml().locate_offset(offset)
    }

    /// Resolves a path that the file contains, which is relative to the file's directory.
    pub fn resolve_path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.directory.join(path)
    }

    fn as_toml(&self) -> TomlText<'_> {
        TomlText {
            source: &self.source,
            text: &self.text,
        }
    }
}
