//! The trait through which every feature extends a session.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::confine::Sandbox;
use crate::session::ToolRegistry;
use crate::{
    ApprovalRequirement, BoxError, Context, Event, Prompt, Rewind, Section, SessionError, Tool, ToolCall, ToolOutput,
    TurnEnd, Usage, Workspace,
};

/// A feature of a session. Every method except `name` has a default that does nothing.
///
/// The methods form six groups:
///
/// - **Registration** declares the extension's name, tools, commands and system prompt sections.
/// - **Session lifecycle** hooks run when the session starts, reloads, resets, rewinds or stops.
/// - **Turn** hooks admit a prompt, handle it, and see how its turn ends.
/// - **Model request** hooks prepare each step, and see its usage and reply.
/// - **Tool call** hooks authorize and sandbox a call, and see its output.
/// - **Observation** hooks see events and request bodies, and change nothing.
///
/// ```
/// use agentd_harness::{BoxError, Context, Extension, ToolCall, Verdict, async_trait};
///
/// struct NoSecrets;
///
/// #[async_trait]
/// impl Extension for NoSecrets {
///     fn name(&self) -> &str {
///         "no-secrets"
///     }
///
///     async fn gate(&self, _: &Context, call: &ToolCall) -> Result<Verdict, BoxError> {
///         Ok(match call.arguments["path"].as_str() {
///             Some(path) if path.ends_with(".env") => Verdict::Block("That file holds secrets.".into()),
///             _ => Verdict::Allow,
///         })
///     }
/// }
/// ```
#[async_trait]
#[expect(unused_variables, reason = "the names document the defaults")]
pub trait Extension: Send + Sync + 'static {
    // Registration

    /// Returns the name that identifies the extension in messages and keys its saved state.
    fn name(&self) -> &str;

    /// Returns the extension's tools. It is called when the session starts, and by [`Context::refresh_tools`].
    fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        Vec::new()
    }

    /// Whether the extension may add tools later. If so, an unknown name among the active tools is not an error.
    fn adds_tools_later(&self) -> bool {
        false
    }

    /// Returns the extension's current commands. If two have the same name, the extension registered first wins.
    fn list_commands(&self, workspace: &Workspace) -> Vec<Command> {
        Vec::new()
    }

    /// Returns sections for the system prompt. It is called for a conversation's first request, and after a compaction.
    fn build_system_sections(&self, workspace: &Workspace) -> Vec<Section> {
        Vec::new()
    }

    // Session lifecycle

    /// Runs once, before the session accepts any prompt. An error is shown as a warning.
    async fn start(&self, cx: &Context) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs on `/reload`. An error is shown as a warning.
    async fn reload(&self, cx: &Context) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs before the conversation is reset. An error cancels the reset.
    async fn before_reset(&self, cx: &Context) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs before the conversation is rewound, to discard what the extension holds in memory about the rewound turns.
    /// An error is shown as a warning.
    async fn before_rewind(&self, cx: &Context, rewind: &Rewind) -> Result<(), BoxError> {
        Ok(())
    }

    /// Whether the saved state and pinned instructions of `source` keep their current values in a rewind. By default
    /// they return to their values before the prompt. It is called under the transcript's lock, for every source.
    fn keeps_state_on_rewind(&self, source: &str) -> bool {
        false
    }

    /// Whether the extension has a live resource, such as a process, that stopping the session would terminate.
    fn is_busy(&self) -> bool {
        false
    }

    /// Releases the extension's resources when the session stops.
    async fn stop(&self) {}

    // Turns

    /// Decides whether `prompt` may start a turn. The session waits for the result, so this hook must return quickly.
    fn admit_prompt(&self, prompt: &Prompt) -> Admission {
        Admission::Accept
    }

    /// Runs before any work on the prompt that starts a turn. An error rejects the prompt.
    async fn before_turn(&self, cx: &Context) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs the extension's command `name`. An error fails the turn.
    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        Ok(Flow::Done)
    }

    /// Runs when any extension's command has expanded into a request for the model. An error fails the turn.
    async fn after_expansion(&self, cx: &Context, name: &str, arguments: &str) -> Result<(), BoxError> {
        Ok(())
    }

    /// Receives a message before the model does, and may answer it instead. An error fails the turn.
    async fn on_message(&self, cx: &Context, text: &str) -> Result<Flow, BoxError> {
        Ok(Flow::AskModel)
    }

    /// Runs once for every turn, however it ends, before the ending is recorded. After a crash it runs when the session
    /// next starts. An error is shown, and does not change the ending. After an interrupt or a crash the session waits
    /// for this hook, so it must not call the session, and is cancelled after five seconds.
    async fn on_turn_end(&self, cx: &Context, end: TurnEnd<'_>) -> Result<(), BoxError> {
        Ok(())
    }

    // Model requests

    /// Runs before the active tools of a step are selected. An error ends the turn.
    async fn prepare_tools(&self, cx: &Context) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs before each step of a turn, to choose the tools or add context. An error ends the turn.
    async fn before_step(&self, cx: &Context, step: &mut Step) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs before every attempt at a model request, retries and summaries included. An error refuses it.
    async fn before_request(&self, cx: &Context) -> Result<(), BoxError> {
        Ok(())
    }

    /// Receives the usage of each billed request, successful or not. A count that the server did not report is an
    /// estimate.
    fn after_request(&self, cx: &Context, usage: Usage) {}

    /// Runs when the model has given a `reply` without tool calls. [`Flow::AskModel`] continues the turn with another
    /// request. An error fails the turn.
    async fn after_reply(&self, cx: &Context, reply: &str) -> Result<Flow, BoxError> {
        Ok(Flow::Done)
    }

    // Tool calls

    /// Decides whether a tool call may run. An error, a panic or a time-out refuses it.
    async fn gate(&self, cx: &Context, call: &ToolCall) -> Result<Verdict, BoxError> {
        Ok(Verdict::Allow)
    }

    /// Returns the time that the user has to answer an approval request; zero denies it immediately. The shortest
    /// timeout of all extensions applies, and the default is one hour.
    fn get_approval_timeout(&self, cx: &Context) -> Option<Duration> {
        None
    }

    /// Returns the sandbox for this turn's tool calls. The first extension, in registration order, that returns `Some`
    /// is used. On `Err` the tool call fails.
    fn sandbox(&self, cx: &Context) -> Result<Option<Sandbox>, BoxError> {
        Ok(None)
    }

    /// Runs after a call is authorized and just before it starts, with no timeout. It also runs before a `!` command,
    /// which has no `after_tool`. An error refuses the call.
    async fn before_tool(&self, cx: &Context, call: &ToolCall) -> Result<(), BoxError> {
        Ok(())
    }

    /// Receives, and may change, the output of a tool that ran. An error is shown as a warning.
    async fn after_tool(&self, cx: &Context, call: &ToolCall, output: &mut ToolOutput) -> Result<(), BoxError> {
        Ok(())
    }

    // Observation

    /// Receives every event, in order, under the transcript's lock. It must return quickly and must not call the
    /// session.
    fn observe_event(&self, event: &Event) {}

    /// Receives the system prompt and the exact body of each request as it is sent.
    fn observe_request(&self, system: &str, body: &[u8]) {}
}

