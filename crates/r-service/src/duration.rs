//! The syntax of a duration in every flag, config file and rules file.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

/// Why text is not a duration.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DurationError {
    /// The text has the unit `M`, which could mean minutes or months.
    #[error("the unit M is ambiguous: write m for minutes, or d for days")]
    AmbiguousUnit,
    /// The text is not a sequence of numbers with units.
    #[error(transparent)]
    Syntax(#[from] humantime::DurationError),
}

/// Parses a duration such as `250ms`, `15m` or `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    // humantime reads `30M` as 30 months.
    if text.contains('M') {
        return Err(DurationError::AmbiguousUnit);
    }
    Ok(humantime::parse_duration(text.trim())?)
}

/// A setting that clap and serde both read with [`parse_duration`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DurationSetting(pub Duration);

impl FromStr for DurationSetting {
    type Err = DurationError;

    fn from_str(text: &str) -> Result<Self, DurationError> {
        parse_duration(text).map(Self)
    }
}

impl<'de> Deserialize<'de> for DurationSetting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(de::Error::custom)
    }
}

impl From<DurationSetting> for Duration {
    fn from(setting: DurationSetting) -> Self {
        setting.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_summed_and_surrounding_spaces_are_ignored() {
        assert_eq!(parse_duration(" 1h30m "), Ok(Duration::from_mins(90)));
        assert_eq!(parse_duration("250ms"), Ok(Duration::from_millis(250)));
    }

    #[test]
    fn upper_case_m_is_rejected() {
        for text in ["30M", "1h 30M", "250MS"] {
            assert_eq!(parse_duration(text), Err(DurationError::AmbiguousUnit));
        }
    }
}
