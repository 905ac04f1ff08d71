//! Renders a subset of Markdown from streamed chunks: headings, emphasis, links, code, tables and list items.
//!
//! A row is emitted once no later input can change it. The rows therefore do not depend on chunk boundaries, and the
//! buffer stays small even if a line never ends.

use ratatui::style::Style;
use unicode_segmentation::UnicodeSegmentation;

use super::wrap::{self, Glyph};
use super::{Row, highlight, sanitize_text, table};
use crate::theme;

/// A marker that is not closed within this many bytes is ordinary text.
const MAX_SPAN_BYTES: usize = 240;
/// A line of code or of a table is buffered until it is complete. A line of this length or more is ordinary text.
const MAX_BUFFERED_LINE_BYTES: usize = 1000;
/// The characters that a backslash escapes. Before any other, it is more likely part of a pattern, path or formula.
const ESCAPABLE_CHARS: [char; 5] = ['*', '_', '`', '#', '~'];
const MAX_TABLE_LINES: usize = 200;

#[derive(Clone, Default)]
pub struct Markdown {
    /// Input that has not been emitted as rows yet.
    pending: String,
    /// True if the last chunk ended in CR, which may be the first half of a CRLF.
    has_pending_cr: bool,
    /// The opening marker and language of the current code block.
    fence: Option<(String, String)>,
    /// Present when `pending` starts in the middle of a line.
    continuation: Option<(LineFormat, InlineState)>,
    /// The lines of an unfinished table, whose column widths are not known yet.
    table: Vec<String>,
}

/// The format of a line, as determined by its prefix.
#[derive(Clone, Copy)]
struct LineFormat {
    style: Style,
    hanging_indent: usize,
    is_literal: bool,
}

#[derive(Clone, Copy, Default)]
struct InlineState {
    bold: bool,
    italic: bool,
    link: bool,
    code: bool,
}

/// A line's glyphs, each with the offset and inline state from which styling can resume.
#[derive(Default)]
struct StyledLine<'a> {
    glyphs: Vec<Glyph<'a>>,
    sources: Vec<(usize, InlineState)>,
}

impl Markdown {
    pub fn push(&mut self, chunk: &str) {
        let chunk = if self.has_pending_cr { &format!("\r{chunk}") } else { chunk };
        self.has_pending_cr = chunk.ends_with('\r');
        self.pending.push_str(&sanitize_text(chunk.trim_suffix('\r')));
    }

    /// Removes and returns the rows that later input cannot change.
    pub fn take_final_rows(&mut self, width: usize) -> Vec<Row> {
        let pending = std::mem::take(&mut self.pending);
        let mut rows = Vec::new();
        for line in pending.split_inclusive('\n') {
            let (line, is_complete) = line.strip_suffix('\n').map_or((line, false), |line| (line, true));
            let is_short = self.continuation.is_none() && line.len() < MAX_BUFFERED_LINE_BYTES;
            let is_table = is_short && self.fence.is_none() && line.starts_with('|');
            if !is_table || self.table.len() >= MAX_TABLE_LINES {
                self.flush_table(width, &mut rows);
            }
            if is_complete && is_table {
                self.table.push(line.into());
            } else if !is_complete && (is_table || is_short && self.fence.is_some()) {
                self.pending = line.into();
            } else {
                self.pending = self.lay_out_line(line, is_complete, width, &mut rows).into();
            }
        }
        rows
    }

    /// Returns the remaining rows as they would be if the text ended here.
    pub fn render_pending_rows(&self, width: usize) -> Vec<Row> {
        let mut finished = self.clone();
        if !finished.pending.is_empty() {
            finished.pending.push('\n');
        }
        let mut rows = finished.take_final_rows(width);
        finished.flush_table(width, &mut rows);
        rows
    }

    fn flush_table(&mut self, width: usize, rows: &mut Vec<Row>) {
        let lines = std::mem::take(&mut self.table);
        match table::render_table(&lines, width) {
            Some(table) => rows.extend(table),
            None => {
                for line in &lines {
                    self.lay_out_line(line, true, width, rows);
                }
            }
        }
    }

    /// Appends the final rows of `line` to `rows`, and returns the remaining text.
    fn lay_out_line<'a>(&mut self, line: &'a str, is_complete: bool, width: usize, rows: &mut Vec<Row>) -> &'a str {
        let mut fence = self.fence.clone();
        let (line_format, inline, text) = match self.continuation {
            Some((line_format, inline)) => (line_format, inline, line),
            None => {
                let (line_format, text) = classify_line(line, &mut fence);
                (line_format, InlineState::default(), text)
            }
        };
        let hanging_indent = line_format.hanging_indent.min(width / 2);
        let mut indent = if self.continuation.is_some() { hanging_indent } else { 0 };
        let StyledLine { mut glyphs, sources } = style_line(text, line_format, inline, is_complete);
        if let Some((_, language)) = &self.fence
            && fence.is_some()
            && self.continuation.is_none()
            && line.len() < MAX_BUFFERED_LINE_BYTES
        {
            let styles = highlight::highlight_line(text, language);
            for (glyph, (offset, _)) in glyphs.iter_mut().zip(&sources) {
                glyph.style = styles[*offset];
            }
        }
        let mut row_ranges = wrap::compute_row_ranges(&glyphs, width - indent, width - hanging_indent);
        let unfinished = if is_complete { None } else { row_ranges.pop() };
        if row_ranges.is_empty() {
            return line;
        }
        for range in row_ranges {
            rows.push(wrap::build_row(wrap::build_indent(indent), &glyphs[range]));
            indent = hanging_indent;
        }
        let resume_point = unfinished.map(|range| sources[range.start]);
        self.fence = fence;
        self.continuation = resume_point.map(|(_, inline)| (line_format, inline));
        resume_point.map_or("", |(offset, _)| &text[offset..])
    }
}

