//! The state that a transcript's entries produce: the context, the queue and extension state. This module does no I/O.

use std::sync::Arc;

use crate::file_view::FileView;
use crate::{
    Answer, Approval, ConversationSnapshot, Entry, EntryKind, Message, Part, PromptId, PromptOrigin, Section, ToolCall,
};

#[derive(Clone, Default)]
pub(crate) struct Conversation {
    pub state: ConversationSnapshot,
    pub system: Option<Arc<[Section]>>,
    /// The current sections, including the changes that were appended as messages.
    instructions: Vec<Section>,
    /// Calls that have no result yet.
    pub pending_calls: Vec<ToolCall>,
    /// The approval request of the first pending call, with its answer if it has one. The call has not started.
    pub approval: Option<(Arc<Approval>, Option<Answer>)>,
    /// Whether the first pending call was approved and has started.
    pub has_approved_call_started: bool,
    /// Messages that arrived between a call and its result, where no provider accepts them.
    deferred_messages: Vec<Message>,
    /// The estimated size of `state.messages`.
    pub estimated_tokens: u64,
    /// The provider's input token count for the last request, and the estimate for that request's messages.
    pub last_token_counts: Option<(u64, u64)>,
    /// The index of the latest turn's first message, and the previous `latest_request`. Compaction clears this field.
    turn_start: Option<(usize, Option<String>)>,
    /// The sequence number of the entry that set `turn_start`.
    last_user_seq: u64,
}

impl Conversation {
    pub fn from_entries(entries: &[Entry]) -> Self {
        let mut conversation = Self::default();
        for entry in entries {
            conversation.apply(entry);
        }
        conversation
    }

    pub fn apply(&mut self, entry: &Entry) {
        self.state.message_count += u64::from(entry.is_message());
        if let Some((id, origin)) = entry.get_started_prompt() {
            self.state.queue.retain(|(queued, _)| *queued != id);
            self.state.active_prompts.push((id, origin.clone()));
        }
        match &entry.kind {
            EntryKind::Session { .. }
            | EntryKind::Notice { .. }
            | EntryKind::Command { .. }
            | EntryKind::AuxiliaryUsage { .. } => {}
            EntryKind::Queued(prompt) => self.state.queue.push((entry.seq, prompt.clone())),
            EntryKind::User { text, origin, queued } => {
                if *origin == PromptOrigin::User {
                    self.state.last_user_message_seq = queued.unwrap_or(entry.seq);
                }
                self.turn_start = Some((self.state.messages.len(), self.state.latest_request.clone()));
                self.last_user_seq = entry.seq;
                // Steering adds to the turn's request, and does not replace it.
                let is_steering = self.track_request_prompt();
                self.state.latest_request = Some(match self.state.latest_request.take() {
                    Some(request) if is_steering => request + "\n\n" + text,
                    _ => text.clone(),
                });
                self.append_or_defer_message(Message::User { text: text.clone() });
            }
            EntryKind::Image(attachment) => self.append_or_defer_message(Message::Image(attachment.clone())),
            EntryKind::Assistant { content, model, usage } => {
                let request_estimate = self.estimated_tokens;
                self.state.response_count += u64::from(model.is_some());
                self.append_or_defer_message(Message::Assistant { content: content.clone(), model: model.clone() });
                self.pending_calls.extend(Part::iter_tool_calls(content).cloned());
                if let Some(input_tokens) = usage.and_then(|usage| usage.get_reported_input()) {
                    self.last_token_counts = Some((input_tokens, request_estimate));
                }
            }
            EntryKind::Approval(approval) => self.approval = Some((Arc::new(approval.clone()), None)),
            EntryKind::Answer { answer, .. } => {
                if let Some((_, stored_answer)) = &mut self.approval {
                    *stored_answer = Some(answer.clone());
                }
            }
            EntryKind::ApprovedCallStarted => {
                self.approval = None;
                self.has_approved_call_started = true;
            }
            EntryKind::ToolResult { result, details } => {
                if let Some(view) = FileView::from_details(details) {
                    self.state.file_records.add_view(view, self.state.response_count);
                }
                self.approval = None;
                self.has_approved_call_started = false;
                if let Some(index) = self.pending_calls.iter().position(|call| call.id == result.call_id) {
                    self.pending_calls.remove(index);
                    self.push_message(Message::ToolResult(result.clone()));
                }
                for message in std::mem::take(&mut self.deferred_messages) {
                    self.append_or_defer_message(message);
                }
            }
            EntryKind::System { sections } => self.apply_sections(sections),
            EntryKind::Context { text, is_request: true, .. } => {
                self.track_request_prompt();
                self.state.latest_request = Some(text.clone());
                self.append_or_defer_message(Message::User { text: text.clone() });
            }
            EntryKind::Context { text, .. } => self.append_or_defer_message(Message::User { text: text.clone() }),
            EntryKind::PinnedInstructions { source, text: Some(text) } => {
                self.state.pinned_instructions.insert(source.clone(), text.clone());
                self.append_or_defer_message(Message::User { text: text.clone() });
            }
            EntryKind::InjectedContext { source, text, pinned_instructions: instructions, .. } => {
                self.state.pinned_instructions.extend(instructions.clone().map(|text| (source.clone(), text)));
                self.state.pinned_instructions.retain(|_, text| !text.is_empty());
                self.inject_context(text);
            }
            EntryKind::PinnedInstructions { source, text: None } => drop(self.state.pinned_instructions.remove(source)),
            EntryKind::State { source, value } if value.is_null() => drop(self.state.states.remove(source)),
            EntryKind::State { source, value } => drop(self.state.states.insert(source.clone(), value.clone())),
            EntryKind::TurnEnd { prompts, .. } => {
                self.state.queue.retain(|(id, _)| !prompts.contains(id));
                self.state.active_prompts.retain(|(id, _)| !prompts.contains(id));
                if self.state.active_prompts.is_empty() {
                    self.approval = None;
                }
            }
            EntryKind::TurnExcluded => self.exclude_turn(),
            EntryKind::Reset { checkpoint } | EntryKind::Compaction { checkpoint, .. } => {
                *self = Self::from_snapshot(checkpoint)
            }
            EntryKind::Pruned { checkpoint, system, instructions, .. }
            | EntryKind::Rewind { checkpoint, system, instructions, .. } => {
                let system = system.as_deref().map(Into::into);
                let instructions = instructions.clone();
                *self = Self { system, instructions, ..Self::from_snapshot(checkpoint) };
            }
        }
    }

