//! The definition of a group of benchmarks.

use std::path::PathBuf;

use anyhow::Result;

use crate::benchmark::Benchmark;
use crate::results::Results;

/// Related comparisons, and the tables generated from them.
pub struct Group {
    /// The first component of its benchmarks' names, and the name of its region in the page.
    pub name: &'static str,
    /// Functions that build or install the programs that it runs, other than r-server. They are
    /// called before any measurement.
    pub installers: &'static [fn() -> Result<PathBuf>],
    /// The benchmarks of one comparison must be adjacent.
    pub list_benchmarks: fn() -> Vec<Benchmark>,
    /// Returns its tables, in Markdown.
    pub format_tables: fn(&Results) -> String,
}
