//! The turn loop: sends a model request, runs the tool calls, admits steering prompts, and repeats until none remain.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::Instrument;

use super::request::Completion;
use super::{SessionState, actor, compaction, gates, request, text_call};
use crate::model::Model;
use crate::{
    BoxError, Context, EntryKind, Event, Flow, Part, Prompt, PromptId, PromptOrigin, Step, ToolCall, ToolOutput,
    ToolResult, TurnEnd, TurnEndReason, TurnError, TypedError, Usage, truncate_middle,
};

pub(crate) struct Turn {
    pub shared: Arc<SessionState>,
    pub model: Option<Arc<dyn Model>>,
    pub start_seq: u64,
    /// For an auxiliary turn, the turn that its usage is added to.
    pub parent: Option<Arc<Turn>>,
    pub is_background: bool,
    /// Whether the turn is waiting for the user.
    pub is_waiting: watch::Sender<bool>,
    pub failure: watch::Sender<Option<TurnError>>,
    /// The record outlives the turn's task, so that an interrupted turn still has its replies and usage.
    pub record: Mutex<TurnRecord>,
}

#[derive(Clone)]
pub(crate) struct TurnRecord {
    /// Each prompt's id, with the number of replies that preceded the prompt.
    pub prompts: Vec<(PromptId, usize)>,
    pub origins: Vec<PromptOrigin>,
    pub replies: Vec<String>,
    pub usage: Usage,
    /// The reason with which an extension refused a request. It applies even if a caller rewords the error.
    pub refusal_reason: Option<TurnEndReason>,
    /// The number of extensions whose `on_turn_end` has been called.
    notified_extension_count: usize,
}

impl Turn {
    /// `prompts` is not empty.
    pub fn new(
        shared: Arc<SessionState>,
        prompts: Vec<(PromptId, PromptOrigin)>,
        start_seq: u64,
        model: Option<Arc<dyn Model>>,
    ) -> Arc<Self> {
        let (prompts, origins) = prompts.into_iter().map(|(id, origin)| ((id, 0), origin)).unzip();
        let record = Mutex::new(TurnRecord {
            prompts,
            origins,
            replies: Vec::new(),
            usage: Usage::default(),
            refusal_reason: None,
            notified_extension_count: 0,
        });
        Arc::new(Self {
            shared,
            model,
            start_seq,
            parent: None,
            is_background: false,
            is_waiting: Default::default(),
            failure: Default::default(),
            record,
        })
    }

    pub fn new_auxiliary(
        parent: &Arc<Self>,
        prompts: Vec<(PromptId, PromptOrigin)>,
        model: Arc<dyn Model>,
        is_background: bool,
    ) -> Arc<Self> {
        let mut turn = Self::new(parent.shared.clone(), prompts, parent.start_seq, Some(model));
        if let Some(turn) = Arc::get_mut(&mut turn) {
            turn.parent = Some(parent.clone());
            turn.is_background = is_background;
        }
        turn
    }

    pub fn create_context(self: &Arc<Self>, source: &str) -> Context {
        Context { turn: self.clone(), source: source.into(), unconfined: false }
    }

    /// If `prompt` is `None`, resumes the turn that was waiting for approval when the session last ran.
    pub async fn run(self: Arc<Self>, prompt: Option<Prompt>) -> Result<(), BoxError> {
        let mut failure = self.failure.subscribe();
        let wait_for_failure = async { failure.wait_for(Option::is_some).await.ok()?.clone() };
        let result = tokio::select! {
            result = self.process_prompt(prompt) => result,
            Some(error) = wait_for_failure => Err(error.into()),
        };
        let end = match &result {
            Ok(reply) => TurnEnd { reason: TurnEndReason::Completed, reply: reply.as_deref() },
            Err(error) => TurnEnd { reason: self.classify_error(error), reply: None },
        };
        self.notify_end(end).await;
        result.map(drop)
    }

    /// Records the reason of an extension's refusal, in the parent turn too.
    pub fn record_refusal(&self, error: &BoxError) {
        let reason = error.downcast_ref::<TurnError>().map(|error| error.reason);
        self.record.lock().refusal_reason = reason;
        if !self.is_background
            && let Some(parent) = &self.parent
        {
            parent.record_refusal(error);
        }
    }

    pub fn classify_error(&self, error: &BoxError) -> TurnEndReason {
        match TurnEndReason::from_error(error) {
            TurnEndReason::Failed => self.record.lock().refusal_reason.unwrap_or(TurnEndReason::Failed),
            reason => reason,
        }
    }

