//! Group `baseline`: r-server against another r-server executable, to detect a regression. It runs
//! only with `--baseline`, and is not published.

use super::group::Group;
use super::throughput::{Comparison, Participant, R_SERVER, R_SERVER_4, create_benchmarks};
use crate::benchmark::Schedule;
use crate::load::closed_loop::Concurrency;
use crate::load::workload::Workload;
use crate::results::Results;
use crate::sample::Metric;
use crate::servers::Subject;
use crate::table::{Table, format_ratio};

pub const GROUP: Group = Group {
    name: "baseline",
    installers: &[],
    list_benchmarks: || create_benchmarks(COMPARISONS, |_| SCHEDULE),
    format_tables,
};

/// Two builds differ by less than two products do, so this takes more rounds.
const SCHEDULE: Schedule = Schedule {
    round_count: 5,
    ..Schedule::WITH_SNAPSHOT
};

const BASELINE: Participant = Participant::new(
    "baseline",
    "Baseline",
    Subject::Baseline(Workload::WITH_DETAILS),
);
const ONE_BUCKET: &[Participant] = &[R_SERVER, BASELINE];
const FOUR_BUCKETS: &[Participant] = &[
    R_SERVER_4,
    BASELINE.with_subject(Subject::Baseline(Workload::FOUR_BUCKETS)),
];

/// The same loads as in the `competitors` group.
const COMPARISONS: &[Comparison] = &[
    Comparison {
        name: "baseline/unbatched",
        title: "50 sockets, 1 bucket",
        concurrency: Concurrency::UNBATCHED,
        participants: ONE_BUCKET,
    },
    Comparison {
        name: "baseline/bursts",
        title: "50 sockets in bursts, 1 bucket",
        concurrency: Concurrency::BURSTS,
        participants: ONE_BUCKET,
    },
    Comparison {
        name: "baseline/unbatched-4",
        title: "50 sockets, 4 buckets",
        concurrency: Concurrency::UNBATCHED,
        participants: FOUR_BUCKETS,
    },
    Comparison {
        name: "baseline/bursts-4",
        title: "50 sockets in bursts, 4 buckets",
        concurrency: Concurrency::BURSTS,
        participants: FOUR_BUCKETS,
    },
    Comparison {
        name: "baseline/batched",
        title: "Batches of 64, 1 bucket",
        concurrency: Concurrency::BATCHED,
        participants: ONE_BUCKET,
    },
    Comparison {
        name: "baseline/batched-4",
        title: "Batches of 64, 4 buckets",
        concurrency: Concurrency::BATCHED,
        participants: FOUR_BUCKETS,
    },
];

/// A speedup above 1 means that r-server is faster than the baseline. Its range over the rounds
/// shows the noise.
fn format_tables(results: &Results) -> String {
    const METRIC: Metric = Metric::PerCpuSecond;

    let mut table = Table::new([
        "Load",
        "r-server, per CPU-second",
        "Baseline, per CPU-second",
        "Speedup",
        "Range of speedup",
    ]);
    for comparison in COMPARISONS {
        let r_server_name = comparison.format_benchmark_name(&R_SERVER);
        let baseline_name = comparison.format_benchmark_name(&BASELINE);
        let mut values = vec![
            results.format_value(&r_server_name, METRIC),
            results.format_value(&baseline_name, METRIC),
            format_ratio(results.compute_ratio(&r_server_name, &baseline_name, METRIC)),
        ];
        let round_speedups = results.compute_round_ratios(&r_server_name, &baseline_name, METRIC);
        if let Some([lowest, .., highest]) = round_speedups.as_deref() {
            values.push(format!("{lowest:.2}×–{highest:.2}×"));
        }
        table.add_row([comparison.title], values);
    }
    table.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::insert_rates;

    #[test]
    fn speedup_is_below_one_when_r_server_is_slower() {
        let mut results = Results::default();
        let r_server_rates = [80e3, 90e3, 190e3];
        let baseline_rates = [100e3, 100e3, 200e3];
        insert_rates(
            &mut results,
            "baseline/batched/r-server",
            1,
            &r_server_rates,
        );
        insert_rates(
            &mut results,
            "baseline/batched/baseline",
            1,
            &baseline_rates,
        );

        let table = format_tables(&results);

        let expected_row = "| Batches of 64, 1 bucket | 90k | 100k | 0.90× | 0.80×–0.95× |";
        assert!(table.contains(expected_row), "{table}");
    }
}
