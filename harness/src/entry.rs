//! The entries of a transcript. Their serialized form is the stored format, so a rename needs `serde(rename)`.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::confine::{PermissionScope, Permissions};
use crate::file_view::FileRecords;
use crate::{Answer, Approval, ImageAttachment, Message, Part, ToolResult, TurnEndReason, Usage};

/// The sequence number of the entry that first recorded a prompt.
pub type PromptId = u64;

/// One line of a transcript.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The sequence number, from 1. Only [`EntryKind::Pruned`] skips numbers.
    pub seq: u64,
    /// The time at which the entry was written.
    #[serde(with = "crate::time")]
    pub time: Timestamp,
    /// The type of the entry, with its payload.
    #[serde(flatten)]
    pub kind: EntryKind,
}

/// The type and payload of an entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum EntryKind {
    /// The first line, with the format's version.
    Session { version: u32 },
    /// A prompt that was accepted into the queue.
    Queued(Prompt),
    /// A prompt that enters the conversation. `queued` is the id of its `Queued` entry, if it has one.
    User {
        text: String,
        origin: PromptOrigin,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        queued: Option<PromptId>,
    },
    /// An image for the model. It follows the prompt that refers to it.
    #[serde(rename = "picture")]
    Image(ImageAttachment),
    /// The start of a command, with its text as typed. The model does not see it.
    Command {
        text: String,
        origin: PromptOrigin,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        queued: Option<PromptId>,
    },
    /// A reply. `model` is `None` if the harness appended the reply, or if its stream was interrupted.
    Assistant {
        content: Vec<Part>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        model: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        usage: Option<Usage>,
    },
    /// A tool's result, with `details` for clients to display.
    ToolResult {
        #[serde(flatten)]
        result: ToolResult,
        #[serde(default, skip_serializing_if = "Value::is_null")]
        details: Value,
    },
    /// An approval request for the first tool call that has no result.
    Approval(Approval),
    /// The answer to the approval request `id`.
    Answer {
        id: String,
        #[serde(flatten)]
        answer: Answer,
    },
    /// The approved tool call has started.
    #[serde(rename = "proceeding")]
    ApprovedCallStarted,
    /// The system prompt. The first such entry after a checkpoint sets it. The changes of a later entry are appended to
    /// the conversation as messages.
    System { sections: Vec<Section> },
    /// Text for the model that the user is not shown. If `is_request` is true, it is the expansion of a command.
    Context {
        source: String,
        text: String,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_request: bool,
    },
    /// Instructions that survive compaction until `source` replaces them, or removes them with `None`.
    #[serde(rename = "standing")]
    PinnedInstructions { source: String, text: Option<String> },
    /// Text for the model that is inserted before the unanswered prompts. `pinned_instructions` replaces those of
    /// `source` without adding a message, and `details` records what was delivered.
    #[serde(rename = "briefing")]
    InjectedContext {
        source: String,
        text: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        #[serde(rename = "standing")]
        pinned_instructions: Option<String>,
        details: Value,
    },
    /// Text for the user that the model is not shown, with optional menu `choices`.
    Notice {
        level: Level,
        text: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        choices: Vec<Choice>,
    },
    /// An extension's state. It replaces the previous state of `source`; `null` clears it.
    State { source: String, value: Value },
    /// The end of the work on `prompts`. Read the reason with [`Entry::get_turn_end_reason`].
    TurnEnd {
        prompts: Vec<PromptId>,
        outcome: Outcome,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<TurnEndReason>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        error: Option<String>,
        usage: Usage,
    },
    /// Excludes the turn's prompt, replies and tool results from later requests.
    #[serde(rename = "forgotten")]
    TurnExcluded,
    /// The start of an empty conversation.
    Reset { checkpoint: Box<ConversationSnapshot> },
    /// The usage of a model request that added no message, such as a request for a summary.
    #[serde(rename = "spent")]
    AuxiliaryUsage { model: String, usage: Usage },
    /// The older messages were replaced by `summary`.
    Compaction { summary: String, tokens_before: u64, checkpoint: Box<ConversationSnapshot> },
    /// Returns the conversation to its state before the prompt in entry `to`, whose text begins with `excerpt`.
    Rewind {
        to: u64,
        excerpt: String,
        checkpoint: Box<ConversationSnapshot>,
        system: Option<Vec<Section>>,
        instructions: Vec<Section>,
    },
    /// Replaces the entries from sequence number `first` to this one, and holds the state that they produced.
    Pruned {
        first: u64,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_reset: bool,
        checkpoint: Box<ConversationSnapshot>,
        system: Option<Vec<Section>>,
        instructions: Vec<Section>,
    },
}

/// An input to a session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Prompt {
    /// A message or a command.
    pub text: String,
    /// The sender.
    pub origin: PromptOrigin,
    /// If true, the prompt waits for the running turn to end, instead of steering it.
    pub follow_up: bool,
}

/// The sender of a prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum PromptOrigin {
    /// The interactive user.
    #[serde(rename = "person")]
    User,
    /// A scheduled job.
    Job {
        /// The job's id.
        job: String,
        /// This run's id.
        run: String,
        /// The permissions that the user granted this job. They override those of its session.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        granted: Option<Permissions>,
        /// The permission scope of the agent that created the job, if an agent did.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        #[serde(rename = "bounds")]
        scope: Option<PermissionScope>,
    },
    /// A process that a session started.
    Agent {
        /// The id of the session that started the process.
        session: String,
        /// The id of the job that the session was running.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        job: Option<String>,
        /// The permission scope of the process.
        #[serde(default)]
        #[serde(rename = "bounds")]
        scope: PermissionScope,
    },
}

