//! Three peers that share one core, and what the scenarios read from them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use r_harness::{
    Node, NodeBuilder, Probe, find_free_address, generate_key, http_get, read_cpu_time, run_on_core,
};
use r_wire::{ApiKey, Resource};

use super::gso::disable_gso;
use super::throttle::CpuThrottle;
use crate::requests::BUCKETS_PER_REQUEST;

pub const NODE_COUNT: usize = 3;

/// The bound on the time from the end of a fault until the nodes agree, as in `r-trials partition`.
pub const AGREEMENT_TIMEOUT: Duration = Duration::from_secs(6);

/// The counters that are read besides `datagrams_total`, without their prefix and suffix.
const COUNTER_NAMES: [&str; 4] = [
    "kernel_drops",
    "stalls",
    "repaired_operations",
    "repaired_tokens",
];

/// A node's nonzero counters: its datagrams by outcome, and those in [`COUNTER_NAMES`].
pub type Counters = BTreeMap<String, u64>;

/// Which `r-server` runs, and where.
#[derive(Clone, Copy)]
pub struct NodeSettings<'a> {
    /// `None` selects the `r-server` in the directory of this executable.
    pub executable: Option<&'a Path>,
    pub core: usize,
    /// The share of the core to which a [`Cluster`] is throttled once it serves.
    pub cpu_percent: Option<u32>,
}

/// The addresses and keys of a fleet with two tenants.
pub struct ClusterPlan<'a> {
    settings: NodeSettings<'a>,
    /// The oldest node's address is first.
    pub addresses: [SocketAddr; NODE_COUNT],
    /// Chosen in advance, because releases differ in how they log a bound HTTP address.
    pub http_addresses: [SocketAddr; NODE_COUNT],
    pub key: ApiKey,
    pub quiet_key: ApiKey,
}

/// A running fleet with default settings.
pub struct Cluster<'a> {
    pub plan: ClusterPlan<'a>,
    _throttle: Option<CpuThrottle>,
    nodes: [Node; NODE_COUNT],
}

impl<'a> ClusterPlan<'a> {
    pub fn new(settings: NodeSettings<'a>) -> Self {
        Self {
            settings,
            addresses: [(); NODE_COUNT].map(|()| find_free_address()),
            http_addresses: [(); NODE_COUNT].map(|()| find_free_address()),
            key: generate_key(),
            quiet_key: generate_key(),
        }
    }

    /// Starts the node with `index`, pinned and without GSO, and does not wait for it.
    pub fn spawn_node(
        &self,
        index: usize,
        configure: impl FnOnce(NodeBuilder) -> NodeBuilder,
    ) -> Node {
        let keys_file = format!(
            "{} noisy\n{} quiet\n",
            *self.key.reveal(),
            *self.quiet_key.reveal()
        );
        let mut builder = Node::builder(&self.key)
            .file("keys", keys_file)
            .listen(&[self.addresses[index]])
            .peers(&self.addresses)
            .flag("--server-id", index + 1)
            .flag("--http", self.http_addresses[index]);
        if let Some(path) = self.settings.executable {
            builder = builder.executable(path);
        }
        let builder = configure(builder);

        // A thread of its own, because the load needs GSO.
        let core = self.settings.core;
        let spawner = thread::spawn(move || {
            disable_gso();
            run_on_core(core, || builder.spawn())
        });
        spawner.join().unwrap()
    }
}

impl<'a> Cluster<'a> {
    pub fn start(settings: NodeSettings<'a>) -> Self {
        let plan = ClusterPlan::new(settings);
        let mut nodes = std::array::from_fn(|index| plan.spawn_node(index, |builder| builder));
        nodes.iter_mut().for_each(Node::wait_until_serving);
        let throttle = settings
            .cpu_percent
            .map(|percent| CpuThrottle::start(settings.core, percent));
        Self {
            plan,
            _throttle: throttle,
            nodes,
        }
    }

    /// Returns the CPU time that all nodes have used.
    pub fn read_cpu_time(&self) -> Duration {
        self.nodes.iter().map(|node| read_cpu_time(node.id())).sum()
    }

    pub fn read_counters(&self) -> [Counters; NODE_COUNT] {
        self.plan.http_addresses.map(read_counters)
    }

    /// Returns the tokens that each node has charged to the first tenant's `resources`, once they
    /// are equal or [`AGREEMENT_TIMEOUT`] has passed.
    pub fn wait_for_charged_tokens(&self, resources: &[Resource]) -> [u64; NODE_COUNT] {
        let probes = self
            .plan
            .addresses
            .map(|address| Probe::new(&self.plan.key, address));
        let deadline = Instant::now() + AGREEMENT_TIMEOUT;
        loop {
            let totals = probes
                .each_ref()
                .map(|probe| sum_used_tokens(probe, resources));
            if totals == [totals[0]; NODE_COUNT] || Instant::now() >= deadline {
                return totals;
            }
            sleep(Duration::from_millis(100));
        }
    }
}

fn sum_used_tokens(probe: &Probe, resources: &[Resource]) -> u64 {
    let peeks: Vec<_> = resources
        .iter()
        .map(|&resource| Resource {
            tokens: 0,
            ..resource
        })
        .collect();
    peeks
        .chunks(BUCKETS_PER_REQUEST as usize)
        .flat_map(|chunk| probe.request_resources(chunk).decode_results())
        .map(|result| u64::from(result.used))
        .sum()
}

pub fn read_counters(http_address: SocketAddr) -> Counters {
    parse_counters(&http_get(http_address, "/metrics").1)
}

fn parse_counters(metrics: &str) -> Counters {
    let parse_line = |line: &str| {
        let (series, value) = line.strip_prefix("r_server_")?.rsplit_once(' ')?;
        let name = match series.strip_prefix(r#"datagrams_total{outcome=""#) {
            Some(labels) => labels.split('"').next()?,
            None => series
                .strip_suffix("_total")
                .filter(|name| COUNTER_NAMES.contains(name))?,
        };
        let count: u64 = value.parse().unwrap();
        (count > 0).then(|| (name.to_owned(), count))
    };
    metrics.lines().filter_map(parse_line).collect()
}

pub fn print_counters(node_index: usize, counters: &Counters) {
    let fields: Vec<_> = counters
        .iter()
        .map(|(name, count)| format!("{name}={count}"))
        .collect();
    println!("       node {}: {}", node_index + 1, fields.join(" "));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nonzero_outcomes_and_listed_counters_are_parsed() {
        let metrics = r#"# HELP r_server_stalls Pauses.
r_server_datagrams_total{outcome="shed"} 7
r_server_datagrams_total{outcome="expired"} 0
r_server_kernel_drops_total 3
r_server_catching_up_seconds_total 0.5
"#;
        let expected = [("shed".to_owned(), 7), ("kernel_drops".to_owned(), 3)];
        assert_eq!(parse_counters(metrics), expected.into());
    }
}
