//! Applies the daemon's events to the view state.

use std::time::{Duration, Instant};

use agentd_client::{Update, text};
use agentd_proto::v1::attach_event::Kind;
use agentd_proto::v1::{Closed, Entry, Prompt, Reply, Snapshot, TurnEnd, entry};

use super::blocks::Block;
use super::keys;
use super::menu::Menu;
use super::scrollback::Scrollback;
use super::state::{Activity, Connection, State};
use super::update::{Effect, prepare_exit};
use crate::terminal::Size;
use crate::text::Row;

/// Bounds the text that is wrapped for each frame while reasoning streams.
const MAX_REASONING_TAIL_BYTES: usize = 4096;

pub fn handle_daemon_update(state: &mut State, update: Update, now: Instant) -> Option<Effect> {
    let Update::Event(event) = update else {
        state.connection = Connection::Lost;
        return None;
    };
    match event {
        Kind::Snapshot(snapshot) => state.load_snapshot(snapshot),
        Kind::Entries(page) => apply_entries(state, page.entries),
        Kind::CaughtUp(partial_reply) => {
            state.away_since_ms = None;
            // A replayed menu is stale, unless it belongs to a question that may still be pending.
            state.menu.take_if(|menu| !menu.choices[0].command.starts_with("/answer "));
            state.scrollback.replace_reply(&partial_reply);
            if let Some(jobs) = text::format_paused_jobs(&std::mem::take(&mut state.paused_jobs)) {
                state.scrollback.add(Block::Notice(&jobs));
            }
        }
        Kind::Text(delta) => {
            state.activity = Activity::Working;
            state.scrollback.extend_reply(&delta);
        }
        Kind::Reasoning(delta) => extend_reasoning(state, &delta),
        Kind::Output(end) => state.output = end,
        Kind::ToolStart(call) => {
            state.calls.retain(|other| other.id != call.id);
            state.calls.insert(0, call);
        }
        Kind::Retry(retry) => {
            state.scrollback.discard_reply();
            state.scrollback.add(Block::Warning(&format!("{}; trying again", retry.reason)));
            state.activity = Activity::Retrying { at: now + Duration::from_millis(retry.wait_ms) };
        }
        Kind::Session(session) => {
            // An event with the old name can arrive after the send response, so only a changed name clears `new_name`.
            if session.name != state.session.name {
                state.pending_requests.new_name = None;
            }
            state.session = session;
        }
        Kind::Closed(reason) if reason == Closed::Shutdown as i32 => state.connection = Connection::ShutDown,
        Kind::Closed(reason) => {
            state.connection = Connection::Closed;
            return Some(if reason == Closed::Removed as i32 {
                prepare_exit(state, "This session was removed.", false)
            } else {
                prepare_exit(state, "This session was stopped. To resume it:", true)
            });
        }
    }
    None
}

/// Renders `entries` as rows without folding.
pub fn render_unfolded_entries(entries: Vec<Entry>, size: Size) -> Vec<Row> {
    let mut state = State::new(Snapshot::default(), size, None);
    state.scrollback = Scrollback::new(size.text_width(), false);
    apply_entries(&mut state, entries);
    state.scrollback.take_finished_rows()
}

fn extend_reasoning(state: &mut State, delta: &str) {
    let mut tail = match std::mem::replace(&mut state.activity, Activity::Working) {
        Activity::Thinking(tail) => tail + delta,
        Activity::Working | Activity::Retrying { .. } => delta.into(),
    };
    if tail.len() > MAX_REASONING_TAIL_BYTES {
        // Each truncation moves the line breaks, so half of the limit is dropped at once.
        tail.drain(..tail.ceil_char_boundary(tail.len() - MAX_REASONING_TAIL_BYTES / 2));
    }
    state.activity = Activity::Thinking(tail);
}

/// The pager shows all reasoning, before the text. The scrollback may already hold the streamed text, so there the
/// reasoning follows it, and only as the note on the reply's tool calls.
fn write_reply(scrollback: &mut Scrollback, reply: &Reply) {
    let has_reasoning = !reply.reasoning.trim().is_empty();
    if has_reasoning && !scrollback.should_fold {
        scrollback.add(Block::Reasoning(&reply.reasoning));
    }
    scrollback.replace_reply(&reply.text);
    scrollback.close_reply();
    if has_reasoning && scrollback.should_fold && !reply.calls.is_empty() {
        scrollback.add(Block::Reasoning(&reply.reasoning));
    }
}

fn apply_entries(state: &mut State, entries: Vec<Entry>) {
    for entry in entries {
        if let Some(kind) = entry.kind {
            apply_entry(state, entry.time_ms, kind);
        }
    }
}