impl PromptOrigin {
    /// Returns the sender's permission scope. `None` for the user, and for a job that the user created.
    pub fn scope(&self) -> Option<&PermissionScope> {
        match self {
            Self::User => None,
            Self::Job { scope, .. } => scope.as_ref(),
            Self::Agent { scope, .. } => Some(scope),
        }
    }

    /// Returns the id of the job that caused the prompt, directly or through an agent. Such a prompt is unattended.
    pub fn job_id(&self) -> Option<&str> {
        match self {
            Self::User => None,
            Self::Job { job, .. } => Some(job),
            Self::Agent { job, .. } => job.as_deref(),
        }
    }
}

/// How the work on a prompt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    /// The turn succeeded.
    Completed,
    /// An error ended the turn.
    Failed,
    /// The user, a shutdown or a crash ended the turn.
    Interrupted,
    /// The prompt was removed from the queue before its turn began.
    Withdrawn,
}

/// The severity of a notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Level {
    /// A reply to a prompt.
    Info,
    /// A status or progress report.
    Progress,
    /// A problem that did not end the turn.
    Warning,
}

/// An item of a menu.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// The text that the user sees.
    pub label: String,
    /// The command that the item sends.
    pub command: String,
    /// If true, the client lets the user complete `command` instead of sending it.
    #[serde(default)]
    pub draft: bool,
}

/// A part of the system prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section {
    /// The origin of the section: a file's path or an extension's name.
    pub source: String,
    /// The text that the model receives.
    pub text: String,
}

/// The state that all earlier entries produced, so that loading can start at the entry that holds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ConversationSnapshot {
    pub(crate) messages: Vec<Arc<Message>>,
    pub(crate) message_count: u64,
    pub(crate) queue: Vec<(PromptId, Prompt)>,
    /// The prompts that have started and not ended.
    #[serde(rename = "open")]
    pub(crate) active_prompts: Vec<(PromptId, PromptOrigin)>,
    pub(crate) states: BTreeMap<String, Value>,
    /// Keyed by source.
    #[serde(rename = "standing")]
    pub(crate) pinned_instructions: BTreeMap<String, String>,
    pub(crate) latest_request: Option<String>,
    /// The prompt that set `latest_request`. While that prompt is active, a further prompt steers the turn.
    #[serde(rename = "requestedBy")]
    pub(crate) request_prompt_id: PromptId,
    #[serde(rename = "personSpokeAt")]
    pub(crate) last_user_message_seq: u64,
    #[serde(rename = "responses")]
    pub(crate) response_count: u64,
    /// The number of trailing messages that came from unattended turns, with no model reply after them.
    #[serde(rename = "unread")]
    pub(crate) unread_count: usize,
    /// What the model has seen of the files that it read or wrote.
    #[serde(skip_serializing_if = "FileRecords::is_empty")]
    pub(crate) file_records: FileRecords,
}

impl Prompt {
    /// Creates a prompt from the user. It steers a running turn.
    pub fn person(text: impl Into<String>) -> Self {
        Self { text: text.into(), origin: PromptOrigin::User, follow_up: false }
    }

    /// Returns the name and arguments of the command that the text invokes. Text that starts with a path, such as
    /// `/usr/bin/env is missing`, is not a command.
    pub fn parse_command(&self) -> Option<(&str, &str)> {
        let text = self.text.trim();
        if let Some(line) = text.strip_prefix('!') {
            return Some(("!", line));
        }
        let rest = text.strip_prefix('/')?;
        let (name, arguments) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        if name.contains(['/', '*']) { None } else { Some((name, arguments.trim())) }
    }

    pub(crate) fn is_steering(&self) -> bool {
        !self.follow_up && self.origin.job_id().is_none() && self.parse_command().is_none()
    }

    /// Returns the entry that starts work on this prompt.
    pub(crate) fn to_start_entry(&self, queued: Option<PromptId>) -> EntryKind {
        let text = self.text.clone();
        let origin = self.origin.clone();
        match self.parse_command() {
            Some(_) => EntryKind::Command { text, origin, queued },
            None => EntryKind::User { text, origin, queued },
        }
    }
}

impl Entry {
    /// Returns the id and sender of the prompt that this entry starts.
    pub fn get_started_prompt(&self) -> Option<(PromptId, &PromptOrigin)> {
        match &self.kind {
            EntryKind::User { origin, queued, .. } | EntryKind::Command { origin, queued, .. } => {
                Some((queued.unwrap_or(self.seq), origin))
            }
            _ => None,
        }
    }

    /// Whether this counts as a message: a prompt, a reply or a tool's result.
    pub fn is_message(&self) -> bool {
        self.get_started_prompt().is_some()
            || matches!(self.kind, EntryKind::Assistant { .. } | EntryKind::ToolResult { .. })
    }

    /// Returns the model id and usage of the request that this entry records.
    pub fn get_usage(&self) -> Option<(&str, Usage)> {
        match &self.kind {
            EntryKind::Assistant { model: Some(model), usage: Some(usage), .. }
            | EntryKind::AuxiliaryUsage { model, usage } => Some((model, *usage)),
            _ => None,
        }
    }

    /// Whether this entry, or one of the pruned entries that it replaces, starts an empty conversation.
    pub fn is_reset(&self) -> bool {
        matches!(self.kind, EntryKind::Reset { .. } | EntryKind::Pruned { has_reset: true, .. })
    }

    /// Returns the first sequence number that this entry covers.
    pub(crate) fn first_seq(&self) -> u64 {
        if let EntryKind::Pruned { first, .. } = self.kind { first } else { self.seq }
    }

    pub(crate) fn is_checkpoint(&self) -> bool {
        matches!(
            self.kind,
            EntryKind::Reset { .. }
                | EntryKind::Compaction { .. }
                | EntryKind::Pruned { .. }
                | EntryKind::Rewind { .. }
        )
    }
}
