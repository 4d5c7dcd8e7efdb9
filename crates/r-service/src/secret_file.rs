//! Reads files that hold secrets, or that might if the wrong path was given.
//!
//! No error repeats a file's contents, or a secret that was given in place of a path.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use r_wire::ApiKey;
use zeroize::Zeroizing;

use crate::toml_text::format_location;

/// Every API key and every fleet secret is at least this long.
pub const MIN_SECRET_BYTES: usize = 32;

/// Enough for two keys, with the longest name, for each tenant that a node can have.
const MAX_FILE_MIB: usize = 64;
const MAX_FILE_BYTES: usize = MAX_FILE_MIB << 20;

/// Buffer capacity beyond the file's length: for the read that detects its end, and for the
/// contents of a pipe, which has no length.
const SPARE_BYTES: usize = 4096;

const ENCODING_REMEDY: &str = "save the file as UTF-8 (not UTF-16), with LF or CRLF line ends";

/// Reads the file at `path`. Errors call it "the `description` file".
///
/// `min_secret_bytes` is the length of the shortest secret that a user might pass as `path`. If a
/// path that does not exist is that long, the error omits it.
///
/// # Errors
///
/// The file cannot be read, is over 64 MiB, is not UTF-8, or has CR-only line ends.
pub fn read_secret_file(
    path: &Path,
    description: &str,
    min_secret_bytes: usize,
) -> Result<Zeroizing<String>> {
    let source = path.display().to_string();
    let result = File::open(path).and_then(|file| read_bounded(&file, file.metadata()?.len()));
    check_text(result, &source, || {
        if could_be_secret(path, min_secret_bytes) {
            format!(
                "cannot read the {description} file (its path is not shown, in case it is a secret)"
            )
        } else {
            format!("cannot read the {description} file {source}")
        }
    })
}

/// Reads standard input to its end, with the checks of [`read_secret_file`].
pub fn read_secret_stdin() -> Result<Zeroizing<String>> {
    let result = read_bounded(io::stdin(), 0);
    check_text(result, "stdin", || "cannot read stdin".to_owned())
}

/// Yields each line that is not blank, with its line number, and without a BOM or surrounding
/// whitespace.
pub fn iter_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let trimmed_lines = text
        .lines()
        .map(|line| line.trim_start_matches('\u{feff}').trim());
    (1..)
        .zip(trimmed_lines)
        .filter(|(_, line)| !line.is_empty())
}

/// Parses the one API key in `text`, which is a bare key or a server's keys file with one key.
/// Errors call the text `source`.
pub fn parse_single_key(text: &str, source: &str) -> Result<ApiKey> {
    // In a keys file, the tenant's name follows the key.
    let mut first_words = iter_lines(text)
        .filter(|(_, line)| !line.starts_with('#'))
        .filter_map(|(_, line)| line.split_whitespace().next());

    let Some(word) = first_words.next() else {
        bail!("{source} must hold exactly one key, and holds none");
    };
    let key = word
        .parse()
        .with_context(|| format!("{source}: the API key is not valid"))?;
    ensure!(
        first_words.next().is_none(),
        "{source} must hold exactly one key, and holds more"
    );
    Ok(key)
}

/// Reads up to one byte more than `MAX_FILE_BYTES`.
fn read_bounded(reader: impl Read, expected_bytes: u64) -> io::Result<Zeroizing<String>> {
    // A reallocation would leave a copy of the secrets that nothing zeroizes.
    let capacity = expected_bytes.min(MAX_FILE_BYTES as u64) as usize + SPARE_BYTES;
    let mut text = Zeroizing::new(String::with_capacity(capacity));
    reader
        .take(MAX_FILE_BYTES as u64 + 1)
        .read_to_string(&mut text)?;
    Ok(text)
}

/// Checks the size and the encoding of what [`read_bounded`] returned.
fn check_text(
    result: io::Result<Zeroizing<String>>,
    source: &str,
    describe_read_error: impl FnOnce() -> String,
) -> Result<Zeroizing<String>> {
    let text = result.map_err(|error| match error.kind() {
        ErrorKind::InvalidData => anyhow!("{source}: {ENCODING_REMEDY}"),
        _ => anyhow!(error).context(describe_read_error()),
    })?;
    ensure!(
        text.len() <= MAX_FILE_BYTES,
        "{source} is over {MAX_FILE_MIB} MiB"
    );

    if let Some((number, _)) = iter_lines(&text).find(|(_, line)| line.contains(['\r', '\0'])) {
        bail!("{}: {ENCODING_REMEDY}", format_location(source, number));
    }
    Ok(text)
}

/// Whether the part of `path` that does not exist is long enough to be a secret.
fn could_be_secret(path: &Path, min_secret_bytes: usize) -> bool {
    let existing_ancestor = path.ancestors().find(|ancestor| ancestor.exists());
    // A secret may itself start with a slash, so `/` counts as part of it.
    let existing_bytes =
        existing_ancestor.map_or(0, |ancestor| ancestor.as_os_str().len().saturating_sub(1));
    path.as_os_str().len() - existing_bytes >= min_secret_bytes
}

#[cfg(test)]
mod tests {
    use r_wire::{AuthMethod, KeyFormat, Quotas};

    use super::*;

    fn get_read_error(path: &str) -> String {
        let result = read_secret_file(Path::new(path), "token", 16);
        format!("{:#}", result.unwrap_err())
    }

    #[test]
    fn file_is_read_without_reallocation() {
        let text = read_secret_file(Path::new("Cargo.toml"), "sample", MIN_SECRET_BYTES).unwrap();
        assert_eq!(text.capacity(), text.len() + SPARE_BYTES);
    }

    #[test]
    fn missing_path_is_shown_only_if_too_short_for_a_secret() {
        assert!(get_read_error("src/tokens").contains("src/tokens"));
        assert!(!get_read_error("0123456789abcdef").contains("0123"));
    }

    #[test]
    fn endless_file_is_rejected() {
        assert_eq!(get_read_error("/dev/zero"), "/dev/zero is over 64 MiB");
    }

    #[test]
    fn single_key_is_parsed_from_a_keys_file() {
        let key = ApiKey::generate(AuthMethod::Aes, KeyFormat::V1, Quotas::default()).unwrap();
        let line = format!("{} shop\r\n", key.reveal().as_str());

        let text = format!("\u{feff}# comment\r\n\r\n{line}");
        assert_eq!(parse_single_key(&text, "keys").unwrap().id(), key.id());
        for text in [String::new(), line.repeat(2)] {
            let error = parse_single_key(&text, "keys").unwrap_err().to_string();
            assert!(
                error.starts_with("keys must hold exactly one key"),
                "{error}"
            );
        }
    }
}