fn apply_entry(state: &mut State, time_ms: i64, entry: entry::Kind) {
    let is_shown = !matches!(entry, entry::Kind::TurnEnd(_) | entry::Kind::Queued(_));
    if state.away_since_ms.take_if(|since| is_shown && time_ms > *since).is_some() {
        state.scrollback.add(Block::Quiet("── while you were away ──"));
    }
    match entry {
        entry::Kind::Queued(prompt) => _ = state.queue.insert(prompt.id, prompt),
        entry::Kind::Prompt(prompt) => handle_prompt_start(state, &prompt),
        entry::Kind::Reply(reply) => {
            state.output.clear();
            write_reply(&mut state.scrollback, &reply);
            state.context_tokens = reply.usage.map_or(state.context_tokens, |usage| usage.input + usage.output);
            state.calls = reply.calls;
            state.activity = Activity::Working;
            state.call_started_ms = time_ms;
        }
        entry::Kind::ToolResult(result) => {
            let call =
                state.calls.iter().position(|call| call.id == result.call_id).map(|index| state.calls.remove(index));
            // An interrupted call has no details and no entry stores its output, so the streamed output is kept.
            if !result.details_json.is_empty() {
                state.output.clear();
            }
            let duration_ms = time_ms - std::mem::replace(&mut state.call_started_ms, time_ms);
            state.scrollback.add(Block::Tool { call: call.as_ref(), result: &result, duration_ms });
        }
        entry::Kind::Notice(notice) if notice.warning => state.scrollback.add(Block::Warning(&notice.text)),
        entry::Kind::Notice(notice) if notice.progress => state.scrollback.add(Block::Quiet(&notice.text)),
        entry::Kind::Notice(notice) => {
            state.scrollback.add(Block::Notice(&notice.text));
            if !notice.choices.is_empty() {
                state.menu = Some(Menu::new(notice.choices));
            }
        }
        entry::Kind::TurnEnd(turn_end) => handle_turn_end(state, &turn_end),
        entry::Kind::Approval(request) => state.scrollback.add(Block::Request(&text::format_approval(&request))),
        entry::Kind::Reset(_) => {
            state.context_tokens = 0;
            state.scrollback.add(Block::Quiet("new conversation"));
        }
        entry::Kind::Rewind(rewind) => {
            state.context_tokens = 0;
            let target = text::format_rewind_target(&rewind);
            state.scrollback.add(Block::Quiet(&format!("rewound the conversation {target}")));
        }
        entry::Kind::Compaction(compaction) => {
            state.context_tokens = 0;
            state.scrollback.add(Block::Quiet(&format!("compacted {} tokens of context", compaction.tokens_before)));
        }
    }
}

fn handle_prompt_start(state: &mut State, prompt: &Prompt) {
    state.menu = None;
    state.queue.remove(&prompt.id);
    if prompt.origin == "person" {
        state.editor.add_to_history(&prompt.text);
    }
    if prompt.text.split_whitespace().next() == Some("/help") {
        state.help_prompt_id = Some(prompt.id);
    }
    if state.scrollback.has_reply() || !state.output.is_empty() {
        state.concurrent_prompt_ids.push(prompt.id);
    }
    state.scrollback.add(Block::Prompt(prompt));
}

fn handle_turn_end(state: &mut State, turn_end: &TurnEnd) {
    let has_ended = |id: &u64| turn_end.prompts.contains(id);
    let was_concurrent = state.concurrent_prompt_ids.extract_if(.., |id| has_ended(id)).count() > 0;
    let was_queued = state.queue.extract_if(.., |id, _| has_ended(id)).count() > 0;
    state.pending_requests.last_ended_prompt_id =
        turn_end.prompts.iter().copied().fold(state.pending_requests.last_ended_prompt_id, u64::max);
    if state.help_prompt_id.take_if(|id| has_ended(id)).is_some() {
        state.scrollback.add(Block::Notice(keys::HELP));
    }
    let mut command_output = String::new();
    if !was_concurrent && !was_queued {
        command_output = std::mem::take(&mut state.output);
        // The elapsed time restarts for the next queued prompt.
        if !state.queue.is_empty() {
            state.running_since = None;
        }
    }
    if turn_end.outcome == "interrupted" && !command_output.trim().is_empty() {
        state.scrollback.add(Block::LastLines(&command_output));
    }
    if turn_end.outcome == "completed" {
        return;
    }
    if !was_concurrent && !was_queued {
        // Retained text has already arrived as an entry, so any reply that is still open was discarded.
        state.scrollback.discard_reply();
        state.activity = Activity::Working;
    }
    match (turn_end.outcome.as_str(), turn_end.error.as_deref()) {
        ("failed", error) => state.scrollback.add(Block::Error(error.unwrap_or("the turn failed"))),
        (outcome, Some(reason)) if reason != outcome => {
            state.scrollback.add(Block::Quiet(&format!("{outcome}: {reason}")));
        }
        (outcome, _) => state.scrollback.add(Block::Quiet(outcome)),
    }
}
