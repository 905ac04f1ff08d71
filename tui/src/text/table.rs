//! Lays out a Markdown table, wrapping its widest columns to fit.

use ratatui::text::Span;
use unicode_width::UnicodeWidthStr;

use super::wrap::build_indent;
use super::{Row, wrap_paragraph};
use crate::theme::{BOLD, DIM, PLAIN};

const COLUMN_SEPARATOR: &str = " │ ";
const MIN_COLUMN_WIDTH: usize = 4;

/// Returns `None` if `lines` are not a table, or the table cannot fit in `width` columns.
pub fn render_table(lines: &[String], width: usize) -> Option<Vec<Row>> {
    let parse_cells = |line: &String| {
        let line = line.trim_end().replace(r"\|", "\0").replace("**", "").replace('`', "");
        Vec::from_iter(line[1..].trim_suffix('|').split('|').map(|cell| cell.trim().replace('\0', "|")))
    };
    let mut table: Vec<_> = lines.iter().map(parse_cells).collect();
    if !table.get(1)?.iter().all(|cell| cell.contains('-') && cell.chars().all(|c| "-:".contains(c))) {
        return None;
    }
    let delimiter_row = table.remove(1);
    let measure_column = |column| {
        table.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.width()).max().unwrap_or(0).max(2)
    };
    let mut widths: Vec<_> = (0..table.iter().map(Vec::len).max()?).map(measure_column).collect();
    while widths.iter().sum::<usize>() + (widths.len() - 1) * COLUMN_SEPARATOR.width() > width {
        *widths.iter_mut().max().filter(|max_width| **max_width > MIN_COLUMN_WIDTH)? -= 1;
    }
    let mut rows = Vec::new();
    for (row_index, cells) in table.iter().enumerate() {
        let wrap_cell = |(column, width): (usize, &usize)| {
            wrap_paragraph(
                Span::raw(""),
                cells.get(column).map_or("", String::as_str),
                if row_index == 0 { BOLD } else { PLAIN },
                *width,
            )
        };
        let wrapped: Vec<_> = widths.iter().enumerate().map(wrap_cell).collect();
        for line in 0..wrapped.iter().map(Vec::len).max()? {
            let mut spans = Vec::new();
            for (column, (cell, width)) in wrapped.iter().zip(&widths).enumerate() {
                let part = cell.get(line).cloned().unwrap_or_default();
                let padding = width.saturating_sub(part.width());
                let left_padding =
                    match delimiter_row.get(column).map(|cell| (cell.starts_with(':'), cell.ends_with(':'))) {
                        Some((false, true)) => padding,
                        Some((true, true)) => padding / 2,
                        _ => 0,
                    };
                let suffix = [build_indent(padding - left_padding), Span::styled(COLUMN_SEPARATOR, DIM)];
                spans.extend([build_indent(left_padding)].into_iter().chain(part.spans).chain(suffix));
            }
            spans.truncate(spans.len() - 2);
            rows.push(spans.into());
        }
        if row_index == 0 {
            rows.push(Row::from(Span::styled(
                widths.iter().map(|width| "─".repeat(*width)).collect::<Vec<_>>().join("─┼─"),
                DIM,
            )));
        }
    }
    Some(rows)
}

#[cfg(test)]
mod tests {
    use crate::text::Markdown;

    #[test]
    fn a_streamed_table_aligns_wide_characters_and_wraps_to_fit() {
        let mut markdown = Markdown::default();
        let mut rows = Vec::new();
        for chunk in "| Name | Note |\n|---|--:|\n| **日本** | one two three |\n| a\\|b |\nAfter".chars() {
            markdown.push(&chunk.to_string());
            rows.extend(markdown.take_final_rows(15));
        }
        let actual: Vec<_> = rows
            .iter()
            .chain(&markdown.render_pending_rows(15))
            .map(|row| row.to_string().trim_end().to_owned())
            .collect();
        assert_eq!(
            actual,
            ["Name │     Note", "─────┼─────────", "日本 │  one two", "     │    three", "a|b  │", "After"]
        );
    }
}
