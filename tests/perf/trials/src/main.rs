//! Stress tests that check the promises in `docs/reference/guarantees.md`.
//!
//! Each one starts its own nodes, on loopback or in network namespaces, from the `r-server` in the
//! directory of this executable. It prints its measurements and one line for each check.

mod cgroup;
mod checks;
mod contention;
mod failover;
mod fleet;
mod flood;
mod loss;
mod memory_limit;
mod million;
mod overload;
mod partition;
mod requests;
mod scaling;
mod soak;
mod statistics;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, value_parser};
use r_harness::Process;

use checks::Report;

/// Stress tests of real fleets, under faults and at their limits. Exits 1 if a check fails.
#[derive(Parser)]
#[command(name = "r-trials")]
enum StressTest {
    /// Kill the oldest node under load, with r-client and with the official Rust client. Takes
    /// about 40 s; needs root.
    Failover,
    /// Drop 5% of the packets on every link. Takes about 25 s; needs root, ip and nft.
    Loss,
    /// Partition the nodes and the clients, then heal the partition. Takes about 35 s; needs root,
    /// ip and nft.
    Partition,
    /// Save, load and transfer a million live buckets. Takes about 30 s.
    Million,
    /// Send malformed, unauthenticated and duplicate datagrams at half of a node's capacity. Takes
    /// about 45 s.
    Flood,
    /// Let one tenant use all the memory that it can on a node in a limited cgroup. Takes about 50
    /// s; needs root.
    #[command(name = "ceiling")]
    MemoryLimit,
    /// Offer three nodes on one core more than they can decide. Takes about 2 minutes; needs two
    /// cores, root and chrt.
    Overload(overload::Options),
    /// Compare a node that has COUNT keys with one that has ten times as many. Takes about 15 s.
    Keys {
        /// The smaller number of keys.
        #[arg(default_value_t = 1000, value_parser = value_parser!(u64).range(1..=6000))]
        count: u64,
    },
    /// Compare a fleet of COUNT nodes with one of five times as many. Takes about 30 s.
    Nodes {
        /// The smaller number of nodes.
        #[arg(default_value_t = 3, value_parser = value_parser!(u64).range(2..=12))]
        count: u64,
    },
    /// Compare a node that has COUNT buckets with one that has ten times as many. Takes about 40 s.
    Buckets {
        /// The smaller number of buckets.
        #[arg(default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1000..=1_600_000))]
        count: u64,
    },
    /// Run a mixed load through kills, stalls, reloads and credential rotations.
    Soak {
        /// How long to run, from 1m to 12h.
        #[arg(default_value = "30m", value_parser = soak::parse_duration)]
        duration: Duration,
    },
}

fn main() -> ExitCode {
    Process::kill_all_on_panic();

    let mut report = Report::default();
    match StressTest::parse() {
        StressTest::Failover => failover::run(&mut report),
        StressTest::Loss => loss::run(&mut report),
        StressTest::Partition => partition::run(&mut report),
        StressTest::Million => million::run(&mut report),
        StressTest::Flood => flood::run(&mut report),
        StressTest::MemoryLimit => memory_limit::run(&mut report),
        StressTest::Overload(options) => overload::run(&options, &mut report),
        StressTest::Keys { count } => scaling::keys::run(count, &mut report),
        StressTest::Nodes { count } => scaling::nodes::run(count, &mut report),
        StressTest::Buckets { count } => scaling::buckets::run(count, &mut report),
        StressTest::Soak { duration } => soak::run(duration, &mut report),
    }
    report.finish()
}
