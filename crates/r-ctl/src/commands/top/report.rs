//! The lines of the text form of [`Top`], in full or fitted to a screen.

use std::time::Duration;

use r_client::top::{BucketRow, GuardRow, Id, Kind, Top};

use super::table::{Column, Layout, format_table};
use crate::output::{escape_text, format_duration_ms};

/// The digits of an ID on a screen. `r-ctl reset --id` accepts such a prefix.
const SHORT_ID_DIGITS: usize = 8;
/// A blank line, a title and the headings.
const TABLE_OVERHEAD_LINES: usize = 3;
const NAMES_HINT: &str = "A row has a name only if a client with report_keys = true uses it.";

#[derive(Clone, Copy)]
pub struct ScreenSize {
    pub width: usize,
    pub height: usize,
}

pub struct Line {
    pub text: String,
    pub is_heading: bool,
}

impl From<String> for Line {
    fn from(text: String) -> Self {
        Self {
            text,
            is_heading: false,
        }
    }
}

/// Formats all rows with their full IDs, or as many as fit in `screen`.
pub fn format_report(top: &Top, screen: Option<ScreenSize>) -> Vec<Line> {
    let mut lines = vec![Line::from(format_summary(top))];
    let has_unnamed_row = top
        .refused
        .iter()
        .chain(&top.busiest)
        .any(|row| row.name.is_none());

    let id_digits = screen.map_or(usize::MAX, |_| SHORT_ID_DIGITS);
    let tables = [
        build_bucket_columns("REFUSED", &top.refused, id_digits),
        build_bucket_columns("CHECKS", &top.busiest, id_digits),
        build_guard_columns(&top.guards, id_digits),
    ];
    let total_counts = [top.refused.len(), top.busiest.len(), top.guards.len()];
    let row_counts = screen.map_or(total_counts, |screen| {
        let reserved_line_count = lines.len() + usize::from(has_unnamed_row);
        divide_lines(
            total_counts,
            screen.height.saturating_sub(reserved_line_count),
        )
    });

    let max_width = screen.map_or(usize::MAX, |screen| screen.width);
    let titles = ["Most refused", "Busiest", "Guards"];
    for (index, columns) in tables.into_iter().enumerate() {
        let (title, row_count, total_count) =
            (titles[index], row_counts[index], total_counts[index]);
        if row_count == 0 {
            continue;
        }
        lines.push(String::new().into());
        lines.push(if row_count < total_count {
            format!("{title} ({row_count} of {total_count})").into()
        } else {
            title.to_owned().into()
        });
        let table = format_table(columns, row_count, max_width)
            .into_iter()
            .enumerate();
        lines.extend(table.map(|(index, text)| Line {
            text,
            is_heading: index == 0,
        }));
    }

    if has_unnamed_row {
        lines.push(NAMES_HINT.to_owned().into());
    }
    lines
}

/// Returns how many rows of each table fit in `line_count` lines. The first table gets twice as many
/// as each other one.
fn divide_lines(total_counts: [usize; 3], mut line_count: usize) -> [usize; 3] {
    let mut row_counts = [0; 3];
    for index in [0, 0, 1, 2]
        .into_iter()
        .cycle()
        .take(4 * total_counts.iter().sum::<usize>())
    {
        let required_count = 1 + usize::from(row_counts[index] == 0) * TABLE_OVERHEAD_LINES;
        if row_counts[index] < total_counts[index] && required_count <= line_count {
            row_counts[index] += 1;
            line_count -= required_count;
        }
    }
    row_counts
}

fn format_summary(top: &Top) -> String {
    let window = format_seconds(top.window);
    let server = top.server_id;
    match (top.totals.checks, top.totals.refusals) {
        (0, _) => format!("No checks in the last {window} (server {server})"),
        (checks, refusals) => {
            let share = format_share(refusals as f64 / checks as f64);
            format!(
                "{refusals} of {checks} checks refused ({share}) in the last {window} (server {server})"
            )
        }
    }
}

fn build_bucket_columns(
    count_heading: &'static str,
    rows: &[BucketRow],
    id_digits: usize,
) -> Vec<Column> {
    vec![
        build_column("ID", Layout::Fixed, rows, |row| {
            format_id(row.id, id_digits)
        }),
        build_column("NAME", Layout::Text, rows, |row| escape_cell(&row.name)),
        build_column(count_heading, Layout::Number, rows, |row| {
            row.count.to_string()
        }),
        build_column("SHARE", Layout::Number, rows, |row| format_share(row.share)),
        build_column("LIMIT", Layout::Fixed, rows, format_limit),
        build_column("LABEL", Layout::Text, rows, |row| escape_cell(&row.label)),
    ]
}

fn build_guard_columns(rows: &[GuardRow], id_digits: usize) -> Vec<Column> {
    let format_ms = |duration: Duration| format!("{}ms", duration.as_millis());
    vec![
        build_column("ID", Layout::Fixed, rows, |row| {
            format_id(row.id, id_digits)
        }),
        build_column("NAME", Layout::Text, rows, |row| escape_cell(&row.name)),
        build_column("REFUSED", Layout::Number, rows, |row| {
            row.refusals.to_string()
        }),
        build_column("CHECKS", Layout::Number, rows, |row| row.checks.to_string()),
        build_column("LATENCY", Layout::Number, rows, |row| {
            format_ms(row.latency)
        }),
        build_column("THRESHOLD", Layout::Number, rows, |row| {
            format_ms(row.threshold)
        }),
        build_column("LABEL", Layout::Text, rows, |row| escape_cell(&row.label)),
    ]
}

fn build_column<R>(
    heading: &'static str,
    layout: Layout,
    rows: &[R],
    format_cell: impl Fn(&R) -> String,
) -> Column {
    Column {
        heading,
        layout,
        cells: rows.iter().map(format_cell).collect(),
    }
}

fn escape_cell(text: &Option<String>) -> String {
    escape_text(text.as_deref().unwrap_or_default())
}

fn format_id(id: Id, max_digits: usize) -> String {
    id.to_string().chars().take(max_digits).collect()
}

fn format_share(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn format_limit(row: &BucketRow) -> String {
    let limit = row.limit;
    let limit = match row.kind {
        Kind::Sliding => format!("{limit}/{}", format_compact(row.window)),
        Kind::Period if row.window.as_millis() <= 1 => format!("{limit}, period ended"),
        Kind::Period => format!("{limit}, resets in {}", format_seconds(row.window)),
        Kind::Lease => format!("{limit} at once"),
    };
    match row.lockout {
        Some(lockout) => format!("{limit}, blocks {}", format_compact(lockout.duration)),
        None => limit,
    }
}

fn format_compact(duration: Duration) -> String {
    format_duration_ms(duration.as_millis() as u64).replace(' ', "")
}

/// Formats the two largest units of `duration`, rounded up to seconds.
fn format_seconds(duration: Duration) -> String {
    let duration_ms = (duration.as_millis() as u64)
        .div_ceil(1000)
        .saturating_mul(1000);
    format_duration_ms(duration_ms).split(' ').take(2).collect()
}