    /// Calls `on_turn_end` on the extensions that have not had the call yet.
    pub async fn notify_end(self: &Arc<Self>, end: TurnEnd<'_>) {
        // An interrupted reply must precede whatever a hook appends. After a failure, the actor closes the step again.
        let close_result = actor::close_step(&mut self.shared.journal.lock());
        if let Err(error) = close_result {
            tracing::warn!(%error, "cannot record the interrupted step");
        }
        let first_index = self.record.lock().notified_extension_count;
        for extension in &self.shared.extensions[first_index..] {
            self.record.lock().notified_extension_count += 1;
            let cx = self.create_context(extension.name());
            if let Err(error) = extension.on_turn_end(&cx, end).await.or_else(|error| cx.warn(error.to_string())) {
                tracing::warn!(extension = extension.name(), %error, "cannot record the failure of a hook");
            }
        }
    }

    /// Returns the span that the turn's log events belong to.
    pub fn create_span(&self) -> tracing::Span {
        let record = self.record.lock();
        let run_id = match record.origins.first() {
            Some(PromptOrigin::Job { run, .. }) => Some(tracing::field::display(run)),
            _ => None,
        };
        tracing::info_span!(parent: &self.shared.span, "turn", prompt_id = record.prompts[0].0, run_id)
    }

    /// Returns the model's last reply, or `None` if an extension handled the prompt.
    async fn process_prompt(self: &Arc<Self>, prompt: Option<Prompt>) -> Result<Option<String>, BoxError> {
        for extension in &self.shared.extensions {
            extension.before_turn(&self.create_context(extension.name())).await?;
        }
        match prompt {
            Some(prompt) if self.dispatch_prompt(&prompt).await? == Flow::Done => {
                if prompt.origin.job_id().is_some() {
                    compaction::drop_unread_messages(self)?;
                }
                return Ok(None);
            }
            Some(_) => {}
            None => {
                let step = self.prepare_step().await?;
                let calls = self.shared.journal.lock().conversation.pending_calls.clone();
                for call in &calls {
                    self.call_tool(&step, call).await?;
                    // A gate may now refuse the call, and so end the wait.
                    self.shared.journal.lock().emit(Event::Status(crate::Status::Running));
                }
                self.process_steering_prompts().await?;
            }
        }
        let model =
            self.model.clone().ok_or_else(|| TypedError::new("NoModel", self.shared.models.missing_model_message()))?;
        let mut has_reported_text_call = false;
        loop {
            let step = self.prepare_step().await?;
            let completion = self.run_step(&*model, &step).await?;
            let is_unfinished = Part::iter_tool_calls(&completion.content).next().is_some()
                || self.review_reply(&completion, &mut has_reported_text_call).await? == Flow::AskModel;
            let is_steered = self.process_steering_prompts().await?;
            if !is_unfinished && !is_steered {
                return Ok(Some(Part::concat_text(&completion.content)));
            }
        }
    }

    /// Runs an immediate command.
    pub async fn run_immediate_command(self: Arc<Self>, prompt: Prompt) -> Result<(), BoxError> {
        self.dispatch_prompt(&prompt).await.map(drop)
    }

    /// Passes a command to the extension that owns it, or offers a message to each extension in order.
    async fn dispatch_prompt(self: &Arc<Self>, prompt: &Prompt) -> Result<Flow, BoxError> {
        if let Some(((extension, command), (_, arguments))) =
            self.shared.route_prompt(prompt)?.zip(prompt.parse_command())
        {
            let flow = extension.run_command(&self.create_context(extension.name()), &command.name, arguments).await?;
            if flow == Flow::AskModel {
                for extension in &self.shared.extensions {
                    extension.after_expansion(&self.create_context(extension.name()), &command.name, arguments).await?;
                }
            }
            return Ok(flow);
        }
        for extension in &self.shared.extensions {
            if extension.on_message(&self.create_context(extension.name()), &prompt.text).await? == Flow::Done {
                return Ok(Flow::Done);
            }
        }
        Ok(Flow::AskModel)
    }

    /// Sends one request, and runs the tool calls in its reply.
    async fn run_step(self: &Arc<Self>, model: &dyn Model, step: &Step) -> Result<Completion, BoxError> {
        let completion = request::request_completion(self, model, step).await?;
        if Part::iter_tool_calls(&completion.content).next().is_some() {
            // A call must be on disk before it can have side effects.
            self.shared.journal.sync().await?;
        }
        for call in Part::iter_tool_calls(&completion.content) {
            self.call_tool(step, call).await?;
        }
        Ok(completion)
    }

