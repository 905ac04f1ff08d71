//! Renders each kind of finished block other than a reply.

use agentd_client::text::{escape_control_characters, format_sender, format_tool_call, get_result_text};
use agentd_proto::v1::{Prompt, ToolCall, ToolResult};
use ratatui::style::Style;
use ratatui::text::Span;
use unicode_width::UnicodeWidthStr;

use crate::text::{Row, build_truncated_row, get_diff_style, wrap_paragraph};
use crate::theme::{ACCENT, BOLD, DIM, ERROR, PLAIN, SUCCESS, WARNING};

const MAX_OUTPUT_LINES: usize = 4;
const MAX_DIFF_LINES: usize = 24;
const MAX_PROMPT_LINES: usize = 20;
const MAX_REASONING_ROWS: usize = 3;

pub enum Block<'a> {
    Prompt(&'a Prompt),
    /// `call` is `None` if the call precedes the entries that the client received.
    Tool {
        call: Option<&'a ToolCall>,
        result: &'a ToolResult,
        duration_ms: i64,
    },
    /// The last output lines of a command that has not finished.
    LastLines(&'a str),
    /// A finished reply's reasoning, which is where some models put their progress notes.
    Reasoning(&'a str),
    /// The end of the reasoning that is streaming.
    ReasoningTail(&'a str),
    Plain(&'a str),
    Notice(&'a str),
    Quiet(&'a str),
    Warning(&'a str),
    Error(&'a str),
    /// An approval or consent request.
    Request(&'a str),
    Url(&'a str),
    ExitMessage {
        text: &'a str,
        command: Option<&'a str>,
    },
}

impl Block<'_> {
    pub fn render_rows(&self, width: usize, should_fold: bool) -> Vec<Row> {
        let render_with_marker = |marker: &'static str, marker_style: Style, text: &str, style: Style| {
            wrap_paragraph(Span::styled(marker, marker_style), text, style, width)
        };
        match *self {
            Self::Prompt(prompt) => {
                let count = prompt.text.lines().count();
                let visible_count = if should_fold && count > MAX_PROMPT_LINES { MAX_PROMPT_LINES / 4 } else { count };
                let text = prompt.text.split_inclusive('\n').take(visible_count).collect::<String>();
                let rows = if prompt.origin == "person" {
                    render_with_marker("> ", ACCENT, &text, BOLD)
                } else {
                    render_with_marker("> ", DIM, &format!("{}: {text}", format_sender(prompt)), DIM)
                };
                rows.into_iter().chain(render_fold_marker(count - visible_count, width)).collect()
            }
            Self::Tool { call, result, duration_ms } => render_tool_call(call, result, duration_ms, width, should_fold),
            Self::LastLines(text) => {
                let lines = text.trim_end().lines();
                let last = lines.clone().skip(lines.count().saturating_sub(MAX_OUTPUT_LINES + 1));
                last.map(|line| render_output_row("  ", line, DIM, width)).collect()
            }
            Self::Reasoning(text) => {
                let mut rows = wrap_reasoning(text, width, should_fold);
                if should_fold && rows.len() > MAX_REASONING_ROWS {
                    let hidden_count = rows.len() - (MAX_REASONING_ROWS - 1);
                    rows.truncate(MAX_REASONING_ROWS - 1);
                    rows.extend(render_fold_marker(hidden_count, width));
                }
                rows
            }
            Self::ReasoningTail(text) => {
                let mut rows = wrap_reasoning(text, width, true);
                rows.split_off(rows.len().saturating_sub(MAX_REASONING_ROWS))
            }
            Self::Plain(text) => render_with_marker("", PLAIN, text, PLAIN),
            // Not dimmed: a notice may be a command's whole answer, or a question.
            Self::Notice(patch) if patch.starts_with("diff --git ") => {
                patch.lines().flat_map(|line| render_with_marker("  ", PLAIN, line, get_diff_style(line))).collect()
            }
            Self::Notice(text) => render_with_marker("· ", DIM, text, PLAIN),
            Self::Quiet(text) => render_with_marker("· ", DIM, text, DIM),
            Self::Warning(text) => render_with_marker("! ", WARNING, &format!("warning: {text}"), WARNING),
            Self::Request(text) => render_with_marker("? ", WARNING, text, PLAIN),
            Self::Error(text) => render_with_marker("! ", ERROR, &format!("error: {text}"), ERROR),
            // The URL is left for the terminal to wrap, so that it can be copied intact.
            Self::Url(url) => vec![Span::raw(escape_control_characters(url).into_owned()).into()],
            Self::ExitMessage { text, command: None } => render_with_marker("", PLAIN, text, PLAIN),
            // The line is left for the terminal to wrap, so that the command can be copied intact.
            Self::ExitMessage { text, command: Some(command) } => {
                vec![
                    vec![
                        Span::raw(format!("{text} ")),
                        Span::styled(escape_control_characters(command).into_owned(), BOLD),
                    ]
                    .into(),
                ]
            }
        }
    }
}

fn render_tool_call(
    call: Option<&ToolCall>,
    result: &ToolResult,
    duration_ms: i64,
    width: usize,
    should_fold: bool,
) -> Vec<Row> {
    let (outcome, style) = if result.is_error { ("failed", ERROR) } else { ("ok", SUCCESS) };
    let title = call.map_or_else(|| result.name.clone(), |call| format_tool_call(call, width));
    let (name, subject) = title.split_at(title.find(' ').unwrap_or(title.len()));
    let time =
        if call.is_some() && duration_ms >= 100 { format!(" {:.1}s", duration_ms as f64 / 1e3) } else { String::new() };
    let status = [Span::styled(" · ", DIM), Span::styled(outcome, style), Span::styled(time, DIM)];
    let title_width = width.saturating_sub(status.iter().map(Span::width).sum());
    let mut rows = vec![build_truncated_row(&[("• ", style), (name, BOLD), (subject, PLAIN)], title_width)];
    rows[0].extend(status);

    // Absent or invalid JSON becomes null, which selects the plain text rendering.
    let parse_json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap_or_default();
    let details = parse_json(&result.details_json);
    let arguments = parse_json(call.map_or("", |call| &call.arguments_json));
    let (lines, max_lines): (Vec<_>, _) = match details["diff"].as_str() {
        Some(diff) if !result.is_error && !diff.is_empty() => {
            let is_header = |line: &&str| line.starts_with("--- ") || line.starts_with("+++ ");
            (
                diff.lines().skip_while(is_header).map(|line| ("  ", line, get_diff_style(line))).collect(),
                MAX_DIFF_LINES,
            )
        }
        _ => (get_result_text(result).trim_end().lines().map(|line| ("  ", line, DIM)).collect(), MAX_OUTPUT_LINES),
    };
    if !should_fold {
        let script = ["command", "code"].iter().find_map(|key| arguments[key].as_str());
        let script = script.filter(|script| *script != subject.trim_start() || title.width() + 2 > title_width);
        let all_lines = script.map(|script| ("  $ ", script, PLAIN)).into_iter().chain(lines);
        rows.extend(
            all_lines.flat_map(|(marker, text, style)| wrap_paragraph(Span::styled(marker, style), text, style, width)),
        );
        return rows;
    }
    // A single hidden line is shown instead, because the fold marker would also take one row.
    let visible_count = if lines.len() > max_lines + 1 { max_lines } else { lines.len() };
    // The cause of a failure is usually at the end of the output.
    let hidden_count = lines.len() - visible_count;
    let start = if result.is_error { hidden_count } else { 0 };
    let render_row = |&(marker, text, style): &(&str, &str, Style)| render_output_row(marker, text, style, width);
    rows.extend(lines[start..start + visible_count].iter().map(render_row));
    if let Some(fold) = render_fold_marker(hidden_count, width) {
        rows.insert(if result.is_error { 1 } else { rows.len() }, fold);
    }
    rows
}

fn wrap_reasoning(text: &str, width: usize, omits_blank_lines: bool) -> Vec<Row> {
    let lines = text.trim().lines().filter(|line| !omits_blank_lines || !line.trim().is_empty());
    lines.flat_map(|line| wrap_paragraph(Span::styled("  ", DIM), line, DIM, width)).collect()
}

/// Renders only the text after the last carriage return, because progress bars overwrite their line.
fn render_output_row(marker: &str, line: &str, style: Style, width: usize) -> Row {
    let latest = if style == DIM { line.rsplit('\r').find(|part| !part.is_empty()) } else { None };
    build_truncated_row(&[(marker, style), (latest.unwrap_or(line), style)], width)
}

fn render_fold_marker(hidden_count: usize, width: usize) -> Option<Row> {
    if hidden_count == 0 {
        return None;
    }
    Some(build_truncated_row(&[(&format!("  … {hidden_count} more lines (Ctrl+O)"), DIM)], width))
}
