//! Word wrapping, by grapheme and display width.

use std::ops::Range;

use ratatui::style::Style;
use ratatui::text::Span;
use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use super::Row;

/// A styled grapheme cluster.
#[derive(Clone, Copy)]
pub struct Glyph<'a> {
    pub text: &'a str,
    pub style: Style,
}

pub fn split_glyphs(text: &str, style: Style) -> Vec<Glyph<'_>> {
    text.graphemes(true).map(|text| Glyph { text, style }).collect()
}

/// Returns how many leading `glyphs` fit in `width` columns.
pub fn count_fitting_glyphs(glyphs: &[Glyph], width: usize) -> usize {
    let mut used_width = 0;
    let is_overflowing = |glyph: &Glyph| {
        used_width += glyph.text.width();
        used_width > width
    };
    glyphs.iter().position(is_overflowing).unwrap_or(glyphs.len())
}

/// Returns the range of glyphs in each row, with at least one row. Appending text can change only the last row,
/// which streaming relies on.
pub fn compute_row_ranges(glyphs: &[Glyph], first_width: usize, later_width: usize) -> Vec<Range<usize>> {
    let is_space = |index: usize| glyphs[index].text == " ";
    // Chinese and Japanese have no spaces, and may break after any character.
    let can_break_before = |index: usize| is_space(index) || is_space(index - 1) || glyphs[index - 1].text.width() > 1;
    let mut rows = Vec::new();
    let mut start = 0;
    let mut width = first_width;
    loop {
        let limit = start + count_fitting_glyphs(&glyphs[start..], width).max(1);
        if limit >= glyphs.len() {
            rows.push(start..glyphs.len());
            return rows;
        }
        let first_word = (start..limit).find(|index| !is_space(*index)).unwrap_or(limit);
        let end = (first_word + 1..=limit).rev().find(|index| can_break_before(*index)).unwrap_or(limit);
        rows.push(start..end);
        let Some(next) = (end..glyphs.len()).find(|index| !is_space(*index)) else { return rows };
        start = next;
        width = later_width;
    }
}

pub fn build_indent(width: usize) -> Span<'static> {
    " ".repeat(width).into()
}

/// Builds a row from `prefix` and `glyphs`, without trailing spaces.
pub fn build_row(prefix: Span<'static>, glyphs: &[Glyph]) -> Row {
    let end = glyphs.iter().rposition(|glyph| glyph.text != " ").map_or(0, |last| last + 1);
    let build_span = |run: &[Glyph]| Span::styled(run.iter().map(|glyph| glyph.text).collect::<String>(), run[0].style);
    [prefix].into_iter().chain(glyphs[..end].chunk_by(|a, b| a.style == b.style).map(build_span)).collect()
}
