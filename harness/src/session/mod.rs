//! A session: one actor that accepts prompts and runs one turn at a time.

mod actor;
pub(crate) mod adaptations;
mod builder;
mod commands;
mod compaction;
pub(crate) mod gates;
mod preview;
mod rejected_messages;
mod repair;
pub(crate) mod request;
mod rewind;
pub(crate) mod send;
mod text_call;
mod tool_registry;
mod turn;
pub(crate) mod window;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::{Mutex, RwLock};
use tokio::sync::{broadcast, mpsc, oneshot};

use actor::Request;
pub use builder::Builder;
pub use commands::ConversationCommands;
pub use preview::ContextItem;
pub use rewind::Rewind;
pub use tool_registry::ToolInfo;
pub(crate) use tool_registry::ToolRegistry;
pub(crate) use turn::Turn;

use crate::journal::Journal;
use crate::model::{ModelInfo, ModelSource, Secrets};
use crate::transcript::{PrunedCopy, TranscriptError};
use crate::{
    Answer, Approval, Command, EntryKind, Event, Extension, Outcome, Prompt, PromptId, PromptOrigin, Section,
    SessionStats, SessionSubscription, TurnEndReason, Usage, Workspace,
};

/// The maximum size of a prompt.
pub const MAX_PROMPT_BYTES: usize = 8 << 20;
/// The maximum number of queued prompts in one session.
pub const MAX_QUEUED_PROMPTS: usize = 10_000;

/// A handle on a running session. The session stops when the last clone is dropped.
#[derive(Clone)]
pub struct Session {
    shared: Arc<SessionState>,
    mailbox: mpsc::Sender<Request>,
}

/// A handle for awaiting the turn of a prompt that is on disk.
pub struct PromptHandle {
    /// The prompt's id in the transcript.
    pub id: PromptId,
    /// Whether the prompt is an immediate command that is expected to finish quickly.
    pub immediate: bool,
    result: oneshot::Receiver<Result<TurnResult, SessionError>>,
}

/// The result of the turn that handled a prompt.
#[derive(Clone, Debug)]
pub struct TurnResult {
    /// How the turn ended.
    pub outcome: Outcome,
    /// The precise reason for `outcome`.
    pub reason: TurnEndReason,
    /// The error message, unless the turn completed.
    pub error: Option<String>,
    /// The replies of the model and of commands since the prompt started, in order.
    pub replies: Vec<String>,
    /// The total usage of the turn's model requests.
    pub usage: Usage,
}

/// The error of a session operation.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[expect(missing_docs, reason = "the error messages document the variants")]
pub enum SessionError {
    #[error("unknown command `/{name}`; {}`/help` lists the commands", nearest.as_ref().map(|suggestion| format!("did you mean `/{suggestion}`? ")).unwrap_or_default())]
    UnknownCommand { name: String, nearest: Option<String> },
    #[error("only a person can use `/{0}`")]
    UserOnlyCommand(String),
    #[error("no tool named `{name}`; the tools are: {known}")]
    UnknownTool { name: String, known: String },
    #[error("two tools are named `{0}`; rename one")]
    DuplicateTool(String),
    #[error("the prompt is empty; give some text or a slash command")]
    EmptyPrompt,
    #[error("the prompt is over the limit of {} MiB; put it in a file and ask the agent to read that", MAX_PROMPT_BYTES >> 20)]
    PromptTooLarge,
    #[error("{MAX_QUEUED_PROMPTS} prompts are already waiting; let the session work through them first")]
    QueueFull,
    #[error("the session is parked, and keeps the prompt until it can run: {0}")]
    Blocked(Arc<str>),
    #[error("no request `{0}` is waiting: it is unknown, was answered or has expired")]
    UnknownApproval(String),
    #[error("a turn is running; wait for its end or interrupt it, then rewind")]
    TurnRunning,
    #[error("another rewind of this session is in progress; try again when it has finished")]
    RewindInProgress,
    #[error("entry {0} is not a prompt that started a turn")]
    UnknownRewindPoint(u64),
    #[error("the prompt in entry {0} has already been rewound, so only its files can be restored")]
    AlreadyRewound(u64),
    #[error("the session has stopped")]
    Stopped,
    #[error(transparent)]
    Transcript(#[from] TranscriptError),
}

impl Session {
    /// Creates a builder. `models` is one model, or a source that selects a model for each turn.
    pub fn builder(models: impl ModelSource, workspace: Workspace) -> Builder {
        Builder::new(Box::new(models), workspace)
    }

    /// Submits a message or a command, and returns once it is on disk.
    pub async fn send(&self, mut prompt: Prompt) -> Result<PromptHandle, SessionError> {
        // A key pasted by mistake must not be stored.
        prompt.text = self.shared.secrets().redact(&prompt.text);
        let handle = self.call_actor(|reply| Request::Submit(prompt, reply)).await??;
        self.shared.journal.sync().await?;
        Ok(handle)
    }

