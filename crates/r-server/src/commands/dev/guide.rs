//! The text that `r-server dev` prints. Its commands are not indented, so that they can be pasted.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use r_client::{Bucket, Decision};
use r_wire::ApiKey;

use super::fleet::DOMAIN;
use crate::node::Node;

/// The Rust example. This doctest checks that it compiles.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
#[doc = include_str!("rust.txt")]
/// # Ok(()) }
/// ```
const RUST_EXAMPLE: &str = include_str!("rust.txt");

/// Lists `nodes` and the `timed_decisions` for `bucket`, followed by an example for each client.
pub fn format_guide(
    key: &ApiKey,
    nodes: &[Node],
    bucket: &Bucket,
    timed_decisions: &[(Decision, Duration)],
) -> Result<String> {
    let key_text = key.reveal();
    let key_text = key_text.as_str();
    let dns_address = nodes[0].dns_addresses()[0];
    let http_ports: Vec<String> = nodes
        .iter()
        .filter_map(Node::http_address)
        .map(|address| address.port().to_string())
        .collect();
    let http_ports = http_ports.join(",");
    let ctl_command = get_ctl_command()?;
    let bucket_name = bucket.name().escape_ascii();
    let limit = bucket.limit();
    let node_lines: String = nodes.iter().map(format_node_line).collect();
    let decision_lines: String = timed_decisions
        .iter()
        .map(|(decision, latency)| format_decision_line(decision, *latency))
        .collect();

    // The Python client resolves SRV targets with the system's DNS server, which does not have
    // `DOMAIN`, so its example lists the ports.
    let ports_by_id: Vec<String> = nodes
        .iter()
        .map(Node::identity)
        .map(|identity| format!("{}: {}", identity.server_id, identity.addresses[0].port()))
        .collect();
    let ports_by_id = ports_by_id.join(", ");

    Ok(format!(
        r#"Three nodes are up. Ctrl-C stops them and leaves nothing behind.

{node_lines}
Checking {bucket_name}, which has a limit of {limit} per minute:

{decision_lines}
# Paste this into another shell first
export RATELIMITLY_AUTH_KEY={key_text}
export RATELIMITLY_TENANT={DOMAIN} RCLIENT_DNS_SERVER={dns_address} RATELIMITLY_HTTP_PORTS={http_ports}

# r-ctl
{ctl_command} check login:bob=3/1m
{ctl_command} bench
{ctl_command} status

# Watch who is refused, in the terminal or in a browser. Each runs until Ctrl-C
{ctl_command} top
{ctl_command} console

# Python, after pip install ratelimitly==2.0.0
python3 - <<'END'
import os, socket, ratelimitly as rl
nodes = [rl.discovery.ServerEndpoint(socket.AF_INET, ("127.0.0.1", port), n, f"s-{{n}}")
         for n, port in {{{ports_by_id}}}.items()]
client = rl.RateLimitlyClient(os.environ["RATELIMITLY_AUTH_KEY"], "{DOMAIN}", resolver=lambda _: nodes)
bucket = rl.r_client_derive_bucket_id("login:bob", 60_000, 3)
status, result = client.check_rate_limit([rl.ResourceRequest(bucket, 60_000, 3, 1)])
print(f"granted: {{result.success}}" if result else f"no decision: {{status}}")
END

# Rust, with the r-client crate, in an async function
{RUST_EXAMPLE}"#
    ))
}

fn format_node_line(node: &Node) -> String {
    let identity = node.identity();
    let label = identity.server_id.to_dns_label();
    let udp_address = identity.addresses[0];
    let metrics_url = node
        .http_address()
        .map(|address| format!("http://{address}/metrics"))
        .unwrap_or_default();
    format!("  {label}.{DOMAIN}   udp {udp_address}   {metrics_url}\n")
}

fn format_decision_line(decision: &Decision, latency: Duration) -> String {
    let verdict = if decision.is_granted() {
        format!("granted, {} left", decision.remaining())
    } else {
        let retry_after = decision.retry_after().unwrap_or_default();
        let retry_after_seconds = retry_after.as_secs_f64().ceil();
        format!("refused, retry in {retry_after_seconds:.0} s")
    };
    let latency_ms = latency.as_secs_f64() * 1e3;
    format!("  {verdict:<24}{latency_ms:>6.2} ms\n")
}

/// Returns the shell command for `r-ctl`: `cargo run` if Cargo started this process, and otherwise
/// the path beside this executable.
fn get_ctl_command() -> Result<String> {
    if std::env::var_os("CARGO").is_some() {
        return Ok("cargo run --release --bin r-ctl --".into());
    }

    let own_path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let ctl_path = own_path.with_file_name("r-ctl");
    Ok(shlex::try_quote(&ctl_path.to_string_lossy())?.into())
}
