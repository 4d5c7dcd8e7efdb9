//! The text table that `status` prints.

use std::io::Write;

use anyhow::Result;
use r_service::status::{NodeState, NodeStatus, QuotaUsage};
use tabwriter::TabWriter;

use super::row::NodeRow;
use crate::inspect::iter_current_peers;
use crate::output::{format_duration_ms, format_state};

const HEADINGS: [&str; 10] = [
    "ID",
    "ADDRESS",
    "STATE",
    "VERSION",
    "UP",
    "PEERS",
    "GRANTED/S",
    "REFUSED/S",
    "DROPPED/S",
    "FULLEST QUOTA",
];
const EMPTY_CELL: &str = "-";

pub fn format_table(rows: &[NodeRow]) -> Result<String> {
    let mut table = TabWriter::new(Vec::new());
    writeln!(table, "{}", HEADINGS.join("\t"))?;
    for row in rows {
        writeln!(table, "{}", format_cells(row).join("\t"))?;
    }
    Ok(String::from_utf8(table.into_inner()?)?)
}

/// Returns one cell for each of [`HEADINGS`]. Text from the node is escaped, because `/status` is
/// unauthenticated.
fn format_cells(row: &NodeRow) -> Vec<String> {
    let id = row.server_id.map_or(EMPTY_CELL.into(), |id| id.to_string());
    let mut cells = vec![id, row.address.to_string()];
    let Some(status) = &row.status else {
        cells.push("unreachable".into());
        cells.resize(HEADINGS.len(), EMPTY_CELL.into());
        return cells;
    };

    let oldest_suffix = if row.oldest { ", oldest" } else { "" };
    let cold_suffix = if status.cold { ", cold" } else { "" };
    cells.push(format_state(status.state) + cold_suffix + oldest_suffix);
    cells.push(status.version.escape_debug().to_string());
    cells.push(format_uptime(status.uptime_ms));
    cells.push(format_peer_counts(status));
    cells.extend(match &row.per_second {
        Some(rates) => {
            [rates.granted, rates.refused, rates.dropped].map(|rate| format!("{rate:.0}"))
        }
        None => [EMPTY_CELL; 3].map(String::from),
    });
    cells.push(format_fullest_quota(status).unwrap_or(EMPTY_CELL.into()));
    cells
}

/// Formats the two largest non-zero units of `uptime_ms`, down to seconds, such as `3d4h`.
fn format_uptime(uptime_ms: u64) -> String {
    format_duration_ms(uptime_ms / 1000 * 1000)
        .split(' ')
        .take(2)
        .collect()
}

/// Formats the numbers of serving peers and of all peers, such as `1/2`.
fn format_peer_counts(status: &NodeStatus) -> String {
    let total_count = iter_current_peers(status).count();
    let serving_count = iter_current_peers(status)
        .filter(|peer| peer.state == NodeState::Serving)
        .count();
    format!("{serving_count}/{total_count}")
}

/// Formats the quota with the highest utilization among all tenants, or returns `None` if no quota
/// is in use.
fn format_fullest_quota(status: &NodeStatus) -> Option<String> {
    let (tenant, quota_name, usage) = status
        .tenants
        .iter()
        .flat_map(|tenant| {
            tenant
                .quotas
                .iter()
                .map(move |(quota_name, usage)| (tenant, quota_name, usage))
        })
        .filter(|(_, _, usage)| usage.used > 0)
        .max_by(|(_, _, left), (_, _, right)| {
            compute_utilization(left).total_cmp(&compute_utilization(right))
        })?;

    Some(format!(
        "{:.0}% {} {} ({} of {})",
        (100.0 * compute_utilization(usage)).floor(),
        tenant.name.escape_debug(),
        quota_name.escape_debug(),
        usage.used,
        usage.limit
    ))
}

fn compute_utilization(usage: &QuotaUsage) -> f64 {
    usage.used as f64 / usage.limit.max(1) as f64
}
