//! Separates a leading `<think>…</think>` span from streamed text. Some servers leave the model's reasoning there.

use super::Reply;

const OPENING_TAG: &str = "<think>";
const CLOSING_TAG: &str = "</think>";

#[derive(Default)]
pub(super) struct ThinkTagParser {
    state: State,
    /// Input that may be the beginning of a tag.
    pending: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Start,
    Reasoning,
    /// Whitespace after the closing tag is dropped.
    AfterReasoning,
    Text,
}

impl ThinkTagParser {
    pub fn push(&mut self, delta: &str, reply: &mut Reply<'_>) {
        if self.state == State::Text {
            return reply.add_text(delta);
        }
        self.pending.push_str(delta);
        if self.state == State::Start {
            let trimmed = self.pending.trim_start();
            if let Some(rest) = trimmed.strip_prefix(OPENING_TAG) {
                self.pending = rest.into();
                self.state = State::Reasoning;
            } else if !OPENING_TAG.starts_with(trimmed) || self.pending.len() > 256 {
                self.state = State::Text;
            }
        }
        if self.state == State::Reasoning {
            if let Some((reasoning, rest)) = self.pending.split_once(CLOSING_TAG) {
                reply.add_reasoning(reasoning);
                self.pending = rest.into();
                self.state = State::AfterReasoning;
            } else {
                let tag_start =
                    self.pending.rfind('<').filter(|&index| CLOSING_TAG.starts_with(&self.pending[index..]));
                reply.add_reasoning(self.pending.drain(..tag_start.unwrap_or(self.pending.len())).as_str());
            }
        }
        if self.state == State::AfterReasoning {
            self.pending = self.pending.trim_start().into();
            if !self.pending.is_empty() {
                self.state = State::Text;
            }
        }
        if self.state == State::Text {
            reply.add_text(&std::mem::take(&mut self.pending));
        }
    }

    pub fn finish(self, reply: &mut Reply<'_>) {
        match self.state {
            State::Reasoning => reply.add_reasoning(&self.pending),
            State::Start | State::AfterReasoning | State::Text => reply.add_text(&self.pending),
        }
    }
}
