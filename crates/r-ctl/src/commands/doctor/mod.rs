//! `r-ctl doctor`: probes each node of a fleet, and reports each problem with its remedy.
//!
//! [`observation`] collects the data over the network. [`node_checks`], [`overload_check`],
//! [`key_checks`] and [`fleet_checks`] derive findings from it without I/O.

mod finding;
mod fleet_checks;
mod key_checks;
mod node_checks;
mod observation;
mod overload_check;

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use r_client::{Builder, Policy};
use r_service::duration::parse_duration;
use serde_json::json;

use crate::connection::read_api_key;
use crate::inspect::InspectArgs;
use crate::output::{ExitStatus, print_line};
pub use finding::{Finding, Level, list_remedies};
use fleet_checks::{check_fleet, convert_dns_problem};
use observation::observe_node;

#[derive(clap::Args)]
pub struct Args {
    /// The clients' retransmission interval, with which round-trip times are compared
    /// [default: the variable RCLIENT_UNIT_MS, or 20ms].
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    unit: Option<Duration>,

    /// Print JSON.
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    inspect: InspectArgs,
}

/// The tenants that findings may describe.
#[derive(Clone, Copy, PartialEq)]
pub enum TenantScope {
    All,
    /// Only the tenant of the key in the environment.
    Own,
}

pub async fn run(args: Args) -> Result<ExitStatus> {
    let findings = diagnose_fleet(&args.inspect, args.unit, TenantScope::All).await?;

    let fault_count = count_by_level(&findings, Level::Fault);
    if args.json {
        print_line(json!({ "findings": findings }))?;
    } else {
        for finding in &findings {
            print_line(finding)?;
        }
        let warning_count = count_by_level(&findings, Level::Warning);
        print_line(format_args!(
            "faults: {fault_count}, warnings: {warning_count}"
        ))?;
    }

    if fault_count == 0 {
        Ok(ExitStatus::Success)
    } else {
        Ok(ExitStatus::RefusedOrUnhealthy)
    }
}

/// Probes the fleet with the key in the environment. `unit` is the clients' retransmission
/// interval; `None` selects the environment's, or else the default.
pub async fn diagnose_fleet(
    inspect: &InspectArgs,
    unit: Option<Duration>,
    scope: TenantScope,
) -> Result<Vec<Finding>> {
    let key = read_api_key()?;
    let unit = unit.or(Builder::read_env_unit()?);
    let unit = unit.unwrap_or(Policy::default().unit);
    let http_ports = inspect.get_http_ports()?;

    let list = inspect.resolve_endpoints().await?;
    let endpoints = list.endpoints.into_iter();
    let mut observations = join_all(
        endpoints.map(|endpoint| observe_node(endpoint, &key, &http_ports, inspect.timeout)),
    )
    .await;

    if scope == TenantScope::Own {
        let key_id = key.id().to_string();
        for sample in observations
            .iter_mut()
            .flat_map(|observation| &mut observation.status_result)
        {
            sample
                .status
                .tenants
                .retain(|tenant| tenant.key_ids.contains(&key_id));
        }
    }

    let mut findings: Vec<_> = list.dns_problems.iter().map(convert_dns_problem).collect();
    findings.extend(check_fleet(&observations, key.id(), unit));
    Ok(findings)
}

fn count_by_level(findings: &[Finding], level: Level) -> usize {
    findings
        .iter()
        .filter(|finding| finding.level == level)
        .count()
}
