//! The live region: the reply's unfinished rows, the status, the waiting prompts, the draft and the footer.

use super::blocks::Block;
use std::path::Path;
use std::time::Instant;

use agentd_client::text::{format_sender, format_tool_call, truncate_to_line};
use ratatui::text::Span;
use unicode_width::UnicodeWidthStr;

use super::completion;
use super::state::{Activity, Connection, State};
use crate::terminal::{Frame, Size, compute_wrapped_height};
use crate::text::{Row, build_truncated_row, format_short_time, format_token_count, truncate_start, wrap_paragraph};
use crate::theme::{DIM, PLAIN, WARNING};

const MAX_QUEUE_ROWS: usize = 3;
const SEPARATOR: &str = " · ";
/// The directory is shortened or omitted to fit the remaining width.
const MIN_DIRECTORY_WIDTH: usize = 8;

/// Renders the live region. It never exceeds the screen height, because a row that scrolls off cannot be erased.
pub fn render_live_region(state: &State, now: Instant) -> Frame {
    // During a resize the region uses the minimum size, so that the terminal does not reflow it at each step.
    let size = if state.is_resizing() { state.size.clamp_to(Size::MIN) } else { state.size };
    let (width, height) = (size.text_width(), size.rows);
    let editor = match &state.login {
        Some(login) => login.render_frame(width),
        None => state.editor.render_frame(width, (height / 3).clamp(1, 12)),
    };

    // Rows are allocated to the parts in priority order.
    let mut available_rows = height.saturating_sub(editor.rows.len());
    let mut allocate_rows = |mut rows: Vec<Row>| {
        rows.truncate(available_rows);
        available_rows -= rows.len();
        rows
    };
    let footer = allocate_rows(render_below_draft(state, width, height / 2));
    let status = allocate_rows(render_status(state, now, width));
    let menu = if state.editor.is_empty() { state.menu.as_ref() } else { None };
    let queue = allocate_rows(
        menu.map_or_else(|| render_queue(state, width), |menu| menu.render_rows(width, height.saturating_sub(3))),
    );
    let reply = state.scrollback.render_unfinished_rows(width);
    let output = match &state.activity {
        Activity::Thinking(tail) if state.is_running() => Block::ReasoningTail(tail).render_rows(width, true),
        _ => Block::LastLines(&state.output).render_rows(width, true),
    };
    let gap = allocate_rows(vec![Row::default(); usize::from(!state.scrollback.is_empty() || !reply.is_empty())]);

    // The output and the reply are truncated, so that reflow in a narrower window cannot scroll the region off screen.
    let measure_narrow_height = |row: &Row| compute_wrapped_height([row], Size::MIN.columns);
    let required_height =
        [&editor.rows, &footer, &status, &queue, &gap].into_iter().flatten().map(measure_narrow_height).sum();
    let mut unused_height = height.saturating_sub(required_height);
    let mut allocate_last_rows = |mut rows: Vec<Row>, max_rows: usize| {
        let try_reserve = |row: &&Row| {
            let Some(remaining) = unused_height.checked_sub(measure_narrow_height(row)) else { return false };
            unused_height = remaining;
            true
        };
        let count =
            rows.iter().rev().take(max_rows).take_while(try_reserve).count().max(1).min(available_rows).min(rows.len());
        available_rows -= count;
        rows.split_off(rows.len() - count)
    };
    let output = allocate_last_rows(output, height / 4);
    let reply = allocate_last_rows(reply, height);

    let is_draft_only = reply.is_empty() && status.is_empty() && queue.is_empty();
    let upper_rows = [reply, gap, status, output, queue].concat();
    let cursor_row = upper_rows.len() + editor.cursor_row;
    let frame = Frame { rows: [upper_rows, editor.rows, footer].concat(), cursor_row, ..editor };
    // When idle, the terminal's own cursor is used, because input methods and screen readers track it.
    if is_draft_only && !state.is_resizing() { frame } else { frame.into_anchored() }
}

fn render_status(state: &State, now: Instant, width: usize) -> Vec<Row> {
    let render_alert = |text: &str| wrap_paragraph(Span::styled("! ", WARNING), text, WARNING, width);
    let render_progress =
        |text: &str, hint: &str| vec![build_truncated_row(&[("… ", DIM), (text, DIM), (hint, DIM)], width)];
    match (state.connection, &state.session.reason) {
        _ if state.is_detaching => render_progress("detaching", " (Ctrl+C leaves at once)"),
        (Connection::Lost, _) => render_alert("Lost the daemon; reconnecting."),
        (Connection::ShutDown, _) => render_alert("The daemon was shut down; waiting for the next one. Ctrl+D leaves."),
        (Connection::Up, Some(reason)) => render_alert(&format!("parked: {reason}")),
        (Connection::Up, None) if state.session.approval.is_some() => render_alert(
            "Waiting for you: type y to approve, a to allow it always here, or n [reason] to deny, then Enter.",
        ),
        (Connection::Up, None) if state.is_running() => {
            let seconds = state.running_since.map(|since| (now - since).as_secs()).filter(|seconds| *seconds > 0);
            let hint =
                format!(" ({}Esc interrupts)", seconds.map(|seconds| format!("{seconds}s, ")).unwrap_or_default());
            render_progress(&format_activity(state, now, width.saturating_sub(hint.len() + 10).max(12)), &hint)
        }
        (Connection::Up, None) | (Connection::Closed, _) => Vec::new(),
    }
}