/// A slash command. The name `!` stands for lines that begin with it.
#[derive(Clone, Debug)]
pub struct Command {
    /// The name, without the slash.
    pub name: String,
    /// A one-line description.
    pub description: String,
    /// Whether the command bypasses the queue, even during a turn or while the session is blocked. Such a command can
    /// reach a model only through [`Context::create_auxiliary_context`].
    pub immediate: bool,
    /// Whether the command is immediate and may run for a long time. An interrupt ends it if no turn is running.
    pub background: bool,
    /// Whether the command is rejected when a model sent it, through a process or a job.
    pub user_only: bool,
    /// Whether the command overrides any other with the same name.
    pub replaces: bool,
    /// Whether the command is listed for the user. One that an extension sends to itself is not.
    pub listed: bool,
}

impl Command {
    /// Creates a command that waits in the queue like any prompt.
    pub fn new(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            description: description.into(),
            immediate: false,
            background: false,
            user_only: false,
            replaces: false,
            listed: true,
        }
    }

    /// Makes the command bypass the queue.
    pub fn immediate(self) -> Self {
        Self { immediate: true, ..self }
    }

    /// Makes the command bypass the queue and run concurrently with turns, for any length of time.
    pub fn background(self) -> Self {
        Self { background: true, ..self.immediate() }
    }

    /// Restricts the command to the user.
    pub fn user_only(self) -> Self {
        Self { user_only: true, ..self }
    }
}

