//! The groups of benchmarks, each in its own module, and their selection by name.

mod baseline;
mod client;
pub mod competitors;
mod engine;
mod group;
mod http;
mod idle;
mod memory;
mod system_calls;
mod tail;
mod throughput;
mod veth;
mod workloads;

use std::path::Path;

use anyhow::{Result, ensure};

use crate::benchmark::Benchmark;
pub use group::Group;

/// The groups on the performance page, in the order in which they run.
pub const PUBLISHED: &[Group] = &[
    competitors::GROUP,
    veth::GROUP,
    workloads::GROUP,
    tail::GROUP,
    memory::GROUP,
    idle::GROUP,
    client::GROUP,
    http::GROUP,
    engine::GROUP,
    system_calls::GROUP,
];

/// The groups that `--baseline` runs instead.
pub const BASELINE: &[Group] = &[baseline::GROUP];

/// Alternative group names that the command line accepts, each with the group's name.
const ALIASES: [(&str, &str); 2] = [
    ("peers", competitors::GROUP.name),
    ("wide", workloads::GROUP.name),
];

/// Returns the benchmarks of `groups` that are within any of `paths`, with the groups that contain
/// them. If `paths` is empty, it selects all.
pub fn select_benchmarks<'a>(
    groups: &'a [Group],
    paths: &[String],
) -> Result<(Vec<&'a Group>, Vec<Benchmark>)> {
    let paths: Vec<_> = paths.iter().map(|path| resolve_alias(path)).collect();
    let mut benchmarks: Vec<_> = groups
        .iter()
        .flat_map(|group| (group.list_benchmarks)())
        .collect();
    for path in &paths {
        ensure!(
            contains_path(&benchmarks, path),
            "no benchmark matches {path:?}; --list prints their names"
        );
    }

    if !paths.is_empty() {
        benchmarks.retain(|benchmark| paths.iter().any(|path| benchmark.is_within(path)));
    }
    let selected_groups = groups
        .iter()
        .filter(|group| contains_path(&benchmarks, group.name))
        .collect();
    Ok((selected_groups, benchmarks))
}

fn contains_path(benchmarks: &[Benchmark], path: &str) -> bool {
    benchmarks.iter().any(|benchmark| benchmark.is_within(path))
}

fn resolve_alias(path: &str) -> String {
    match ALIASES
        .iter()
        .find(|(alias, _)| Path::new(path).starts_with(alias))
    {
        Some((alias, group_name)) => path.replacen(alias, group_name, 1),
        None => path.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_names(groups: &[Group], path: &str) -> Result<Vec<String>> {
        let (_, benchmarks) = select_benchmarks(groups, &[path.to_owned()])?;
        Ok(benchmarks
            .into_iter()
            .map(|benchmark| benchmark.name)
            .collect())
    }

    #[test]
    fn path_selects_by_whole_components() {
        assert_eq!(
            select_names(BASELINE, "baseline/batched").unwrap(),
            ["baseline/batched/r-server", "baseline/batched/baseline"]
        );
        assert!(select_names(BASELINE, "baseline/batch").is_err());
    }

    #[test]
    fn alias_selects_the_same_benchmarks_as_the_group_name() {
        for (alias, path) in [("peers", "competitors"), ("wide/zipf", "workloads/zipf")] {
            assert_eq!(
                select_names(PUBLISHED, alias).unwrap(),
                select_names(PUBLISHED, path).unwrap()
            );
        }
    }

    #[test]
    fn baseline_needs_no_competitor() {
        assert!(BASELINE.iter().all(|group| group.installers.is_empty()));
    }
}