    /// Waits until the extensions have started, so that their commands are known.
    pub async fn wait_until_started(&self) {
        // The session state owns the sender, so the channel cannot close.
        let _ = self.shared.has_started.subscribe().wait_for(|started| *started).await;
    }

    /// Checks that [`Self::send`] would accept this prompt.
    pub fn validate_prompt(&self, prompt: &Prompt) -> Result<(), SessionError> {
        self.shared.route_prompt(prompt).map(drop)
    }

    /// Interrupts the running turn, and returns whether there was one. Queued prompts still run.
    pub async fn interrupt(&self) -> Result<bool, SessionError> {
        self.call_actor(Request::Interrupt).await
    }

    /// Removes the queued prompts for which `matches` is true, and records `reason`.
    pub async fn withdraw(
        &self,
        matches: impl Fn(&Prompt) -> bool + Send + 'static,
        reason: &str,
    ) -> Result<(), SessionError> {
        self.call_actor(|reply| Request::Withdraw(Box::new(matches), reason.into(), reply)).await?
    }

    /// Checks again whether the session can run, and then blocks it or starts the next queued prompt.
    pub async fn recheck_queue(&self) -> Result<(), SessionError> {
        self.call_actor(Request::RecheckQueue).await
    }

    /// Waits until no turn is running and no queued prompt can start.
    pub async fn wait_until_idle(&self) -> Result<(), SessionError> {
        self.call_actor(Request::WaitUntilIdle).await
    }

    /// Ends the turn with `reason`, and stops the extensions. Queued prompts stay in the transcript.
    pub async fn stop(&self, reason: &str) {
        // The call fails only if the session has already stopped.
        let _ =
            self.call_actor(|reply| Request::Stop { reason: reason.into(), keep_pending_approval: false, reply }).await;
    }

    /// Like [`Self::stop`], but a turn that is waiting for approval resumes when the transcript is next loaded.
    pub async fn suspend(&self, reason: &str) {
        // The call fails only if the session has already stopped.
        let _ =
            self.call_actor(|reply| Request::Stop { reason: reason.into(), keep_pending_approval: true, reply }).await;
    }

    /// Returns the approval request that is waiting for an answer.
    pub fn get_pending_approval(&self) -> Option<Arc<Approval>> {
        self.shared.journal.lock().get_pending_approval()
    }

    /// Answers the pending approval request `id`, and returns the request once the answer is on disk.
    pub async fn answer_approval(&self, id: &str, answer: Answer) -> Result<Arc<Approval>, SessionError> {
        let approval = {
            let mut journal = self.shared.journal.lock();
            let approval = journal.get_pending_approval().filter(|approval| approval.id == id);
            let approval = approval.ok_or_else(|| SessionError::UnknownApproval(id.into()))?;
            journal.append(EntryKind::Answer { id: id.into(), answer })?;
            approval
        };
        self.shared.journal.sync().await?;
        Ok(approval)
    }

    /// Returns a receiver of every later event.
    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.shared.journal.lock().subscribe()
    }

    /// Returns the history, with a receiver of every later event.
    pub fn attach(&self) -> SessionSubscription {
        self.shared.journal.lock().attach()
    }

    /// Returns the status and counts.
    pub fn get_stats(&self) -> SessionStats {
        self.shared.journal.lock().get_stats()
    }

    /// Passes the result of [`Self::get_stats`] to `read`. No event is emitted until `read` returns, so it must be
    /// quick.
    pub fn with_stats<T>(&self, read: impl FnOnce(SessionStats) -> T) -> T {
        let journal = self.shared.journal.lock();
        read(journal.get_stats())
    }

    /// Whether an extension has a live resource, such as a process, that stopping the session would terminate.
    pub fn is_busy(&self) -> bool {
        self.shared.extensions.iter().any(|extension| extension.is_busy())
    }

    /// Whether another program has replaced, extended or truncated the transcript's file. The session then stops
    /// writing.
    pub fn is_transcript_modified(&self) -> bool {
        self.shared.journal.lock().transcript.is_modified_externally()
    }

    /// Copies the transcript's file without its unattended turns. It keeps the turns in the last `retained_bytes` and,
    /// after each user turn, up to 100 turns whose origin satisfies `is_user_requested`. The call blocks, but the
    /// session keeps running. Returns `None` if the copy would be no shorter.
    pub fn pruned_copy(
        &self,
        retained_bytes: u64,
        is_user_requested: impl Fn(&PromptOrigin) -> bool,
    ) -> Result<Option<PrunedCopy>, TranscriptError> {
        let SessionSubscription { history, queue, .. } = self.attach();
        // A queued prompt's entry must be retained, because it proves that the prompt was delivered.
        history.create_pruned_copy(
            retained_bytes,
            queue.iter().map(|(id, _)| id - 1).min().unwrap_or(u64::MAX),
            is_user_requested,
        )
    }

    /// Replaces the transcript with `copy` plus the entries appended since. It blocks until the result is on disk.
    pub fn replace_transcript(&self, copy: PrunedCopy) -> Result<(), TranscriptError> {
        self.shared.journal.lock().transcript.replace_with(copy)
    }

