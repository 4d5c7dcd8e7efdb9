//! Redis and throttlecrab, each with its fastest settings. Neither writes to disk.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;

use anyhow::Result;
use r_harness::{Process, find_free_address_on};

use super::server::Server;
use crate::context::BenchContext;
use crate::install::{install_redis, install_throttlecrab};
use crate::launch::start_server;
use crate::load::closed_loop::{ClosedLoop, Concurrency};
use crate::load::random::KeyOrder;
use crate::load::resp::{KEY_PLACEHOLDER, RespCommand, RespConnection};
use crate::load::workload::{LIMIT, WINDOW_SECONDS};

/// A competitor's way to limit a rate.
#[derive(Clone, Copy)]
pub enum Limiter {
    /// Redis's `INCREX` command.
    RedisIncrex,
    /// `gcra.lua` in Redis, with `keys_per_request` keys in each call.
    RedisLua {
        keys_per_request: usize,
    },
    Throttlecrab,
}

pub struct Competitor {
    pub address: SocketAddr,
    key_count: u64,
    /// Creates one live key.
    fill_command: RespCommand,
    measured_command: RespCommand,
    process: Process,
}

impl Competitor {
    /// Starts the server for `limiter` on `ip`. It will be filled with `key_count` keys.
    pub fn start(
        context: &BenchContext,
        ip: IpAddr,
        limiter: Limiter,
        key_count: u64,
    ) -> Result<Self> {
        let address = find_free_address_on(ip);
        let process = match limiter {
            Limiter::RedisIncrex | Limiter::RedisLua { .. } => start_redis(context, address)?,
            Limiter::Throttlecrab => start_throttlecrab(context, address, key_count)?,
        };

        let key = KEY_PLACEHOLDER;
        let limit = LIMIT.to_string();
        let window = WINDOW_SECONDS.to_string();
        // GCRA deletes a key when its tokens have expired. The script and throttlecrab therefore
        // get a rate of one token per window, which keeps the keys live.
        let measured_command = match limiter {
            Limiter::RedisIncrex => RespCommand::new(
                &["INCREX", key, "UBOUND", &limit, "EX", &window, "ENX"],
                &["*2\r", ":", ":1\r"],
            ),
            Limiter::RedisLua { keys_per_request } => load_gcra_script(address, keys_per_request)?,
            Limiter::Throttlecrab => RespCommand::new(
                &["THROTTLE", key, &limit, "1", &window],
                &["*5\r", ":1\r", ":", ":", ":", ":"],
            ),
        };
        let fill_command = match limiter {
            // The script would take several times as long to write values of the same size.
            Limiter::RedisLua { .. } => {
                RespCommand::new(&["SET", key, "1000000000000", "EX", &window], &["+OK"])
            }
            _ => measured_command.clone(),
        };

        Ok(Self {
            address,
            key_count,
            fill_command,
            measured_command,
            process,
        })
    }
}

impl Server for Competitor {
    fn pid(&self) -> u32 {
        self.process.id()
    }

    fn fill_buckets(&self) -> Result<()> {
        // throttlecrab leaves Nagle's algorithm on, so each pipeline waits for a delayed ACK. Many
        // connections compensate for that.
        let concurrency = Concurrency {
            connection_count: 200,
            ..Concurrency::FILL
        };
        let load = ClosedLoop::new(concurrency, || {
            RespConnection::connect(self.address, &self.fill_command, KeyOrder::Sequential)
        })?;
        load.complete_requests(self.key_count)
    }

    fn create_load(&self, concurrency: Concurrency) -> Result<ClosedLoop> {
        let key_order = KeyOrder::Random {
            key_count: self.key_count,
        };
        ClosedLoop::new(concurrency, || {
            RespConnection::connect(self.address, &self.measured_command, key_order)
        })
    }
}

/// Loads `gcra.lua` into the Redis at `address`, and returns the command that calls it.
fn load_gcra_script(address: SocketAddr, keys_per_request: usize) -> Result<RespCommand> {
    let load_command = RespCommand::new(&["SCRIPT", "LOAD", include_str!("gcra.lua")], &[]);
    let script_hash = load_command.query_string(address)?;

    let interval_ms = u64::from(WINDOW_SECONDS) * 1000;
    let burst_ms = interval_ms * u64::from(LIMIT);
    let [key_count, interval, burst] =
        [keys_per_request as u64, interval_ms, burst_ms].map(|number| number.to_string());
    let mut arguments = vec!["EVALSHA", &script_hash, &key_count];
    arguments.extend(vec![KEY_PLACEHOLDER; keys_per_request]);
    arguments.extend([&*interval, &*burst]);
    Ok(RespCommand::new(&arguments, &[":0\r"]))
}

fn start_redis(context: &BenchContext, address: SocketAddr) -> Result<Process> {
    let mut command = Command::new(install_redis()?);
    command
        .args(["--bind", &address.ip().to_string()])
        .args(["--port", &address.port().to_string()])
        .args(["--save", ""])
        .args(["--appendonly", "no"])
        .args(["--latency-tracking", "no"])
        .args(["--slowlog-log-slower-than", "-1"]);
    if !address.ip().is_loopback() {
        // The only other address in use is inside the benchmark's own network namespace.
        command.args(["--protected-mode", "no"]);
    }
    start_server(&command, context.server_core, "Ready to accept connections")
}

fn start_throttlecrab(
    context: &BenchContext,
    address: SocketAddr,
    key_count: u64,
) -> Result<Process> {
    let mut command = Command::new(install_throttlecrab()?);
    command.args(["--redis", "--max-denied-keys=0"]).args([
        format!("--redis-host={}", address.ip()),
        format!("--redis-port={}", address.port()),
        format!("--store-capacity={key_count}"),
    ]);
    start_server(&command, context.server_core, "Redis transport listening")
}