/// What happens after a command or a message hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The prompt has been handled.
    Done,
    /// The model should answer.
    AskModel,
}

/// An extension's decision on whether a prompt may start a turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    /// The prompt may start.
    Accept,
    /// The prompt stays queued, and later prompts may overtake it. [`crate::Session::recheck_queue`] checks it again.
    Defer,
    /// The prompt is withdrawn, for this reason.
    Reject(String),
}

/// A gate's decision on a tool call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The call may run.
    Allow,
    /// The call may run outside its sandbox, because the user approved that earlier.
    AllowUnconfined,
    /// The call may run if the user approves it.
    Confirm(ApprovalRequirement),
    /// The call is refused, and the model receives this reason as its result.
    Block(String),
}

/// The model request that is about to be made.
pub struct Step {
    pub(crate) tool_registry: Arc<ToolRegistry>,
    pub(crate) system: Option<String>,
    pub(crate) active: Vec<usize>,
    pub(crate) instructions: Vec<String>,
    pub(crate) display: ReplyDisplay,
}

/// How a reply is shown to the session's subscribers.
#[derive(Default)]
pub(crate) struct ReplyDisplay {
    pub hides_reasoning: bool,
    /// Streaming stops at the first of these characters.
    pub markers: &'static [char],
    pub rewrite: Option<Box<TextRewrite>>,
}

type TextRewrite = dyn Fn(&str) -> String + Send + Sync;

impl Step {
    /// Passes each text part of the reply through `rewrite` before it is stored. The reply streams only up to the
    /// first of `markers`, so `rewrite` should leave the text before that unchanged.
    pub fn rewrite_reply(
        &mut self,
        markers: &'static [char],
        rewrite: impl Fn(&str) -> String + Send + Sync + 'static,
    ) {
        self.display.markers = markers;
        self.display.rewrite = Some(Box::new(rewrite));
    }

    /// Hides the reply's reasoning from subscribers. It is still sent back to a provider that requires it.
    pub fn hide_reasoning(&mut self) {
        self.display.hides_reasoning = true;
    }

    /// Returns the names of the tools that the model will be offered.
    pub fn active_tools(&self) -> impl Iterator<Item = &str> {
        self.active.iter().map(|&index| self.tool_registry.get_name(index))
    }

    /// Appends `text` to the system prompt, for this request only. This invalidates the provider's prompt cache.
    pub fn add_instructions(&mut self, text: impl Into<String>) {
        self.instructions.push(text.into());
    }

    /// Replaces the system prompt, for this request only. This invalidates the provider's prompt cache.
    pub fn set_system_prompt(&mut self, text: String) {
        self.system = Some(text);
    }

    /// Offers exactly these tools, for this request only. A name that no tool has is an error.
    pub fn set_active_tools(&mut self, names: &[impl AsRef<str>]) -> Result<(), SessionError> {
        self.active = self.tool_registry.select(names)?;
        Ok(())
    }
}