    /// Decides whether a reply without tool calls ends the turn.
    async fn review_reply(
        self: &Arc<Self>,
        completion: &Completion,
        has_reported_text_call: &mut bool,
    ) -> Result<Flow, BoxError> {
        if let Some(tool_name) = &completion.text_call_name {
            let cx = self.create_context("session");
            if !std::mem::replace(has_reported_text_call, true) {
                cx.add_context(text_call::format_correction(tool_name))?;
                return Ok(Flow::AskModel);
            }
            cx.warn(format!("The model wrote a call to `{tool_name}` as plain text again, so the call did not run."))?;
        }
        let text = Part::concat_text(&completion.content);
        let mut flow = Flow::Done;
        for extension in &self.shared.extensions {
            if extension.after_reply(&self.create_context(extension.name()), &text).await? == Flow::AskModel {
                flow = Flow::AskModel;
            }
        }
        Ok(flow)
    }

    async fn prepare_step(self: &Arc<Self>) -> Result<Step, BoxError> {
        for extension in &self.shared.extensions {
            extension.prepare_tools(&self.create_context(extension.name())).await?;
        }
        self.plan_step().await
    }

    pub async fn plan_step(self: &Arc<Self>) -> Result<Step, BoxError> {
        let tool_registry = self.shared.tool_registry();
        let mut step = Step {
            active: tool_registry.default_active_indices.clone(),
            tool_registry,
            system: None,
            instructions: Vec::new(),
            display: Default::default(),
        };
        for extension in &self.shared.extensions {
            extension.before_step(&self.create_context(extension.name()), &mut step).await?;
        }
        Ok(step)
    }

    /// Records the usage of a request whose reply does not enter the conversation.
    pub fn record_usage(&self, model: &dyn Model, usage: Usage) -> Result<(), BoxError> {
        self.parent.as_deref().unwrap_or(self).record.lock().usage += usage;
        self.shared.journal.append(EntryKind::AuxiliaryUsage { model: model.info().id, usage })?;
        Ok(())
    }

    /// The limit is about a fifth of the context window, so that a result survives the compaction that it may cause.
    pub fn max_tool_output_bytes(&self) -> usize {
        let window = self.model.as_ref().map(|model| self.shared.get_context_window(&model.info()));
        window.map_or(usize::MAX, |tokens| (tokens / 4 * 3).max(1024) as usize)
    }

    async fn call_tool(self: &Arc<Self>, step: &Step, call: &ToolCall) -> Result<(), BoxError> {
        self.shared.journal.lock().emit(Event::ToolStart(Arc::new(call.clone())));
        let span = tracing::info_span!("tool_call", tool = %call.name, call_id = %call.id);
        let output = step
            .tool_registry
            .run(self, &step.active, call, gates::authorize_call(self, call))
            .instrument(span.clone())
            .await;
        let ToolOutput { text, images, mut details, is_error } = output.unwrap_or_else(Into::into);
        if is_error {
            tracing::info!(parent: &span, "tool call failed");
        } else {
            tracing::debug!(parent: &span, output_bytes = text.len(), "tool call finished");
        }
        let secrets = self.shared.secrets();
        if !crate::message::is_storable(&details) {
            details = serde_json::Value::Null;
        }
        secrets.redact_json(&mut details);
        let mut text = secrets.redact(&text);
        if text.len() > self.max_tool_output_bytes() {
            text = truncate_middle(&text, self.max_tool_output_bytes()).into_owned()
                + "\n[Cut to fit your window. Ask for less at a time.]";
        }
        let result = ToolResult { images, ..call.to_result(text, is_error) };
        self.shared.journal.append(EntryKind::ToolResult { result, details })?;
        Ok(())
    }

    /// Moves steering prompts from the queue into this turn. Returns whether any needs the model.
    async fn process_steering_prompts(self: &Arc<Self>) -> Result<bool, BoxError> {
        let mut needs_model = false;
        while let Some(prompt) = self.admit_steering_prompt()? {
            needs_model |= self.dispatch_prompt(&prompt).await? == Flow::AskModel;
        }
        Ok(needs_model)
    }

    fn admit_steering_prompt(&self) -> Result<Option<Prompt>, BoxError> {
        let mut journal = self.shared.journal.lock();
        let next = journal.conversation.state.queue.iter().find(|(_, prompt)| prompt.is_steering()).cloned();
        let Some((id, prompt)) = next else { return Ok(None) };
        journal.append(prompt.to_start_entry(Some(id)))?;
        let mut record = self.record.lock();
        let first_reply_index = record.replies.len();
        record.prompts.push((id, first_reply_index));
        record.origins.push(prompt.origin.clone());
        Ok(Some(prompt))
    }
}
