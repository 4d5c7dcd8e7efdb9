//! Aligns cells in columns by their width in a terminal.

use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

const COLUMN_GAP: &str = "  ";
/// A [`Layout::Text`] column does not shrink below this width.
const MIN_TEXT_WIDTH: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// Aligned left.
    Fixed,
    /// Aligned right.
    Number,
    /// Aligned left, and truncated if the table is too wide. It is omitted if every cell is empty.
    Text,
}

pub struct Column {
    pub heading: &'static str,
    pub layout: Layout,
    /// One for each row. They must have no control characters.
    pub cells: Vec<String>,
}

/// Returns the line of headings and one line for each of the first `row_count` rows.
pub fn format_table(mut columns: Vec<Column>, row_count: usize, max_width: usize) -> Vec<String> {
    for column in &mut columns {
        column.cells.truncate(row_count);
    }
    columns.retain(|column| {
        column.layout != Layout::Text || column.cells.iter().any(|cell| !cell.is_empty())
    });
    let widths = compute_widths(&columns, max_width);

    let mut lines = vec![String::new(); row_count + 1];
    for (column, width) in columns.iter().zip(widths) {
        let cells = column
            .cells
            .iter()
            .map(|cell| if cell.is_empty() { "-" } else { cell });
        for (line, cell) in lines
            .iter_mut()
            .zip([column.heading].into_iter().chain(cells))
        {
            let cell = truncate_text(cell, width);
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            match column.layout {
                Layout::Number => line.extend([&padding, &cell, COLUMN_GAP]),
                _ => line.extend([&cell, &padding, COLUMN_GAP]),
            }
        }
    }
    lines
        .iter()
        .map(|line| line.trim_end().to_owned())
        .collect()
}

/// Returns `text`, or its start and an ellipsis if it is wider than `max_width`.
pub fn truncate_text(text: &str, max_width: usize) -> String {
    if text.width() <= max_width {
        return text.to_owned();
    }
    let (start, _) = text.unicode_truncate(max_width.saturating_sub(1));
    format!("{start}…")
}

/// Returns each column's width, after the widest text columns have been shrunk to fit `max_width`.
fn compute_widths(columns: &[Column], max_width: usize) -> Vec<usize> {
    let mut widths: Vec<usize> = columns
        .iter()
        .map(|column| {
            column
                .cells
                .iter()
                .map(|cell| cell.width())
                .fold(column.heading.len(), usize::max)
        })
        .collect();

    let total_width = widths.iter().sum::<usize>() + COLUMN_GAP.len() * (widths.len() - 1);
    for _ in max_width..total_width {
        let shrinkable_widths = widths
            .iter_mut()
            .zip(columns)
            .filter(|(width, column)| column.layout == Layout::Text && **width > MIN_TEXT_WIDTH);
        if let Some(width) = shrinkable_widths.map(|(width, _)| width).max() {
            *width -= 1;
        }
    }
    widths
}
