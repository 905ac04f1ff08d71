//! Renders the dashboard: tabs, a list, a preview and key hints. Only the visible rows are laid out.

use agentd_client::text::{self, format_tool_call, truncate_to_line};
use agentd_proto::v1::Run;
use agentd_proto::v1::entry::Kind;
use ratatui::style::Style;
use ratatui::text::Span;

use super::state::{Overview, Pane, State};
use crate::terminal::{Frame, Size};
use crate::text::{Markdown, Row, build_truncated_row, format_short_time, wrap_paragraph};
use crate::theme::{ACCENT, BOLD, DIM, ERROR, PLAIN, WARNING};

const PREVIEW_BYTES: usize = 4000;

pub fn render_frame(state: &State, size: Size) -> Frame {
    let width = size.text_width();
    let item_count = state.list_row_ids().len();
    let footer = match &state.reply {
        Some((_, editor)) => editor.render_frame(width, 1),
        None => {
            let message =
                if state.message.is_empty() { String::new() } else { truncate_to_line(&state.message, width) + "  " };
            let mut rows = vec![build_truncated_row(&[(&message, WARNING), (get_key_hints(state), DIM)], width)];
            if message.is_empty() && get_key_hints(state).len() > width {
                rows = wrap_paragraph(Span::raw(""), get_key_hints(state), DIM, width);
            }
            Frame { rows, ..Frame::default() }
        }
    };
    let available_height = size.rows.saturating_sub(2 + footer.rows.len());
    let list_height = item_count.clamp(1, available_height.div_ceil(2).max(1));
    let render_item = |index: usize| {
        let (text, style) = format_list_item(state, index, width);
        let (marker, style) = if index == state.selected_index { ("› ", style.patch(BOLD)) } else { ("  ", style) };
        build_truncated_row(&[(marker, ACCENT), (&text, style)], width)
    };
    let mut rows = vec![
        state
            .disconnect_reason
            .map_or_else(|| render_tabs(state, width), |reason| build_truncated_row(&[(reason, WARNING)], width)),
    ];
    rows.extend(
        ((state.selected_index + 1).saturating_sub(list_height)..item_count).take(list_height).map(render_item),
    );
    if item_count == 0 {
        rows.push(build_truncated_row(&[("  Nothing here.", DIM)], width));
    }
    rows.push(build_truncated_row(
        &[(&format!("── {} {}", state.get_selected_session().unwrap_or_default(), "─".repeat(width)), DIM)],
        width,
    ));
    rows.extend(render_preview(state, width, available_height.saturating_sub(list_height)));
    rows.resize(size.rows.saturating_sub(footer.rows.len()), Row::default());
    Frame { cursor_row: rows.len(), rows: [rows, footer.rows].concat(), ..footer }
}

fn render_tabs(state: &State, width: usize) -> Row {
    let Overview { sessions, jobs, inbox, tokens, cost, .. } = &state.overview;
    let labels =
        [format!("Sessions {}", sessions.len()), format!("Jobs {}", jobs.len()), format!("Inbox {}", inbox.len())];
    let usage_text = format!(
        "today {} tokens{}",
        crate::text::format_token_count(*tokens),
        cost.map(|cost| format!(", ${cost:.2}")).unwrap_or_default()
    );
    let render_tab =
        |(index, label)| [(label, if index == state.pane as usize { BOLD.underlined() } else { PLAIN }), ("  ", PLAIN)];
    build_truncated_row(
        &labels
            .iter()
            .map(String::as_str)
            .enumerate()
            .flat_map(render_tab)
            .chain([(usage_text.as_str(), DIM)])
            .collect::<Vec<_>>(),
        width,
    )
}

