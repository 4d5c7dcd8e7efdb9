//! `r-ctl dns`: prints a fleet's SRV and address records for a name server's configuration.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use r_client::Error;
use r_client::discovery::SRV_PREFIX;
use r_service::duration::parse_duration;
use r_wire::ServerId;

use crate::connection::{ConnectionArgs, finish_call};
use crate::output::{print_line, print_to_stderr};

/// A DNS name has at most 253 characters, of which a target's `s-<ID>.` prefix takes up to 19.
const MAX_DOMAIN_CHARACTERS: usize = 253 - 19;
const MAX_LABEL_CHARACTERS: usize = 63;
const MAX_TTL: Duration = Duration::from_secs(i32::MAX as u64);

#[derive(clap::Args)]
pub struct Args {
    /// A node's server ID, and the IP:PORT at which clients reach it. Use --server instead to query
    /// the node for its ID.
    #[arg(value_name = "ID=ADDR", value_parser = parse_node, required_unless_present = "servers")]
    nodes: Vec<NodeAddress>,

    /// The output syntax.
    #[arg(long, value_enum, default_value_t = OutputFormat::Zone)]
    format: OutputFormat,

    /// How long clients may cache the records.
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    ttl: Duration,

    /// Also print AAAA records. Official clients on hosts without IPv6 then fail every call.
    #[arg(long)]
    ipv6: bool,

    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum OutputFormat {
    Zone,
    Unbound,
    Dnsmasq,
}

/// One address of a node. The sort order is by ID, then by address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NodeAddress {
    id: ServerId,
    address: SocketAddr,
}

/// One node's SRV target and its address records.
struct SrvTarget {
    name: String,
    port: u16,
    ips: Vec<IpAddr>,
}

pub async fn run(args: Args) -> Result<()> {
    let domain = parse_domain(args.connection.domain.as_deref().unwrap_or_default())?;
    ensure!(
        args.ttl.subsec_nanos() == 0 && args.ttl <= MAX_TTL,
        "--ttl must be a whole number of seconds, at most {MAX_TTL:?}"
    );

    let mut nodes = args.nodes;
    for server in &args.connection.servers {
        let address = parse_address(server).context("invalid --server")?;
        let id = query_server_id(&args.connection, address)
            .await
            .with_context(|| format!("cannot get the server ID of {address}"))?;
        nodes.push(NodeAddress { id, address });
    }
    let targets = build_targets(nodes, domain, args.ipv6)?;

    let ttl_seconds = args.ttl.as_secs();
    let lines = match args.format {
        OutputFormat::Zone => format_zone(domain, &targets, ttl_seconds),
        OutputFormat::Unbound => format_unbound(domain, &targets, ttl_seconds),
        OutputFormat::Dnsmasq => format_dnsmasq(domain, &targets, ttl_seconds),
    };
    print_line(lines.join("\n"))
}

/// Validates `text` and removes any trailing dot. The output is pasted into configuration files, so
/// the domain must not contain characters that could inject syntax.
fn parse_domain(text: &str) -> Result<&str> {
    let text = text.trim();
    let domain = text.strip_suffix('.').unwrap_or(text);

    ensure!(!domain.is_empty(), "--domain is required");
    ensure!(
        domain.len() <= MAX_DOMAIN_CHARACTERS && domain.split('.').all(is_valid_label),
        "--domain must be an ASCII DNS name of at most {MAX_DOMAIN_CHARACTERS} characters"
    );
    Ok(domain)
}

fn is_valid_label(label: &str) -> bool {
    (1..=MAX_LABEL_CHARACTERS).contains(&label.len())
        && label
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
}

/// Parses `ID=IP:PORT`.
fn parse_node(text: &str) -> Result<NodeAddress> {
    let (id, address) = text
        .split_once('=')
        .context("expected ID=IP:PORT; use --server IP:PORT to query the node for its ID")?;
    let id = id
        .parse()
        .ok()
        .map(ServerId)
        .filter(|&id| id <= ServerId::MAX)
        .with_context(|| format!("a server ID must be an integer from 0 to {}", ServerId::MAX))?;

    Ok(NodeAddress {
        id,
        address: parse_address(address)?,
    })
}