fn format_activity(state: &State, now: Instant, width: usize) -> String {
    match (state.calls.first(), &state.activity) {
        (Some(call), _) => format!("running {}", format_tool_call(call, width)),
        (None, Activity::Thinking(_)) => "thinking".into(),
        (None, Activity::Retrying { at }) if *at > now => {
            format!("retrying in {} s", (*at - now).as_secs_f64().ceil())
        }
        (None, Activity::Working | Activity::Retrying { .. }) => "working".into(),
    }
}

fn render_queue(state: &State, width: usize) -> Vec<Row> {
    let visible_count = if state.queue.len() > MAX_QUEUE_ROWS { MAX_QUEUE_ROWS - 1 } else { MAX_QUEUE_ROWS };
    let waiting = state.queue.values().take(visible_count).map(|prompt| {
        let label = match (prompt.origin.as_str(), prompt.follow_up) {
            ("person", true) => "follow-up".into(),
            ("person", false) => "waiting".into(),
            _ => format!("waiting, from {}", format_sender(prompt)),
        };
        format!("  {label}: {}", truncate_to_line(&prompt.text, width))
    });
    let mut lines: Vec<_> = waiting.collect();
    if state.queue.len() > visible_count {
        lines.push(format!("  and {} more", state.queue.len() - visible_count));
    }
    lines.iter().map(|line| build_truncated_row(&[(line, DIM)], width)).collect()
}

fn render_below_draft(state: &State, width: usize, height: usize) -> Vec<Row> {
    match (&state.search, completion::render_rows(state, width, height)) {
        (Some((query, is_found)), _) => {
            vec![build_truncated_row(
                &[
                    (if *is_found { "search: " } else { "no match: " }, DIM),
                    (query, PLAIN),
                    ("  Ctrl+R earlier, Enter keeps", DIM),
                ],
                width,
            )]
        }
        (None, _) if state.is_escape_pending => vec![build_truncated_row(&[("Esc again to rewind", DIM)], width)],
        (None, candidates) if candidates.is_empty() => render_footer(state, width),
        (None, candidates) => candidates,
    }
}

/// Renders the footer, which wraps to a second row on a narrow screen.
fn render_footer(state: &State, width: usize) -> Vec<Row> {
    let session = &state.session;
    let mut parts = vec![session.model.clone().unwrap_or_else(|| "no model".into())];
    let percentage = session.context_window.map(|window| format!(" ({}%)", state.context_tokens * 100 / window.max(1)));
    if state.context_tokens > 0 {
        parts.push(format!("{} context{}", format_token_count(state.context_tokens), percentage.unwrap_or_default()));
    }
    parts.extend(state.cost.map(|cost| format!("${cost:.2}")));
    match session.clients {
        0 | 1 => {}
        2 => parts.push("1 other client".into()),
        clients => parts.push(format!("{} other clients", clients - 1)),
    }
    if let Some(time) = session.next_run_at_ms {
        parts.push(format!("next run {}", format_short_time(time)));
    }
    // The directory is the part that gives way.
    let used_width: usize = parts.iter().map(|part| part.width() + SEPARATOR.width()).sum();
    let available_width = width.saturating_sub(state.name().width() + used_width + SEPARATOR.width());
    if available_width >= MIN_DIRECTORY_WIDTH {
        parts.insert(0, truncate_start(&format_directory(state), available_width));
    }
    let fits =
        |count: &usize| state.name().width() + SEPARATOR.width() + parts[..*count].join(SEPARATOR).width() <= width;
    let (first, rest) = parts.split_at((1..=parts.len()).rfind(fits).unwrap_or(1));
    let first = build_truncated_row(&[(state.name(), PLAIN), (SEPARATOR, DIM), (&first.join(SEPARATOR), DIM)], width);
    let mut rows = vec![first];
    if !rest.is_empty() {
        rows.push(build_truncated_row(&[(&rest.join(SEPARATOR), DIM)], width));
    }
    rows
}

fn format_directory(state: &State) -> String {
    match state.home.as_ref().and_then(|home| Path::new(&state.session.cwd).strip_prefix(home).ok()) {
        Some(relative_path) if relative_path.is_empty() => "~".into(),
        Some(relative_path) => format!("~/{}", relative_path.display()),
        None => state.session.cwd.clone(),
    }
}