fn format_list_item(state: &State, index: usize, width: usize) -> (String, Style) {
    let Overview { sessions, jobs, inbox, .. } = &state.overview;
    let name_width = (width / 4).min(22);
    match state.pane {
        Pane::Sessions => {
            let session = &sessions[index];
            let unread = if session.inbox > 0 { format!("{} in inbox  ", session.inbox) } else { String::new() };
            let style = if session.approval.is_some() || session.reason.is_some() { WARNING } else { PLAIN };
            (
                format!(
                    "{:<name_width$} {:<8} {unread}{}",
                    session.name,
                    session.status,
                    truncate_to_line(session.reason.as_ref().unwrap_or(&session.cwd), 200)
                ),
                style,
            )
        }
        Pane::Jobs => {
            let job = &jobs[index];
            let next_run = job.next_run_at_ms.map_or(job.status.clone(), format_short_time);
            let (results, results_width) =
                if width < 80 { (job.results.first().cloned(), 9) } else { (Some(job.results.join(" ")), 29) };
            (
                format!(
                    "{next_run:<12} {:<results_width$} {}",
                    results.unwrap_or_default(),
                    truncate_to_line(&job.prompt, 200)
                ),
                if job.results.first().is_some_and(|result| result == "failed") { ERROR } else { PLAIN },
            )
        }
        Pane::Inbox => {
            let item = &inbox[index];
            let changes = item.changes.map(|changes| format!("[{changes}] ")).unwrap_or_default();
            let call = item.approval.as_ref().and_then(|request| Some(format_tool_call(request.call.as_ref()?, 200)));
            (
                format!(
                    "{:<9}{:<name_width$} {}",
                    item.kind,
                    item.session,
                    call.unwrap_or_else(|| changes + &truncate_to_line(&item.text, 200))
                ),
                if item.kind == "reply" { PLAIN } else { WARNING },
            )
        }
    }
}

fn render_preview(state: &State, width: usize, height: usize) -> Vec<Row> {
    let render_block =
        |marker: &'static str, text: &str, style| wrap_paragraph(Span::styled(marker, style), text, style, width);
    if let Some(request) = state.get_selected_approval() {
        let mut rows = render_block("? ", &text::format_approval(request), PLAIN);
        if rows.len() > height {
            rows.truncate(height.saturating_sub(1));
            rows.extend(render_block("! ", "There is more: Enter shows it.", WARNING));
        }
        return rows;
    }
    if state.pane == Pane::Jobs
        && let Some(job) = state.overview.jobs.get(state.selected_index)
    {
        let render_run = |run: &Run| {
            let text = format!(
                "{} {} {}",
                format_short_time(run.scheduled_at_ms),
                run.status,
                run.error.as_deref().unwrap_or_default()
            );
            render_block("", &truncate_to_line(&text, width * 2), if run.status == "failed" { ERROR } else { PLAIN })
        };
        let heading = build_truncated_row(&[(&format!("Job {}: {}", job.id, job.description), DIM)], width);
        return [heading].into_iter().chain(state.list_selected_job_runs().flat_map(render_run)).take(height).collect();
    }
    let truncate_text = |text: &str| truncate_to_line(text, width * 4);
    let rows = state.preview.iter().filter_map(|entry| entry.kind.as_ref()).flat_map(|kind| match kind {
        Kind::Prompt(prompt) => render_block("> ", &truncate_text(&prompt.text), BOLD),
        Kind::Reply(reply) => {
            let calls = reply
                .calls
                .iter()
                .map(|call| build_truncated_row(&[("• ", DIM), (&format_tool_call(call, width), DIM)], width));
            let mut markdown = Markdown::default();
            markdown.push(&reply.text[reply.text.ceil_char_boundary(reply.text.len().saturating_sub(PREVIEW_BYTES))..]);
            markdown.render_pending_rows(width).into_iter().filter(|row| row.width() > 0).chain(calls).collect()
        }
        Kind::Notice(notice) => render_block("· ", &truncate_text(&notice.text), DIM),
        Kind::ToolResult(result) if result.is_error => {
            render_block("  failed: ", &truncate_to_line(result.text.lines().last().unwrap_or_default(), width), ERROR)
        }
        Kind::TurnEnd(turn_end) => {
            turn_end.error.iter().flat_map(|error| render_block("! ", &truncate_text(error), ERROR)).collect()
        }
        _ => Vec::new(),
    });
    let mut rows: Vec<_> = rows.collect();
    rows.split_off(rows.len().saturating_sub(height))
}

fn get_key_hints(state: &State) -> &'static str {
    match state.pane {
        _ if state.disconnect_reason.is_some() => "q leave",
        _ if state.get_selected_approval().is_some() => "y approve  n deny  Enter attach  Tab next list  q leave",
        Pane::Sessions => "Enter attach  r reply  s stop  Tab next list  q leave",
        Pane::Jobs => "p pause or resume  g run now  Enter attach  Tab next list  q leave",
        Pane::Inbox => "Enter attach  r reply  c clear  Tab next list  q leave",
    }
}