/// Parses `IP:PORT`, converting an IPv4-mapped IPv6 address to IPv4.
fn parse_address(text: &str) -> Result<SocketAddr> {
    let Ok(address) = text.parse::<SocketAddr>() else {
        bail!("expected an IP address and a port, such as 192.0.2.1:7454");
    };
    ensure!(
        !address.ip().is_unspecified() && address.port() != 0,
        "expected the address at which clients reach the node, not a wildcard address or port 0"
    );
    Ok((address.ip().to_canonical(), address.port()).into())
}

/// Probes only the node at `address`, and returns the server ID in its reply.
async fn query_server_id(connection: &ConnectionArgs, address: SocketAddr) -> Result<ServerId> {
    let mut connection = connection.clone();
    connection.servers = vec![address.to_string()];
    let client = connection.build_client()?;

    let result = client.probe().await.map_err(Error::from);
    finish_call(&client, result).await
}

/// Groups `nodes` into one target for each server ID, in ID order.
fn build_targets(
    mut nodes: Vec<NodeAddress>,
    domain: &str,
    include_ipv6: bool,
) -> Result<Vec<SrvTarget>> {
    nodes.sort();
    nodes.dedup();

    let mut ids_by_address = BTreeMap::new();
    for &NodeAddress { id, address } in &nodes {
        if let Some(other_id) = ids_by_address.insert(address, id) {
            bail!("{address} is specified for both node {other_id} and node {id}");
        }
    }

    nodes
        .chunk_by(|left, right| left.id == right.id)
        .map(|entries| build_target(entries, domain, include_ipv6))
        .collect()
}

/// Builds the target for `entries`, which must be non-empty and all have the same ID.
fn build_target(entries: &[NodeAddress], domain: &str, include_ipv6: bool) -> Result<SrvTarget> {
    let id = entries[0].id;
    let port = entries[0].address.port();
    ensure!(
        entries.iter().all(|entry| entry.address.port() == port),
        "node {id} is specified with two ports; each node needs a unique ID"
    );

    let ips: Vec<_> = entries
        .iter()
        .map(|entry| entry.address.ip())
        .filter(|ip| include_ipv6 || ip.is_ipv4())
        .collect();
    ensure!(
        !ips.is_empty(),
        "node {id} has only IPv6 addresses; add --ipv6"
    );
    if ips.len() < entries.len() {
        print_to_stderr(format_args!(
            "omitting the AAAA record of node {id} because --ipv6 is not set"
        ));
    }

    let name = format!("{}.{domain}", id.to_dns_label());
    Ok(SrvTarget { name, port, ips })
}

fn format_zone(domain: &str, targets: &[SrvTarget], ttl_seconds: u64) -> Vec<String> {
    let mut lines = Vec::new();
    for SrvTarget { name, port, .. } in targets {
        lines.push(format!(
            "{SRV_PREFIX}.{domain}. {ttl_seconds} IN SRV 0 0 {port} {name}."
        ));
    }
    for SrvTarget { name, ips, .. } in targets {
        for ip in ips {
            let record_type = if ip.is_ipv4() { "A" } else { "AAAA" };
            lines.push(format!("{name}. {ttl_seconds} IN {record_type} {ip}"));
        }
    }
    lines
}

fn format_unbound(domain: &str, targets: &[SrvTarget], ttl_seconds: u64) -> Vec<String> {
    // With a `transparent` zone, the domain's other names still resolve normally.
    let mut lines = vec![
        "server:".into(),
        format!("    local-zone: \"{domain}.\" transparent"),
    ];
    for record in format_zone(domain, targets, ttl_seconds) {
        lines.push(format!("    local-data: \"{record}\""));
    }
    lines
}

fn format_dnsmasq(domain: &str, targets: &[SrvTarget], ttl_seconds: u64) -> Vec<String> {
    let mut lines = Vec::new();
    for SrvTarget { name, port, ips } in targets {
        lines.push(format!("srv-host={SRV_PREFIX}.{domain},{name},{port}"));
        for ip in ips {
            lines.push(format!("host-record={name},{ip},{ttl_seconds}"));
        }
        // Without `local`, dnsmasq would forward AAAA queries for a target that has no such record.
        lines.push(format!("local=/{name}/"));
    }
    lines
}
