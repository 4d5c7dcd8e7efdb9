//! The types of fault, and the generation of a run's fault schedule.

use rand::RngExt;

use crate::constants::{CLIENT_COUNT, MAX_NODES, MS, SECOND};
use crate::random::{SeededRng, choose_one};

/// The duration of [`Fault::PauseLoad`]. It exceeds a call's horizon, so no call is pending after
/// it.
pub const LOAD_PAUSE_US: u64 = 100 * MS;

/// The time that a link needs to detect the end of a partition and complete the repair.
const PARTITION_REPAIR_US: u64 = 2 * SECOND;

/// Selects the faults of a run. The milder the faults, the stricter the checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScenarioKind {
    /// No faults. Datagrams are only delayed, reordered and duplicated.
    Healthy,
    /// Restarts and stalls. Each is injected only when every node is serving.
    OneAtATime,
    /// Packet loss, connection resets, stale DNS records and partitions of up to two seconds.
    Lossy,
    /// All of the above concurrently, plus partitions of up to 12 seconds and wall clock steps.
    Chaos,
    /// Like `Chaos`, after a partition of 10 seconds to 10 minutes has started.
    LongPartition,
    /// No faults, but nodes have finite capacity and a spike of load exceeds it.
    Overload,
}

impl ScenarioKind {
    /// Whether a fault may start before the fleet has recovered from the previous one.
    pub fn has_concurrent_faults(self) -> bool {
        matches!(self, Self::Chaos | Self::LongPartition)
    }
}

#[derive(Clone, Debug)]
pub enum Fault {
    Restart {
        node: usize,
        /// Whether the node saves a snapshot before it stops.
        is_graceful: bool,
        wipes_disk: bool,
        downtime_us: u64,
    },
    /// Clients make no calls for [`LOAD_PAUSE_US`].
    PauseLoad,
    /// Every node stops gracefully at the same time.
    RestartAll {
        wiped_node: Option<usize>,
        /// Indexed by node.
        downtimes_us: Vec<u64>,
    },
    /// The node's process does not run.
    Stall { node: usize, duration_us: u64 },
    /// Blocks traffic from a set of endpoints to all others, and back unless `is_one_way`.
    Partition {
        /// Bit `i` is set if endpoint `i` is in the set.
        endpoint_mask: u32,
        is_one_way: bool,
        duration_us: u64,
    },
    /// Blocks all traffic between nodes, but none of the clients'.
    PeerLinksDown { duration_us: u64 },
    /// Resets every peer connection to the node.
    ResetConnections { node: usize },
    /// The node's wall clock steps by `step_ms`, and steps back after `duration_us`.
    ClockStep {
        node: usize,
        step_ms: i64,
        duration_us: u64,
    },
}

#[derive(Clone, Debug)]
pub struct ScheduledFault {
    /// The time since the previous fault was injected, or since the load started.
    pub delay_us: u64,
    pub fault: Fault,
}