    pub fn is_between_turns(&self) -> bool {
        self.state.active_prompts.is_empty() && self.pending_calls.is_empty()
    }

    /// Returns the entry that replaces those from sequence number `first` to the last applied. No turn may be active.
    pub fn to_pruned_entry(&self, first: u64, has_reset: bool) -> EntryKind {
        let system = self.system.as_deref().map(Into::into);
        let instructions = self.instructions.clone();
        EntryKind::Pruned { first, has_reset, checkpoint: Box::new(self.state.clone()), system, instructions }
    }

    /// Returns `earlier` with the parts of this conversation that a rewind keeps: the message count, the unfinished
    /// prompts, and the state and pinned instructions of each source for which `is_kept` is true. Messages are only
    /// appended, so the provider's prompt cache and signed reasoning stay valid.
    pub fn build_rewound(
        &self,
        mut earlier: Self,
        is_kept: impl Fn(&str) -> bool,
        sections: &[Section],
        note: Option<String>,
    ) -> Self {
        let current = &self.state;
        let state = &mut earlier.state;
        state.message_count = current.message_count;
        state.queue.clone_from(&current.queue);
        state.active_prompts.clone_from(&current.active_prompts);
        let mut texts = Vec::new();
        state.states.retain(|source, _| !is_kept(source));
        for (source, value) in current.states.iter().filter(|(source, _)| is_kept(source)) {
            state.states.insert(source.clone(), value.clone());
        }
        let is_removed = |source: &String| is_kept(source) && !current.pinned_instructions.contains_key(source);
        for (source, _) in state.pinned_instructions.extract_if(.., |source, _| is_removed(source)) {
            texts.push(format!("The instructions from {source} no longer apply."));
        }
        for (source, text) in current.pinned_instructions.iter().filter(|(source, _)| is_kept(source)) {
            if state.pinned_instructions.insert(source.clone(), text.clone()).as_ref() != Some(text) {
                texts.push(text.clone());
            }
        }
        if earlier.system.is_some() {
            earlier.apply_sections(sections);
        }
        for text in texts.into_iter().chain(note) {
            earlier.push_message(Message::User { text });
        }
        earlier
    }

    /// Returns the entry that makes this conversation the current one.
    pub fn into_rewind_entry(self, to: u64, excerpt: String) -> EntryKind {
        let system = self.system.as_deref().map(Into::into);
        EntryKind::Rewind { to, excerpt, checkpoint: Box::new(self.state), system, instructions: self.instructions }
    }

    /// Returns a description of each difference between the current sections and `sections`, for the model.
    pub fn diff_sections(&self, sections: &[Section]) -> Vec<Section> {
        let create_change = |section: &Section, text| Section { source: section.source.clone(), text };
        let new = sections.iter().filter(|section| self.system.is_some() && !self.instructions.contains(section));
        let removed =
            self.instructions.iter().filter(|old| sections.iter().all(|section| section.source != old.source));
        let new = new.map(|section| create_change(section, format!("They now are:\n{}", section.text)));
        new.chain(removed.map(|section| create_change(section, "They no longer apply.".into()))).collect()
    }

