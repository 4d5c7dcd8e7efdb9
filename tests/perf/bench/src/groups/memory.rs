//! Group `memory`: resident memory per live bucket.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use r_harness::read_resident_bytes;

use super::group::Group;
use crate::benchmark::{Benchmark, Sampler, Schedule};
use crate::install::install_redis;
use crate::load::workload::{EXACT_LIMIT, MILLION, Workload};
use crate::results::Results;
use crate::sample::{Metric, Sample};
use crate::servers::competitor::{Competitor, Limiter};
use crate::servers::nodes::{Nodes, Topology};
use crate::servers::{LOOPBACK, Server};
use crate::table::{Table, Target};

pub const GROUP: Group = Group {
    name: "memory",
    installers: &[install_redis],
    list_benchmarks,
    format_tables,
};

/// Bucket counts in millions. With only powers of two, a table that grows by doubling would have
/// the same load factor each time.
const R_SERVER_MILLIONS: [u64; 5] = [1, 2, 3, 5, 10];
const REDIS_MILLIONS: [u64; 2] = [1, 10];
/// Numbers of window entries in each of a million buckets.
const ENTRY_COUNTS: [u64; 2] = [4, 16];
const MAX_BYTES_PER_BUCKET: f64 = 45.0;
/// The time after a fill by which a node's dedup cache is empty and Redis has finished rehashing.
const SETTLE_TIME: Duration = Duration::from_secs(11);

fn format_size_name(server_name: &str, millions: u64) -> String {
    format!("memory/filled/{server_name}-{millions}m")
}

fn format_entries_name(entry_count: u64) -> String {
    format!("memory/filled/{entry_count}-entries")
}

fn list_benchmarks() -> Vec<Benchmark> {
    let with_entries = ENTRY_COUNTS.map(|entry_count| {
        let workload = Workload {
            grants_per_bucket: entry_count,
            limit: EXACT_LIMIT,
            ..Workload::REFERENCE
        };
        create_node_benchmark(format_entries_name(entry_count), workload)
    });
    let redis = REDIS_MILLIONS.map(|millions| {
        let key_count = millions * MILLION;
        let name = format_size_name("redis", millions);
        Benchmark::new(name, Schedule::ONCE, move |context| {
            let redis = Competitor::start(context, LOOPBACK, Limiter::RedisIncrex, key_count)?;
            fill_and_measure(redis, key_count)
        })
    });
    let r_server = R_SERVER_MILLIONS.map(|millions| {
        let workload = Workload {
            live_bucket_count: millions * MILLION,
            ..Workload::REFERENCE
        };
        create_node_benchmark(format_size_name("r-server", millions), workload)
    });
    with_entries
        .into_iter()
        .chain(redis)
        .chain(r_server)
        .collect()
}

fn create_node_benchmark(name: String, workload: Workload) -> Benchmark {
    Benchmark::new(name, Schedule::ONCE, move |context| {
        let nodes = Nodes::start(context, LOOPBACK, workload, Topology::Single)?;
        fill_and_measure(nodes, workload.live_bucket_count)
    })
}

/// Fills `server`, and returns a sampler of its resident set's growth divided by `bucket_count`.
fn fill_and_measure(server: impl Server, bucket_count: u64) -> Result<Sampler<'static>> {
    let empty_bytes = read_resident_bytes(server.pid()) as f64;
    server.fill_buckets()?;
    let filled_at = Instant::now();

    Ok(Box::new(move |_| {
        sleep(SETTLE_TIME.saturating_sub(filled_at.elapsed()));
        let growth_bytes = read_resident_bytes(server.pid()) as f64 - empty_bytes;
        Ok(Sample::default().with(Metric::Bytes, growth_bytes / bucket_count as f64))
    }))
}

fn format_tables(results: &Results) -> String {
    let mut table = Table::new(["Live buckets", "r-server", "Redis INCREX", "Target"]);
    for millions in R_SERVER_MILLIONS {
        let r_server_name = format_size_name("r-server", millions);
        let redis_name = format_size_name("redis", millions);
        let title = format!("{millions} million, with one grant each");
        let values = [
            results.format_value(&r_server_name, Metric::Bytes),
            results.format_value(&redis_name, Metric::Bytes),
            Target::AtMost(MAX_BYTES_PER_BUCKET).format_result(
                results.get_value(&r_server_name, Metric::Bytes),
                &format!("{MAX_BYTES_PER_BUCKET} B"),
            ),
        ];
        table.add_row([title.as_str()], values);
    }
    for entry_count in ENTRY_COUNTS {
        let title = format!("1 million, with {entry_count} window entries each");
        let bytes = results.format_value(&format_entries_name(entry_count), Metric::Bytes);
        table.add_row([title.as_str()], [bytes]);
    }
    table.to_string()
}