/// Parses the prefix of `line`, which may open or close `fence`. Returns the line's format and the text to display.
fn classify_line<'a>(line: &'a str, fence: &mut Option<(String, String)>) -> (LineFormat, &'a str) {
    let body = line.trim_start_matches(' ');
    let hanging_indent = line.len() - body.len();
    let format_literal = |style| (LineFormat { style, hanging_indent, is_literal: true }, line);
    if let Some((opener, _)) = fence {
        if !body.starts_with(opener.as_str()) || !body.trim_end().chars().all(|c| opener.contains(c)) {
            return format_literal(theme::ACCENT);
        }
        *fence = None;
        return format_literal(theme::DIM);
    }
    if body.starts_with("```") || body.starts_with("~~~") {
        let info = body.trim_start_matches(['`', '~']);
        if !info.contains('`') {
            let language = info.trim().split([' ', ',']).next().unwrap_or_default().to_lowercase();
            *fence = Some((body[..body.len() - info.len()].into(), language));
            return format_literal(theme::DIM);
        }
    }
    let (marker, rest) = body.split_once(' ').unwrap_or_default();
    if (1..=6).contains(&marker.len()) && marker.bytes().all(|byte| byte == b'#') {
        return (LineFormat { style: theme::BOLD, hanging_indent: 0, is_literal: false }, rest);
    }
    let is_number = marker.strip_suffix(['.', ')']).is_some_and(|digits| digits.parse::<u16>().is_ok());
    let hanging_indent = if is_number || matches!(marker, "-" | "*" | "+" | ">") {
        hanging_indent + marker.len() + 1
    } else {
        hanging_indent
    };
    (
        LineFormat { style: if marker == ">" { theme::DIM } else { theme::PLAIN }, hanging_indent, is_literal: false },
        line,
    )
}

/// Applies inline styles to `text`. Unless `is_complete`, it stops at the first marker that later input may close.
fn style_line(text: &str, line_format: LineFormat, mut inline: InlineState, is_complete: bool) -> StyledLine<'_> {
    let mut styled = StyledLine::default();
    let mut hidden_until = 0;
    let mut escape_offset = None;
    for (offset, mut glyph) in text.grapheme_indices(true) {
        if offset < hidden_until {
            continue;
        }
        let rest = &text[offset..];
        let previous = inline;
        if glyph == "\\" && !line_format.is_literal && !inline.code {
            if rest == "\\" && !is_complete {
                break;
            } else if rest[1..].starts_with(ESCAPABLE_CHARS) {
                escape_offset = Some(offset);
                continue;
            }
        }
        // A link is displayed as its underlined text, followed by its URL.
        if glyph == "[" && !line_format.is_literal && !inline.code && !inline.link {
            let lookahead = &rest[..rest.floor_char_boundary(MAX_SPAN_BYTES)];
            match lookahead.split_once(']').map(|(label, after)| (label, after.get(..5))) {
                Some((label, Some("(http"))) if !label[1..].contains(['[', '`', '*']) => {
                    inline.link = true;
                    continue;
                }
                None | Some((_, None)) if !is_complete && rest.len() < MAX_SPAN_BYTES => break,
                _ => {}
            }
        } else if glyph == "]" && inline.link {
            glyph = " ";
            inline.link = false;
        }
        let marker = match glyph {
            _ if escape_offset.is_some() => None,
            "`" if !line_format.is_literal => Some(("`", &mut inline.code)),
            "*" if !line_format.is_literal && !inline.code && rest == "*" && !is_complete => break,
            "*" if !line_format.is_literal && !inline.code && rest.starts_with("**") => Some(("**", &mut inline.bold)),
            // The asterisks in `2*3*4` and `a/*.rs` are not emphasis.
            "*" if !line_format.is_literal
                && !inline.code
                && (inline.italic || is_emphasis_start(&text[..offset], rest)) =>
            {
                Some(("*", &mut inline.italic))
            }
            _ => None,
        };
        if let Some((marker, is_open)) = marker {
            let after = &rest[marker.len()..];
            let is_opener =
                !after.starts_with(' ') && after[..after.floor_char_boundary(MAX_SPAN_BYTES)].contains(marker);
            if *is_open || is_opener {
                *is_open = !*is_open;
            } else if !is_complete && after.len() < MAX_SPAN_BYTES {
                break;
            }
        }
        // Backticks are kept, so that code is recognizable without color.
        if (inline.bold, inline.italic) != (previous.bold, previous.italic) {
            hidden_until = offset + 1 + usize::from(inline.bold != previous.bold);
            continue;
        }
        let code_style = if inline.code || previous.code { theme::ACCENT } else { theme::PLAIN };
        let emphasis_style = if inline.bold { theme::BOLD } else { theme::PLAIN };
        let emphasis_style = if inline.italic { emphasis_style.italic() } else { emphasis_style };
        let emphasis_style = if inline.link { emphasis_style.underlined() } else { emphasis_style };
        styled.glyphs.push(Glyph { text: glyph, style: line_format.style.patch(code_style).patch(emphasis_style) });
        styled.sources.push((escape_offset.take().unwrap_or(offset), previous));
    }
    styled
}

