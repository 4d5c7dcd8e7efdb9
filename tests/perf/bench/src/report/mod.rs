//! Formatting the results as Markdown, and writing them into the performance page.

mod chart;

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::benchmark::split_comparisons;
use crate::groups::{self, Group, competitors};
use crate::install::describe_competitors;
use crate::paths::get_workspace_root;
use crate::results::Results;
use crate::runner::has_complete_results;

/// Relative to the workspace root. The chart has the same path with the extension `svg`.
const PAGE_PATH: &str = "docs/reference/performance.md";
const MARKER_PREFIX: &str = "<!-- r-bench ";
const END_MARKER: &str = "<!-- r-bench end -->";

/// Returns the tables of `group`, followed by the number and duration of their samples.
pub fn format_section(results: &Results, group: &Group) -> String {
    let schedules: BTreeSet<_> = (group.list_benchmarks)()
        .iter()
        .filter_map(|benchmark| results.benchmarks.get(&benchmark.name))
        .filter(|result| result.sample_seconds > 0.0)
        .map(|result| format!("{} × {} s", result.samples.len(), result.sample_seconds))
        .collect();

    let tables = (group.format_tables)(results);
    let mut section = format!("{tables}\nGroup `{}`.", group.name);
    if !schedules.is_empty() {
        let schedules: Vec<_> = schedules.into_iter().collect();
        section += &format!(" Samples per benchmark: {}.", schedules.join(" or "));
    }
    section + "\n"
}

/// Replaces the regions of `groups` in the performance page, and leaves the others unchanged.
pub fn publish_results(results: &Results, groups: &[&Group], build_hash: u64) -> Result<()> {
    let page_path = get_workspace_root().join(PAGE_PATH);
    let mut page =
        fs::read_to_string(&page_path).with_context(|| format!("cannot read {PAGE_PATH}"))?;

    let hardware_line = format!("Hardware: {}.\n", results.machine);
    let has_other_hardware = page.contains("Hardware: ") && !page.contains(&hardware_line);
    ensure!(
        !has_other_hardware || groups.len() == groups::PUBLISHED.len(),
        "{PAGE_PATH} has results from other hardware; publish all groups at once"
    );
    replace_region(&mut page, "hardware", &hardware_line)?;

    for group in groups {
        for comparison in split_comparisons(&(group.list_benchmarks)()) {
            ensure!(
                has_complete_results(comparison, results, build_hash),
                "nothing was published, because {} has no complete result for this build",
                comparison[0].comparison_name()
            );
        }
        replace_region(&mut page, group.name, &format_section(results, group))?;
    }

    if groups
        .iter()
        .any(|group| group.name == competitors::GROUP.name)
    {
        replace_region(&mut page, "versions", &describe_competitors()?)?;
        fs::write(page_path.with_extension("svg"), chart::draw_chart(results))?;
    }
    Ok(fs::write(page_path, page)?)
}

/// Replaces all between `<!-- r-bench NAME -->` and its [`END_MARKER`] with `text`.
fn replace_region(page: &mut String, name: &str, text: &str) -> Result<()> {
    let start_marker = format!("{MARKER_PREFIX}{name} -->");
    let region = find_region(page, &start_marker)
        .with_context(|| format!("{PAGE_PATH} needs {start_marker} followed by {END_MARKER}"))?;
    page.replace_range(region, &format!("\n\n{text}\n"));
    Ok(())
}

/// Returns the range from `start_marker` to the next marker, which must be [`END_MARKER`].
fn find_region(page: &str, start_marker: &str) -> Option<Range<usize>> {
    let start = page.find(start_marker)? + start_marker.len();
    let end = start + page[start..].find(MARKER_PREFIX)?;
    page[end..].starts_with(END_MARKER).then_some(start..end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::create_full_result;

    #[test]
    fn only_the_named_region_is_replaced() {
        let create_page = |first_region: &str| {
            format!(
                "<!-- r-bench a -->{first_region}<!-- r-bench end --> prose \
                 <!-- r-bench unclosed --> more <!-- r-bench b -->old<!-- r-bench end -->"
            )
        };
        let mut page = create_page("old");

        replace_region(&mut page, "a", "new\n").unwrap();
        assert!(replace_region(&mut page, "unclosed", "new\n").is_err());
        assert!(replace_region(&mut page, "absent", "new\n").is_err());
        assert_eq!(page, create_page("\n\nnew\n\n"));
    }

    #[test]
    fn performance_page_has_every_region() {
        let mut page = fs::read_to_string(get_workspace_root().join(PAGE_PATH)).unwrap();
        let group_names = groups::PUBLISHED.iter().map(|group| group.name);
        for name in group_names.chain(["hardware", "versions"]) {
            replace_region(&mut page, name, "").unwrap();
        }
    }

    #[test]
    fn every_table_cell_finds_its_benchmark() {
        let mut results = Results::default();
        for group in groups::PUBLISHED.iter().chain(groups::BASELINE) {
            for benchmark in (group.list_benchmarks)() {
                results
                    .benchmarks
                    .insert(benchmark.name, create_full_result());
            }

            let section = format_section(&results, group);
            assert!(!section.contains("not run"), "{section}");
            // Redis is measured at only two of the memory table's sizes.
            assert!(
                group.name == "memory" || !section.contains("| – |"),
                "{section}"
            );
        }
    }
}
