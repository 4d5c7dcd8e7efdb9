//! The `PART=VALUE` arguments that identify a caller.

use std::io;

use anyhow::{Context, Result, ensure};
use r_client::names::REDACTED;
use zeroize::Zeroizing;

/// One key part and its value, which may be a secret.
pub struct KeyValue {
    pub part: String,
    pub value: Zeroizing<String>,
}

impl KeyValue {
    /// Parses `PART=VALUE`. This is not a clap value parser, because clap's errors quote the
    /// argument.
    pub fn parse(argument: &str) -> Result<Self> {
        let (part, value) = argument
            .split_once('=')
            .context("expected PART=VALUE, such as identity=42")?;
        // These forms from `r-ctl top` would select an unused bucket, and report that the caller is
        // not throttled.
        ensure!(
            value != REDACTED,
            "replace {REDACTED} with the real value, or with - to read it from stdin"
        );
        ensure!(
            !value.ends_with('…'),
            "a value that ends with … is truncated: give it in full, or use - to read it from stdin"
        );
        Ok(Self {
            part: part.to_owned(),
            value: Zeroizing::new(value.to_owned()),
        })
    }
}

/// Replaces each value `-` in `key_values` by a line from stdin, without surrounding white space.
pub fn read_stdin_values(key_values: &mut [KeyValue]) -> Result<()> {
    for KeyValue { value, .. } in key_values {
        if **value == "-" {
            let mut line = Zeroizing::new(String::new());
            io::stdin()
                .read_line(&mut line)
                .context("cannot read stdin")?;
            *value = Zeroizing::new(line.trim().to_owned());
        }
    }
    Ok(())
}

/// Borrows `key_values` in the form that `r-rules` takes.
pub fn to_pairs(key_values: &[KeyValue]) -> Vec<(&str, &str)> {
    key_values
        .iter()
        .map(|key_value| (key_value.part.as_str(), key_value.value.as_str()))
        .collect()
}