/// Generates the faults of one run.
pub fn generate_faults(
    kind: ScenarioKind,
    node_count: usize,
    rng: &mut SeededRng,
) -> Vec<ScheduledFault> {
    if kind == ScenarioKind::LongPartition {
        return generate_long_partition(node_count, rng);
    }

    let mut faults = Vec::new();
    let mut min_delay_us = SECOND;

    for _ in 0..rng.random_range(1..=6) {
        let mut delay_us = std::mem::take(&mut min_delay_us) + generate_duration(rng, 2 * SECOND);
        let node = rng.random_range(0..node_count);

        // Each range is that fault's share, in tenths, of the faults of a kind.
        let fault = match (kind, rng.random_range(0..10)) {
            (ScenarioKind::Healthy | ScenarioKind::Overload | ScenarioKind::LongPartition, _) => {
                break;
            }
            (ScenarioKind::OneAtATime | ScenarioKind::Chaos, 0) => {
                faults.push(ScheduledFault {
                    delay_us,
                    fault: Fault::PauseLoad,
                });
                delay_us = LOAD_PAUSE_US;
                generate_restart_all(node_count, rng)
            }
            (ScenarioKind::OneAtATime, 1..7) | (ScenarioKind::Chaos, 1..4) => {
                let may_lose_state = node_count > 1 || kind == ScenarioKind::Chaos;
                Fault::Restart {
                    node,
                    is_graceful: !may_lose_state || rng.random(),
                    wipes_disk: may_lose_state && rng.random_bool(0.4),
                    downtime_us: generate_duration(rng, 9 * SECOND),
                }
            }
            (ScenarioKind::OneAtATime, _) | (ScenarioKind::Chaos, 4..6) => Fault::Stall {
                node,
                duration_us: generate_duration(rng, 10 * SECOND),
            },
            (ScenarioKind::Lossy, 0..6) => {
                let duration_us = generate_duration(rng, 2 * SECOND);
                min_delay_us = duration_us + PARTITION_REPAIR_US;
                generate_partition(duration_us, rng)
            }
            (ScenarioKind::Chaos, 6..8) => {
                generate_partition(generate_duration(rng, 12 * SECOND), rng)
            }
            (ScenarioKind::Chaos, 8) => {
                let sign = choose_one(rng, &[-1, 1]);
                Fault::ClockStep {
                    node,
                    step_ms: sign * choose_one(rng, &[900, 4500, 9000, 172_800_000]),
                    duration_us: generate_duration(rng, 9 * SECOND),
                }
            }
            (ScenarioKind::Lossy | ScenarioKind::Chaos, _) => Fault::ResetConnections { node },
        };
        faults.push(ScheduledFault { delay_us, fault });
    }
    faults
}

/// Generates one to three overlapping partitions, and other faults at any time until they have healed.
fn generate_long_partition(node_count: usize, rng: &mut SeededRng) -> Vec<ScheduledFault> {
    let max_duration_us = choose_one(rng, &[30, 30, 120, 600]) * SECOND;
    let duration_us = max_duration_us - generate_duration(rng, max_duration_us * 2 / 3);

    let mut faults = Vec::new();
    for index in 0..rng.random_range(1..=3) {
        let fault = if index == 0 && rng.random() {
            Fault::PeerLinksDown { duration_us }
        } else {
            generate_partition(duration_us, rng)
        };
        let delay_us = generate_duration(rng, 2 * SECOND);
        faults.push(ScheduledFault { delay_us, fault });
    }

    let mut other_faults = generate_faults(ScenarioKind::Chaos, node_count, rng);
    if let Some(first) = other_faults.first_mut() {
        first.delay_us += duration_us - generate_duration(rng, duration_us);
    }
    faults.extend(other_faults.into_iter().filter(|_| rng.random()));
    faults
}

fn generate_restart_all(node_count: usize, rng: &mut SeededRng) -> Fault {
    let wiped_node = (node_count > 1 && rng.random()).then(|| rng.random_range(0..node_count));

    // An empty node that reaches no peer for two seconds serves without the fleet's counts, by
    // design. So if a disk is wiped, all nodes restart sooner than that.
    let max_downtime_us = wiped_node.map_or(6 * SECOND, |_| 1500 * MS);
    Fault::RestartAll {
        wiped_node,
        downtimes_us: (0..node_count)
            .map(|_| generate_duration(rng, max_downtime_us))
            .collect(),
    }
}

fn generate_partition(duration_us: u64, rng: &mut SeededRng) -> Fault {
    Fault::Partition {
        endpoint_mask: rng.random_range(1..1 << (MAX_NODES + CLIENT_COUNT)),
        is_one_way: rng.random(),
        duration_us,
    }
}

/// Returns a duration of up to `max_us`, biased toward the short durations that cause races.
fn generate_duration(rng: &mut SeededRng, max_us: u64) -> u64 {
    let divisor = choose_one(rng, &[1, 1, 1, 4, 20, 500]);
    rng.random_range(1..=max_us / divisor)
}
