//! The HTTP servers: an axum service with several limiters, r-gateway and throttlecrab.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use r_harness::{Process, find_free_address_on, read_cpu_time, wait_until};

use super::competitor::{Competitor, Limiter};
use super::nodes::{Nodes, Topology};
use super::server::{LOOPBACK, Server};
use crate::benchmark::Sampler;
use crate::context::BenchContext;
use crate::install::{build_package, install_throttlecrab};
use crate::launch::start_server;
use crate::load::closed_loop::{ClosedLoop, Concurrency};
use crate::load::http::{Endpoint, HttpConnection};
use crate::load::random::KeyOrder;
use crate::load::workload::{LIMIT, WINDOW_SECONDS, Workload};
use crate::sample::Metric;

/// The number of simulated clients. Each has one bucket.
const CLIENT_COUNT: u64 = 100_000;

const SERVICE_ENDPOINT: Endpoint = Endpoint {
    format_request: |client_index| {
        let address = Ipv4Addr::from_bits(0x0A00_0000 + client_index as u32);
        format!("GET /items HTTP/1.1\r\nHost: bench\r\nX-Forwarded-For: {address}\r\n\r\n")
    },
    grant_prefix: "done",
};

const GATEWAY_ENDPOINT: Endpoint = Endpoint {
    format_request: |client_index| {
        let limit = format_args!(r#""limit":{LIMIT},"window_ms":{WINDOW_SECONDS}000"#);
        let body = format!(r#"{{"buckets":[{{"name":"rl:{client_index}",{limit}}}]}}"#);
        format_post("/v1/check", &body)
    },
    grant_prefix: r#"{"allowed":true"#,
};

const THROTTLECRAB_ENDPOINT: Endpoint = Endpoint {
    format_request: |client_index| {
        let rate = format_args!(r#""count_per_period":1,"period":{WINDOW_SECONDS}"#);
        let body = format!(r#"{{"key":"rl:{client_index}","max_burst":{LIMIT},{rate}}}"#);
        format_post("/throttle", &body)
    },
    ..GATEWAY_ENDPOINT
};

/// The rate limiter of the axum service.
#[derive(Clone, Copy)]
pub enum ServiceLimiter {
    None,
    RTower {
        topology: Topology,
        /// The rules file's setting of the same name.
        headers_on_grants: bool,
    },
    Governor,
    Redis,
}

pub fn build_service() -> Result<PathBuf> {
    build_package("r-bench-service")
}

pub fn build_gateway() -> Result<PathBuf> {
    build_package("r-gateway")
}

/// Starts the axum service. Only the service is measured, so its backend runs on the load core.
pub fn start_service(context: &BenchContext, limiter: ServiceLimiter) -> Result<Sampler<'static>> {
    let backend_context = BenchContext {
        server_core: context.load_core,
        ..context.clone()
    };
    let address = find_free_address_on(LOOPBACK);
    let mut command = Command::new(build_service()?);
    command.args([
        address.to_string(),
        LIMIT.to_string(),
        WINDOW_SECONDS.to_string(),
    ]);
    let backend = start_backend(&backend_context, limiter, &mut command)?;

    let (process, mut load) = start_and_fill(context, &command, address, SERVICE_ENDPOINT)?;
    Ok(Box::new(move |duration| {
        // Moves the backend into the sampler, which keeps it running.
        let _backend = &backend;
        load.take_sample(process.id(), duration)
    }))
}

/// Starts the server that `limiter` calls, if any, and adds the limiter's arguments to the
/// service's `command`.
fn start_backend(
    context: &BenchContext,
    limiter: ServiceLimiter,
    command: &mut Command,
) -> Result<Option<Box<dyn Server>>> {
    match limiter {
        ServiceLimiter::None => {
            command.arg("none");
            Ok(None)
        }
        ServiceLimiter::Governor => {
            command.arg("governor");
            Ok(None)
        }
        ServiceLimiter::Redis => {
            let script = Limiter::RedisLua {
                keys_per_request: 1,
            };
            let redis = Competitor::start(context, LOOPBACK, script, CLIENT_COUNT)?;
            command.args(["redis", &redis.address.to_string()]);
            Ok(Some(Box::new(redis)))
        }
        ServiceLimiter::RTower {
            topology,
            headers_on_grants,
        } => {
            let nodes = start_nodes(context, topology, command)?;
            command.args(["r-tower", &headers_on_grants.to_string()]);
            command.args(nodes.addresses.iter().map(SocketAddr::to_string));
            Ok(Some(Box::new(nodes)))
        }
    }
}

/// Starts r-gateway and one node on the same core. The samples include the CPU time of both.
pub fn start_gateway(context: &BenchContext) -> Result<Sampler<'static>> {
    let address = find_free_address_on(LOOPBACK);
    let mut command = Command::new(build_gateway()?);
    let nodes = start_nodes(context, Topology::Single, &mut command)?;
    command.arg(format!("--listen={address}"));
    command.arg(format!("--server={}", nodes.addresses[0]));

    let (gateway, mut load) = start_and_fill(context, &command, address, GATEWAY_ENDPOINT)?;
    Ok(Box::new(move |duration| {
        let gateway_time_before = read_cpu_time(gateway.id());
        let node_time_before = read_cpu_time(nodes.pid());
        let sample = load.take_sample(gateway.id(), duration)?;
        let gateway_time = read_cpu_time(gateway.id()) - gateway_time_before;
        let node_time = read_cpu_time(nodes.pid()) - node_time_before;

        // `sample` counts only the gateway's CPU time.
        let gateway_fraction = gateway_time.div_duration_f64(gateway_time + node_time);
        let rate = sample.get(Metric::PerCpuSecond).unwrap_or_default();
        let cpu_usage = sample.get(Metric::CpuUsage).unwrap_or_default();
        Ok(sample
            .with(Metric::PerCpuSecond, rate * gateway_fraction)
            .with(Metric::CpuUsage, cpu_usage / gateway_fraction))
    }))
}

pub fn start_throttlecrab(context: &BenchContext) -> Result<Sampler<'static>> {
    let address = find_free_address_on(LOOPBACK);
    let mut command = Command::new(install_throttlecrab()?);
    command.args(["--http", "--max-denied-keys=0"]).args([
        format!("--http-host={}", address.ip()),
        format!("--http-port={}", address.port()),
        format!("--store-capacity={CLIENT_COUNT}"),
    ]);

    let (process, mut load) = start_and_fill(context, &command, address, THROTTLECRAB_ENDPOINT)?;
    Ok(Box::new(move |duration| {
        load.take_sample(process.id(), duration)
    }))
}

/// Starts empty nodes, and puts their API key in the environment of `client_command`.
fn start_nodes(
    context: &BenchContext,
    topology: Topology,
    client_command: &mut Command,
) -> Result<Nodes> {
    let nodes = Nodes::start(context, LOOPBACK, Workload::REFERENCE, topology)?;
    client_command.env("RATELIMITLY_AUTH_KEY", &*nodes.keys[0].reveal());
    Ok(nodes)
}

/// Starts the HTTP server that `command` runs, and sends one request for each client. Returns its
/// process and the load to measure.
fn start_and_fill(
    context: &BenchContext,
    command: &Command,
    address: SocketAddr,
    endpoint: Endpoint,
) -> Result<(Process, ClosedLoop)> {
    let process = start_server(command, context.server_core, "listening")?;
    // throttlecrab logs that it is listening before it binds its port.
    wait_until("the HTTP port", || TcpStream::connect(address).is_ok());

    let create_load = |key_order| {
        ClosedLoop::new(Concurrency::UNBATCHED, || {
            HttpConnection::connect(address, endpoint, key_order)
        })
    };
    create_load(KeyOrder::Sequential)?.complete_requests(CLIENT_COUNT)?;
    let load = create_load(KeyOrder::Random {
        key_count: CLIENT_COUNT,
    })?;
    Ok((process, load))
}

fn format_post(path: &str, json_body: &str) -> String {
    format!(
        "POST {path} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\n\r\n{json_body}",
        json_body.len()
    )
}
