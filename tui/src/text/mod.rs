//! Converts text to styled rows of a given width. Control characters in the input are escaped.

mod highlight;
mod markdown;
mod table;
mod wrap;

use agentd_client::text::{escape_control_characters, to_timestamp};
use ratatui::style::Style;
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

pub use highlight::get_diff_style;
pub use markdown::Markdown;

pub type Row = Line<'static>;

/// Word-wraps `text` after `marker`. Later rows are indented to match.
pub fn wrap_paragraph(marker: Span<'static>, text: &str, style: Style, width: usize) -> Vec<Row> {
    let text = sanitize_text(text);
    let indent = marker.width();
    let text_width = width.saturating_sub(indent);
    let mut marker = Some(marker);
    let mut rows = Vec::new();
    for line in text.trim_end().split('\n') {
        let glyphs = wrap::split_glyphs(line, style);
        for range in wrap::compute_row_ranges(&glyphs, text_width, text_width) {
            rows.push(wrap::build_row(marker.take().unwrap_or_else(|| wrap::build_indent(indent)), &glyphs[range]));
        }
    }
    rows
}

/// Joins `parts` in one row, which ends in `…` if they do not fit.
pub fn build_truncated_row(parts: &[(&str, Style)], width: usize) -> Row {
    // A row of a tool's output can be megabytes long.
    let sanitize_prefix = |text: &str| sanitize_text(&text[..text.floor_char_boundary(width * 32)]).replace('\n', " ");
    let parts: Vec<_> = parts.iter().map(|(text, style)| (sanitize_prefix(text), *style)).collect();
    let mut glyphs: Vec<_> = parts.iter().flat_map(|(text, style)| wrap::split_glyphs(text, *style)).collect();
    if wrap::count_fitting_glyphs(&glyphs, width) < glyphs.len() {
        glyphs.truncate(wrap::count_fitting_glyphs(&glyphs, width.saturating_sub(1)));
        glyphs.extend(wrap::split_glyphs("…", glyphs.last().map(|glyph| glyph.style).unwrap_or_default()));
    }
    wrap::build_row(Span::default(), &glyphs)
}

/// Returns `text`, or `…` and a suffix of it if it is wider than `width`.
pub fn truncate_start(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let mut suffixes = text.char_indices().map(|(offset, _)| &text[offset..]);
    format!("…{}", suffixes.find(|suffix| suffix.width() < width).unwrap_or_default())
}

/// Formats `timestamp_ms` as `Jan 4 17:00`, in the local time zone.
pub fn format_short_time(timestamp_ms: i64) -> String {
    to_timestamp(timestamp_ms).to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%b %-d %H:%M").to_string()
}

/// Formats `count` as `950`, `12.3k` or `1.2M`.
pub fn format_token_count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        1000..1_000_000 => format!("{:.1}k", count as f64 / 1e3),
        _ => format!("{:.1}M", count as f64 / 1e6),
    }
}

/// Escapes control characters, and replaces tabs with spaces because a tab's width depends on the terminal's tab stops.
fn sanitize_text(text: &str) -> String {
    escape_control_characters(text).replace('\t', "    ")
}