    /// Returns the commands that can be sent now.
    pub fn list_commands(&self) -> Vec<Command> {
        self.shared.list_commands().map(|(_, command)| command).collect()
    }

    /// Moves the session to another directory or environment.
    pub fn set_workspace(&self, workspace: Workspace) {
        *self.shared.workspace.write() = workspace;
    }

    async fn call_actor<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> Result<T, SessionError> {
        let (reply, answer) = oneshot::channel();
        self.mailbox.send(request(reply)).await.map_err(|_| SessionError::Stopped)?;
        answer.await.map_err(|_| SessionError::Stopped)
    }
}

impl TurnResult {
    fn new(reason: TurnEndReason, error: Option<String>, replies: Vec<String>, usage: Usage) -> Self {
        Self { outcome: reason.to_outcome(), reason, error, replies, usage }
    }
}

impl PromptHandle {
    /// Waits for the end of the prompt's turn. Fails if the session is blocked or stops first; the prompt then stays
    /// queued.
    pub async fn finished(self) -> Result<TurnResult, SessionError> {
        self.result.await.map_err(|_| SessionError::Stopped)?
    }
}

/// The state that the session's handles, its actor and its turns share.
pub(crate) struct SessionState {
    pub journal: Journal,
    pub extensions: Vec<Arc<dyn Extension>>,
    pub tool_registry: RwLock<Arc<ToolRegistry>>,
    has_started: tokio::sync::watch::Sender<bool>,
    /// Whether a rewind defers every prompt that would start a turn.
    is_queue_paused: AtomicBool,
    base_prompt: String,
    pub models: Arc<dyn ModelSource>,
    workspace: RwLock<Workspace>,
    /// Keyed by model id.
    pub observed_limits: Mutex<HashMap<String, adaptations::ObservedLimits>>,
    /// Identifies the session to providers' prompt caches.
    cache_key: Arc<str>,
    /// The span that was current when the session started. It is the parent of every turn's span.
    span: tracing::Span,
}

impl SessionState {
    pub fn workspace(&self) -> Workspace {
        self.workspace.read().clone()
    }

    pub fn tool_registry(&self) -> Arc<ToolRegistry> {
        self.tool_registry.read().clone()
    }

    pub fn secrets(&self) -> Secrets {
        self.models.get_secrets(&self.workspace())
    }

    /// Returns the model's context window, or the smaller one that was observed from its server.
    fn get_context_window(&self, model: &ModelInfo) -> u64 {
        let observed_window = self.observed_limits.lock().get(&model.id).and_then(|limits| limits.window);
        observed_window.unwrap_or(u64::MAX).min(model.context_window)
    }

    /// Builds the system prompt from the current workspace and extensions.
    pub fn build_system_sections(&self) -> Vec<Section> {
        let workspace = self.workspace();
        let base = Section {
            source: "base".into(),
            text: self.base_prompt.replace("{cwd}", &workspace.cwd.to_string_lossy()),
        };
        let extension_sections =
            self.extensions.iter().flat_map(|extension| extension.build_system_sections(&workspace));
        let secrets = self.secrets();
        [base]
            .into_iter()
            .chain(extension_sections.map(|section| Section { text: secrets.redact(&section.text), ..section }))
            .collect()
    }

    /// Lists each command with the extension that owns it. Of several commands with one name, only one is listed.
    pub fn list_commands(&self) -> impl Iterator<Item = (&dyn Extension, Command)> {
        let workspace = self.workspace();
        let mut names = HashSet::new();
        let declared = self.extensions.iter().flat_map(|extension| {
            extension.list_commands(&workspace).into_iter().map(move |command| (&**extension, command))
        });
        let mut commands: Vec<_> = declared.collect();
        commands.sort_by_key(|(_, command)| !command.replaces);
        commands.into_iter().filter(move |(_, command)| names.insert(command.name.to_lowercase()))
    }

    /// Validates `prompt`. For a command, returns the command and the extension that owns it.
    fn route_prompt(&self, prompt: &Prompt) -> Result<Option<(&dyn Extension, Command)>, SessionError> {
        if prompt.text.len() > MAX_PROMPT_BYTES {
            return Err(SessionError::PromptTooLarge);
        }
        if prompt.text.trim().is_empty() {
            return Err(SessionError::EmptyPrompt);
        }
        let Some((name, _)) = prompt.parse_command() else { return Ok(None) };
        let found = self.list_commands().find(|(_, command)| command.name.eq_ignore_ascii_case(name));
        if found.as_ref().is_some_and(|(_, command)| command.user_only) && prompt.origin.scope().is_some() {
            return Err(SessionError::UserOnlyCommand(name.into()));
        }
        found.map(Some).ok_or_else(|| {
            let known: Vec<_> = self.list_commands().map(|(_, command)| command.name).collect();
            let nearest = crate::find_closest_match(name, known.iter().map(String::as_str)).map(Into::into);
            SessionError::UnknownCommand { name: name.chars().take(64).collect(), nearest }
        })
    }
}
