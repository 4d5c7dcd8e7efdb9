//! Markdown tables, and the formatting of their cells.

use std::fmt;

pub struct Table {
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<'a>(header: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            header: header.into_iter().map(String::from).collect(),
            rows: Vec::new(),
        }
    }

    /// Adds a row of `labels` followed by `values`, padded with empty cells.
    pub fn add_row<'a>(
        &mut self,
        labels: impl IntoIterator<Item = &'a str>,
        values: impl IntoIterator<Item = String>,
    ) {
        let mut row: Vec<_> = labels.into_iter().map(String::from).chain(values).collect();
        row.resize(self.header.len(), String::new());
        self.rows.push(row);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "| {} |", self.header.join(" | "))?;
        writeln!(formatter, "|{}", "---|".repeat(self.header.len()))?;
        for row in &self.rows {
            writeln!(formatter, "| {} |", row.join(" | "))?;
        }
        Ok(())
    }
}

/// A performance target. Missing it is reported in the table, and does not fail the run.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    /// Formats the target, with its bound written as `bound_text`, and whether `value` meets it.
    pub fn format_result(self, value: Option<f64>, bound_text: &str) -> String {
        let (operator, is_met) = match self {
            Self::AtLeast(minimum) => ("≥", value.map(|value| value >= minimum)),
            Self::AtMost(maximum) => ("≤", value.map(|value| value <= maximum)),
        };
        format_target(&format!("{operator} {bound_text}"), is_met)
    }

    /// Like [`Target::format_result`], for a bound that is a ratio.
    pub fn format_ratio_result(self, ratio: Option<f64>) -> String {
        let (Self::AtLeast(bound) | Self::AtMost(bound)) = self;
        self.format_result(ratio, &format!("{bound}×"))
    }
}

/// Formats a target and its status. `is_met` is `None` if the benchmark has no result.
pub fn format_target(description: &str, is_met: Option<bool>) -> String {
    match is_met {
        Some(true) => format!("{description}: met"),
        Some(false) => format!("{description}: **missed**"),
        None => format!("{description}: not run"),
    }
}

/// Formats `value` with `format_value`, or as a dash if the benchmark has no result.
pub fn format_cell(value: Option<f64>, format_value: impl FnOnce(f64) -> String) -> String {
    value.map_or_else(|| "–".into(), format_value)
}

pub fn format_ratio(ratio: Option<f64>) -> String {
    format_cell(ratio, |ratio| format!("{ratio:.2}×"))
}