fn is_emphasis_start(before: &str, rest: &str) -> bool {
    before.chars().next_back().is_none_or(|c| " (*".contains(c)) && rest[1..].starts_with(char::is_alphanumeric)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "## A title\r\n\n- an item with **bold words that wrap** and `some **code`, then 2 ** 3\n\
        ```sh\n# not a title\n```\n日本語の文章は空白なしで折り返します and_one_very_long_word_indeed `open";

    fn render_chunks<'a>(chunks: impl IntoIterator<Item = &'a str>, width: usize) -> Vec<Row> {
        let mut markdown = Markdown::default();
        let mut rows = Vec::new();
        for chunk in chunks {
            markdown.push(chunk);
            rows.extend(markdown.take_final_rows(width));
        }
        [rows, markdown.render_pending_rows(width)].concat()
    }

    #[test]
    fn text_is_styled_and_wrapped_by_word_and_width() {
        let rows = render_chunks([SAMPLE], 20);
        let expected = "A title\n\n- an item with bold\n  words that wrap\n  and `some **code`,\n  then 2 ** 3\n\
            ```sh\n# not a title\n```\n日本語の文章は空白な\nしで折り返します\nand_one_very_long_wo\nrd_indeed `open";
        assert_eq!(rows.iter().map(Row::to_string).collect::<Vec<_>>().join("\n"), expected);
        assert_eq!(rows[3].spans[1].style, theme::BOLD);
    }

    #[test]
    fn emphasis_requires_a_word_and_comment_syntax_depends_on_the_language() {
        let rows = render_chunks(["an *odd* 2*3*4 in *.rs or *.md\n```py\n7 // 2 # half\n```"], 40);
        assert_eq!(rows[0].to_string(), "an odd 2*3*4 in *.rs or *.md");
        assert_eq!(rows[0].spans[2].style, theme::PLAIN.italic());
        assert_eq!(rows[2].spans.iter().find(|span| span.style == theme::DIM).unwrap().content, "# half");
    }

    #[test]
    fn an_escaped_marker_is_text_except_in_code() {
        assert_eq!(render_chunks([r"\*a\* b\_c `\*` \d+\.\"], 40)[0].to_string(), r"*a* b_c `\*` \d+\.\");
    }

    #[test]
    fn a_link_displays_its_url() {
        assert_eq!(
            render_chunks(["[the docs](https://x.test) f[0](1)"], 40)[0].to_string(),
            "the docs (https://x.test) f[0](1)"
        );
    }

    #[test]
    fn rows_do_not_depend_on_chunk_boundaries() {
        for width in 8..60 {
            assert_eq!(
                render_chunks(SAMPLE.split_inclusive(|_| true), width),
                render_chunks([SAMPLE], width),
                "width {width}"
            );
        }
    }

    #[test]
    fn the_buffer_is_bounded_for_an_unterminated_line() {
        let mut markdown = Markdown::default();
        markdown.push("**never closed ");
        for _ in 0..1000 {
            markdown.push("word ");
            markdown.take_final_rows(40);
            assert!(markdown.pending.len() < MAX_SPAN_BYTES + 50);
        }
    }

    #[test]
    fn mutated_text_fits_is_escaped_and_does_not_depend_on_chunk_boundaries() {
        for text in agentd_testkit::generate_mutations(
            &[
                SAMPLE,
                "| a | 日 |\n|--:|:-:|\n| 1 | *b* |\n> an *odd* **one** [a link](http://x) [1]\n",
                r"\*a b\* \_c\_ \`d\` *e \* f* \# \\ \~ \*\*g\*\*",
            ],
            300,
        ) {
            let expected = render_chunks([text.as_str()], 20);
            assert!(expected.iter().all(|row| row.width() <= 20), "{text:?}");
            assert!(expected.iter().all(|row| !row.to_string().contains(char::is_control)), "{text:?}");
            assert_eq!(render_chunks(text.split_inclusive(|_| true), 20), expected, "{text:?}");
        }
    }
}