    /// Returns the state of an empty conversation in the same session. Only the message count and the unfinished
    /// prompts remain.
    pub fn to_reset_snapshot(&self) -> ConversationSnapshot {
        ConversationSnapshot {
            message_count: self.state.message_count,
            queue: self.state.queue.clone(),
            active_prompts: self.state.active_prompts.clone(),
            ..ConversationSnapshot::default()
        }
    }

    /// Returns the messages that [`EntryKind::TurnExcluded`] would remove, if their prompt is entry `first_seq` or
    /// later.
    pub fn find_messages_since(&self, first_seq: u64) -> Option<&[Arc<Message>]> {
        if self.last_user_seq < first_seq {
            return None;
        }
        let (start, _) = self.turn_start.as_ref()?;
        self.state.messages.get(*start..)
    }

    pub fn list_active_prompt_ids(&self) -> Vec<PromptId> {
        self.state.active_prompts.iter().map(|(id, _)| *id).collect()
    }

    fn from_snapshot(checkpoint: &ConversationSnapshot) -> Self {
        let estimated_tokens = checkpoint.messages.iter().map(|message| message.estimate_tokens()).sum();
        Self { state: checkpoint.clone(), estimated_tokens, ..Self::default() }
    }

    fn apply_sections(&mut self, sections: &[Section]) {
        for Section { source, text } in self.diff_sections(sections) {
            self.append_or_defer_message(Message::User {
                text: format!("The instructions from {source} have changed. {text}"),
            });
        }
        self.system.get_or_insert_with(|| sections.into());
        self.instructions = sections.into();
    }

    /// Updates `request_prompt_id`, and returns whether an earlier request is still active. An active command that
    /// sends no request does not count.
    fn track_request_prompt(&mut self) -> bool {
        let ConversationSnapshot { active_prompts, request_prompt_id, .. } = &mut self.state;
        let is_request_active = active_prompts.iter().any(|(id, _)| id == request_prompt_id);
        if !is_request_active && let Some((id, _)) = active_prompts.last() {
            *request_prompt_id = *id;
        }
        is_request_active
    }

    fn inject_context(&mut self, text: &str) {
        let messages = &self.state.messages;
        let unanswered_count = messages.iter().rev().take_while(|message| message.is_from_user()).count();
        let insert_index = messages.len() - unanswered_count;
        self.append_or_defer_message(Message::User { text: text.into() });
        if self.pending_calls.is_empty() {
            self.state.messages[insert_index..].rotate_right(1);
            self.state.unread_count = 0;
            if let Some((start, _)) = &mut self.turn_start
                && *start >= insert_index
            {
                *start += 1;
            }
        }
    }

    /// Removes the latest turn's messages. Context that extensions added stays, because they do not add it again.
    fn exclude_turn(&mut self) {
        let Some((start, earlier_request)) = self.turn_start.take() else { return };
        let turn = self.state.messages.split_off(start.min(self.state.messages.len()));
        self.estimated_tokens -= turn.iter().map(|message| message.estimate_tokens()).sum::<u64>();
        let replies = turn.iter().filter(|message| matches!(***message, Message::Assistant { model: Some(_), .. }));
        self.state.response_count = self.state.response_count.saturating_sub(replies.count() as u64);
        self.state.file_records.remove_records_after(self.state.response_count);
        let context_messages = turn.into_iter().skip(1).filter(|message| matches!(**message, Message::User { .. }));
        for message in context_messages {
            self.push_message(Arc::unwrap_or_clone(message));
        }
        self.state.latest_request = earlier_request;
        self.state.unread_count = 0;
    }

    fn append_or_defer_message(&mut self, message: Message) {
        if self.pending_calls.is_empty() { self.push_message(message) } else { self.deferred_messages.push(message) }
    }

    fn push_message(&mut self, message: Message) {
        let ConversationSnapshot { active_prompts, unread_count, .. } = &mut self.state;
        let is_unattended =
            !active_prompts.is_empty() && active_prompts.iter().all(|(_, origin)| origin.job_id().is_some());
        let is_read = matches!(message, Message::Assistant { model: Some(_), .. } | Message::ToolResult(_));
        *unread_count = if is_unattended && !is_read { *unread_count + 1 } else { 0 };
        self.estimated_tokens += message.estimate_tokens();
        self.state.messages.push(Arc::new(message));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Prompt, TurnEndReason, Usage};

    #[test]
    fn steering_adds_to_the_request_and_a_concurrent_command_does_not_make_a_prompt_steering() {
        let end = EntryKind::from_turn_end(vec![1], TurnEndReason::Completed, None, Usage::default());
        let [old, command, new, more] =
            ["old", "/slow", "new", "more"].map(|text| Prompt::person(text).to_start_entry(None));
        let create_entry = |(body, seq)| Entry { seq, time: Default::default(), kind: body };
        let entries = Vec::from_iter([old, end, command, new, more].into_iter().zip(1..).map(create_entry));
        assert_eq!(Conversation::from_entries(&entries).state.latest_request.unwrap(), "new\n\nmore");
    }
}
