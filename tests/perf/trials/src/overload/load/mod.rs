//! Open-loop loads: calls start on a schedule, whether or not earlier calls have completed.

mod delivery;
mod official;
mod our_client;
mod schedule;
mod tenant_load;
mod timeline;
mod workload;

use std::net::SocketAddr;
use std::time::Duration;

use clap::ValueEnum;
use r_wire::ApiKey;
use serde::{Deserialize, Serialize};

pub use schedule::Schedule;
pub use tenant_load::TenantLoad;
pub use timeline::{MAX_LATENCY, MAX_START_DELAY, Timeline};
pub use workload::Workload;

/// The client that makes the calls of a load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum ClientKind {
    /// A generator that follows the official clients' delivery policy.
    Official,
    /// Several instances of r-client with the default policy.
    RClient,
}

impl ClientKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Official => "official policy",
            Self::RClient => "r-client",
        }
    }

    /// Keeps the nodes busy for `duration`, with too few calls in flight to overload them.
    pub fn run_closed_loop(
        self,
        node_addresses: &[SocketAddr],
        key: &ApiKey,
        duration: Duration,
    ) -> Timeline {
        match self {
            Self::Official => official::run_closed_loop(node_addresses, key, duration),
            Self::RClient => our_client::run_closed_loop(node_addresses, key, duration),
        }
    }

    /// Runs `loads` together on the current thread, until every call has completed.
    /// `node_addresses` starts with the oldest node.
    pub fn run_loads<const N: usize>(
        self,
        node_addresses: &[SocketAddr],
        loads: [TenantLoad; N],
    ) -> [Timeline; N] {
        match self {
            Self::Official => official::run_loads(node_addresses, loads),
            Self::RClient => our_client::run_loads(node_addresses, loads),
        }
    }
}
